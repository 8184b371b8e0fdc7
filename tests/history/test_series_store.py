"""The fleet's last day: thinned as it ages, bounded, shared between writers, and never a zero for a gap."""

import contextlib
import dataclasses
import sqlite3

import pytest

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.fleet.recording import Recording
from clusterconsole.backends.fleet.state import FleetState
from clusterconsole.backends.history.series_store import SeriesStore
from clusterconsole.backends.telemetry.samples import next_telemetry
from clusterconsole.backends.telemetry.series import Devices, Metric, Point, pack, thin
from tests.support.fleets import FACTS, sample

START = 1_800_000_000
ONE_OF_EACH = Devices(1, ("mlx5_0:1",))


def point(since, at, util=50, temp=60, errors=0, devices=ONE_OF_EACH):
    return Point(START + since, START + at, devices, pack([[util], [temp], [-1], [0], [0], [0], [0], [errors]]))


def test_thinning_keeps_the_hottest_moment_every_error_and_what_is_unknown():
    one = thin([point(0, 1, 10, 60, 2), point(1, 2, -1, 90, 0), point(2, 3, 30, 61, 5)])
    assert (one.since, one.at) == (START, START + 3)
    assert [one.values(metric) for metric in (Metric.UTIL, Metric.TEMP, Metric.POWER, Metric.ERRORS)] == [
        [20],
        [90],
        [None],
        [7],
    ]
    renamed = point(3, 4, devices=Devices(1, ("mlx5_9:1",)))
    assert thin([one, renamed]) == renamed


@pytest.mark.slow
def test_two_days_leave_one_day_with_its_gap_its_peak_and_its_errors(tmp_path):
    store, end = SeriesStore(tmp_path / "series"), 2 * 86_400
    gap, spike = range(end - 9000, end - 7200), end - 40_000

    def at(second):
        return point(second - 1, second + 9, temp=95 if second == spike else 60, errors=3 * (second == spike))

    # A write thins only a few steps, so those that are far apart are repeated.
    for first in range(0, end, 3600):
        seconds = [second for second in range(first, first + 3600, 10) if second not in gap]
        if first > end - 7200 or first <= spike < first + 3600 or first in (0, end - 10_800, end - 7200):
            store.add({"a": list(map(at, seconds))}, START + first + 3600)
            for _ in range(36):
                store.add({}, START + first + 3600)
    points = store.read(["a", "b"], START, START + end)["a"]
    assert points[0].at > START + end - 86_400
    assert [round(one.at - one.since) for one in (points[0], points[-100], points[-1])] == [300, 30, 10]
    assert not [one for one in points if one.at > START + gap.start and one.since < START + gap.stop - 1]
    assert max(one.value(Metric.TEMP, 0) for one in points) == 95
    assert sum(one.value(Metric.ERRORS, "mlx5_0:1") for one in points) == 3
    store.add({}, START + end + 2 * 86_400)
    with contextlib.closing(sqlite3.connect(store.path)) as database:
        assert database.execute("SELECT count(*) FROM points").fetchone() == (0,)


def test_a_value_that_is_too_large_is_capped_and_never_becomes_unknown():
    many = point(0, 1, errors=10**12, util=-(10**12))
    assert (thin([many, many]).values(Metric.ERRORS), many.values(Metric.UTIL)) == ([2**15 - 1], [None])


def test_a_writer_that_saw_less_does_not_replace_one_that_saw_more(tmp_path):
    store = SeriesStore(tmp_path / "series")
    for seen in (point(7, 9, util=1), point(-1, 9, util=2), point(5, 9, util=3)):
        store.add({"a": [seen]}, START + 10)
    assert store.read(["a"], START, START + 10) == {"a": [point(-1, 9, util=2)]}


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    (tmp_path / "series").write_text("not a database, but long enough to be read as one" * 9)
    with pytest.raises(ClusterConsoleError, match=r"(?s)cannot write .*series.*Delete it"):
        SeriesStore(tmp_path / "series").add({"a": [point(0, 1)]}, START)
    assert (tmp_path / "series").read_text().startswith("not a database")


async def test_the_stored_and_the_last_minute_join_with_no_second_twice_or_missing():
    recording, reading, fleet = Recording(), None, FleetState()
    for second in range(1, 96):
        ports = [("mlx5_0", 1, 1, 0, 0, second)]
        reading = next_telemetry(reading, [sample(ports=ports)], FACTS, START + second, 5)
        fleet = dataclasses.replace(fleet, readings={"a": reading}, at=START + second)
        if second % 13 == 0:
            await recording.write(fleet)
    points = (await recording.read(fleet, ["a"], START))["a"]
    assert [one.since for one in points] == [START, *(one.at for one in points[:-1])]
    assert sum(one.value(Metric.ERRORS, "mlx5_0:1") for one in points) == 94
    await recording.write(fleet, is_last=True)
    later = await Recording().read(FleetState(at=START + 200), ["a"], START)
    assert later["a"][-1].at == START + 95
