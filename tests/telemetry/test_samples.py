"""From an agent's rows to a node's reading."""

import asyncio
import dataclasses
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterconsole.backends.agent import protocol
from clusterconsole.backends.agent.sample import Batch
from clusterconsole.backends.core.codec import MalformedRecord
from clusterconsole.backends.rpc import session as sessions
from clusterconsole.backends.telemetry.samples import (
    DeviceStates,
    GpuSample,
    IbSample,
    NodeSummary,
    decode_samples,
    device_states_of,
    next_telemetry,
)
from clusterconsole.backends.telemetry.series import LAST_MINUTE_S, Metric, by_second
from clusterconsole.backends.transport.target import NodeDown, NodeError
from tests.support.fleets import FACTS, GIB, sample
from tests.support.hardware import Machine, cluster_of
from tests.support.waiting import eventually

MIXED = sample(
    (5, GIB, None),
    [(100, 40 * GIB, 70, 600, 0), (None, None, None, None, 1), (50, 0, 2**64 - 1, -3, 0)],
    [("mlx5_0", 1, 1, 7, 25 * 10**9, 2), ("mlx5_1", 1, 0, None, None, None), ("other", 2, None, 0, 10**9, 0)],
)


def loads_by_second(reading):
    return [point.values(Metric.UTIL) if point else [] for point in by_second(reading.history)]


def busy(percent):
    return sample(gpus=[(percent, 0, 30, 70, 0)])


def test_a_sample_keeps_zero_apart_from_unknown_and_impossible_values_are_unknown():
    assert (MIXED.cpu_pct, MIXED.memory_used_bytes, MIXED.memory_total_bytes) == (5, GIB, None)
    assert MIXED.gpus == [GpuSample(0, 100, 40 * GIB, 70, 600), GpuSample(1, lost=True), GpuSample(2, 50, 0)]
    assert MIXED.ib == [
        IbSample("mlx5_0", 1, True, 7, 25 * 10**9, 2),
        IbSample("mlx5_1", 1, False),
        IbSample("other", 2, None, 0, 10**9, 0),
    ]


def test_a_reading_sums_up_only_what_is_known():
    reading = next_telemetry(None, [MIXED], FACTS, 0, 5)
    assert reading.load == NodeSummary(75, 25, 70, 26 * 10**9, 50)
    (point,) = reading.history
    assert point.values(Metric.UTIL) == [100, None, 50]
    assert point.values(Metric.MEMORY) == [40 * GIB, None, 0]
    assert point.values(Metric.SENT) == [25 * 10**9, None, 10**9]
    assert reading.shape == DeviceStates([False, True, False], 1, True)
    assert next_telemetry(None, [sample()], None, 0, 5).load == NodeSummary()
    assert device_states_of(FACTS) == DeviceStates([False] * 8, 8, False)


def test_shares_follow_new_facts_and_new_devices():
    first = next_telemetry(None, [MIXED], FACTS, 0, 5)
    slower = dataclasses.replace(FACTS, ib=tuple(dataclasses.replace(port, rate_gbps=200) for port in FACTS.ib))
    assert next_telemetry(first, [MIXED], slower, 1, 5).load.ib_pct == 100
    fewer = sample(ports=[("other", 2, 1, 0, 10**9, 0)])
    assert next_telemetry(first, [fewer], FACTS, 1, 5).load.ib_pct is None


def test_history_repeats_a_slow_sample_leaves_a_gap_for_silence_and_lasts_a_minute():
    reading = None
    for at, percent in ((0, 10), (1, 20), (4, 30), (10, 40)):
        reading = next_telemetry(reading, [busy(percent)], FACTS, at, 5)
    assert loads_by_second(reading) == [[10], [20], [30], [30], [30], *[[]] * 5, [40]]
    for at in range(11, 100):
        reading = next_telemetry(reading, [busy(at)], FACTS, at, 5)
    assert [point.value(Metric.UTIL, 0) for point in reading.history] == list(range(100 - LAST_MINUTE_S, 100))
    after_long = next_telemetry(reading, [busy(1)], FACTS, 1000, 5)
    assert loads_by_second(after_long) == [[1]]
    assert len(next_telemetry(reading, [busy(1)], FACTS, 50, 5).history) == 1, "after the clock was set back"


def test_each_error_counts_once_even_across_a_new_agent():
    reading = None
    for at, count in enumerate((3, 3, 8, 2, None, 2)):
        reading = next_telemetry(reading, [sample(ports=[("mlx5_0", 1, 1, 0, 0, count)])], FACTS, at, 5)
    assert [point.value(Metric.ERRORS, "mlx5_0:1") for point in reading.history] == [0, 0, 5, 2, None, None]


def test_samples_that_come_together_give_the_history_that_they_would_one_by_one():
    samples = [
        sample(gpus=[(10 * n, GIB, 40 + n, 100, 0)], ports=[("mlx5_0", 1, 1, 0, n * 10**9, count)])
        for n, count in enumerate((3, 3, 8, 2, None, 2, 4))
    ]
    singly = None
    for at, one in enumerate(samples):
        singly = next_telemetry(singly, [one], FACTS, at, 5)
    together = next_telemetry(next_telemetry(None, samples[:3], FACTS, 2, 5), samples[3:], FACTS, 6, 5)
    assert together == singly


def test_a_batch_is_cut_short_when_a_device_changes_and_loses_no_sample():
    well = [sample(gpus=[(n, 0, 0, 0, 0)], ports=[("mlx5_0", 1, 1, n, n, 0)]) for n in range(6)]
    lost = sample(gpus=[(0, 0, 0, 0, 1)], ports=[("mlx5_0", 1, 1, 0, 0, 0)])
    down = sample(gpus=[(0, 0, 0, 0, 1)], ports=[("mlx5_0", 1, 0, 0, 0, 0)])
    gone = sample(gpus=[(0, 0, 0, 0, 1)])
    sent = []
    batch = Batch(4, lambda *event: sent.append(decode_samples(*event)))
    for one in (*well, lost, down, down, gone):
        batch.add(list(one.devices), one.blob)
    assert sent == [well[:1], well[1:5], [well[5], lost], [down], [down], [gone]]


@given(
    st.none() | st.integers() | st.lists(st.sampled_from(["mlx5_0", "mlx5_1", "", 3]), max_size=3),
    st.binary(max_size=40) | st.integers(0, 6).flatmap(lambda n: st.binary(min_size=24 + 48 * n, max_size=24 + 48 * n)),
    st.integers(-1, 3) | st.sampled_from([None, 1.0, 10**12]),
)
def test_any_event_is_refused_or_gives_a_whole_reading(devices, blob, count):
    try:
        *_, decoded = samples = decode_samples({"devices": devices, "count": count}, blob)
    except MalformedRecord:
        return
    moment = next_telemetry(None, samples, FACTS, 0, 5).history[-1]
    for metric in Metric:
        assert len(moment.values(metric)) == len(decoded.ib if metric.is_of_ports else decoded.gpus)


@pytest.fixture
async def session(tmp_path):
    async with cluster_of([Machine(tmp_path)], python=sys.executable) as cluster:
        yield await cluster.pool.session(cluster.names[0])


async def test_listening_hears_each_event_until_the_connection_ends(session):
    heard = []
    listening = asyncio.create_task(session.listen_to_samples(0.01, 3, lambda *event: heard.append(event)))
    await eventually(lambda: len(heard) > 2)
    totals = [[one.memory_total_bytes for one in decode_samples(*event)] for event in heard[:3]]
    assert totals == [[64 * GIB], [64 * GIB] * 3, [64 * GIB] * 3]
    await session.close()
    with pytest.raises(NodeDown):
        await listening


async def test_a_listener_that_raises_ends_only_its_own_request(session):
    with pytest.raises(MalformedRecord):
        await session.listen_to_samples(0.01, 1, lambda event, blob: decode_samples(event, blob[1:]))
    with pytest.raises(NodeError, match="no operation"):
        await session._listen(protocol.Call("main", {}), print)
    assert await session.ping() > 0


async def test_listening_gives_up_on_silence(session, monkeypatch):
    monkeypatch.setattr(sessions, "CALL_TIMEOUT_S", 0.2)
    with pytest.raises(NodeError, match="no answer"):
        await session.listen_to_samples(3600, 1, lambda *_: None)
