"""Each GPU's and port's values over time, packed, and how several points are thinned into one."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clusterconsole.backends.core.codec import TextEnum

LAST_MINUTE_S = 60

# Every value takes two bytes. As in a sample, a negative one could not be read.
_UNKNOWN = -1
_LARGEST = 2**15 - 1


class Metric(TextEnum):
    """What is kept of each device: first the GPUs' metrics, and then the ports'."""

    UTIL = "util"  # Percent.
    TEMP = "temp"  # Celsius.
    POWER = "power"  # Watts.
    MEMORY = "memory"  # Bytes in use.
    CLOCK = "clock"  # MHz.
    SENT = "sent"  # Bytes a second.
    RECEIVED = "received"  # Bytes a second.
    ERRORS = "errors"  # New within the point's time.

    @property
    def is_of_ports(self) -> bool:
        return self in PORT_METRICS


GPU_METRICS = (Metric.UTIL, Metric.TEMP, Metric.POWER, Metric.MEMORY, Metric.CLOCK)
PORT_METRICS = (Metric.SENT, Metric.RECEIVED, Metric.ERRORS)

# What 1 stands for: 32 MiB, and 0.1 Gb/s.
_MEMORY_UNIT, _TRAFFIC_UNIT = 2**25, 12_500_000
_UNITS = {Metric.MEMORY: _MEMORY_UNIT, Metric.SENT: _TRAFFIC_UNIT, Metric.RECEIVED: _TRAFFIC_UNIT}


class Devices(NamedTuple):
    """Whose values a point holds, in their order."""

    gpu_count: int
    # As `mlx5_0:1`.
    ports: tuple[str, ...]

    def places(self, metric: Metric) -> range:
        """Where a metric's values stand in a point."""
        if metric in GPU_METRICS:
            first = GPU_METRICS.index(metric) * self.gpu_count
            return range(first, first + self.gpu_count)
        first = len(GPU_METRICS) * self.gpu_count + PORT_METRICS.index(metric) * len(self.ports)
        return range(first, first + len(self.ports))

    def place_of(self, device: int | str) -> int | None:
        """A GPU's place by its index, or a port's by its name. None if it is not among these."""
        if isinstance(device, int):
            return device if device < self.gpu_count else None
        return self.ports.index(device) if device in self.ports else None

    @property
    def width(self) -> int:
        return len(GPU_METRICS) * self.gpu_count + len(PORT_METRICS) * len(self.ports)


class Point(NamedTuple):
    """A node's values between two times. Time that no point covers was not observed."""

    since: float
    at: float
    devices: Devices
    packed: bytes

    def values(self, metric: Metric) -> list[int | None]:
        """A metric's value for each device."""
        places = self.devices.places(metric)
        return _values(metric, struct.unpack_from(f"<{len(places)}h", self.packed, 2 * places.start))

    def value(self, metric: Metric, device: int | str) -> int | None:
        """A metric's value for a GPU, by its index, or for a port, by its name."""
        place = self.devices.place_of(device)
        return None if place is None else self.values(metric)[place]


def pack(columns: Sequence[Sequence[int]]) -> bytes:
    """Pack a column of numbers for each metric, in the order of `Metric`. One that is too large is capped."""
    util, temp, power, memory, clock, sent, received, errors = columns
    # Dividing keeps a negative number negative.
    traffic = [number // _TRAFFIC_UNIT for number in (*sent, *received)]
    numbers = [*util, *temp, *power, *[number // _MEMORY_UNIT for number in memory], *clock, *traffic, *errors]
    try:
        return struct.pack(f"<{len(numbers)}h", *numbers)
    except struct.error:
        return struct.pack(f"<{len(numbers)}h", *(max(_UNKNOWN, min(number, _LARGEST)) for number in numbers))


def thin(points: Sequence[Point]) -> Point:
    """Make one point of several: the highest temperature, the sum of the errors, and the mean of the rest."""
    last = points[-1]
    points = [point for point in points if point.devices == last.devices]
    if len(points) == 1:
        return last
    devices = last.devices
    columns = _known_columns(points, range(devices.width))
    thinned = _summed_up(Metric.UTIL, columns)
    for metric in (Metric.TEMP, Metric.ERRORS):
        places = devices.places(metric)
        thinned[places.start : places.stop] = _summed_up(metric, columns[places.start : places.stop])
    return Point(points[0].since, last.at, devices, struct.pack(f"<{devices.width}h", *thinned))


def summary(points: Sequence[Point], metric: Metric) -> list[int | None]:
    """Give what `thin` would for one metric, without the work of the others."""
    return _values(metric, _summed_up(metric, _known_columns(points, points[-1].devices.places(metric))))


def peaks(points: Sequence[Point], metric: Metric) -> list[int | None]:
    """Give each device's highest value. It is unknown if any of its values is."""
    columns = _columns(points, points[-1].devices.places(metric))
    return _values(metric, [_UNKNOWN if min(column) < 0 else max(column) for column in columns])


def latest(points: Sequence[Point], seconds: float) -> Sequence[Point]:
    """Give the newest points that cover `seconds` without a gap, or as much of that as there is."""
    first = len(points) - 1
    start = points[-1].at - seconds
    while first and points[first].since > start and points[first].since == points[first - 1].at:
        first -= 1
    return points[first:]


def by_second(points: Sequence[Point]) -> list[Point | None]:
    """Give the point for each second of the last minute. A second that was not observed has none."""
    seconds: list[Point | None] = []
    for before, point in zip([None, *points], points, strict=False):
        if before and point.since > before.at:
            seconds += [None] * min(LAST_MINUTE_S, round(point.since - before.at))
        seconds += [point] * min(LAST_MINUTE_S, round(point.at - point.since) or 1)
    return seconds[-LAST_MINUTE_S:]


def _values(metric: Metric, numbers: Iterable[int]) -> list[int | None]:
    unit = _UNITS.get(metric, 1)
    return [None if number < 0 else number * unit for number in numbers]


def _columns(points: Sequence[Point], places: range) -> list[Sequence[int]]:
    """The numbers at each of some places, over those of the points that have the same devices as the last."""
    devices, unpack = points[-1].devices, struct.Struct(f"<{2 * places.start}x{len(places)}h").unpack_from
    return list(zip(*[unpack(point.packed) for point in points if point.devices == devices], strict=True))


def _known_columns(points: Sequence[Point], places: range) -> list[Sequence[int]]:
    """Leave out what is unknown. A column with nothing else keeps one such number."""
    columns = _columns(points, places)
    # Only a negative number has the top bit of its second byte set, and bytes are searched far sooner than numbers.
    if b"".join([point.packed for point in points])[1::2].isascii():
        return columns
    return [
        column if least >= 0 else [number for number in column if number >= 0] or [_UNKNOWN]
        for column, least in zip(columns, map(min, columns), strict=True)
    ]


def _summed_up(metric: Metric, columns: Sequence[Sequence[int]]) -> list[int]:
    if metric is Metric.TEMP:
        return list(map(max, columns))
    if metric is Metric.ERRORS:
        return [min(sum(column), _LARGEST) for column in columns]
    return [round(sum(column) / len(column)) for column in columns]
