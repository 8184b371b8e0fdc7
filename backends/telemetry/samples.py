"""What changes by the second on a node, and its last minute. None always means unknown, never zero."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from clusterconsole.backends.agent.sample import (
    GPU_WIDTH,
    HOST_WIDTH,
    PORT_WIDTH,
    count_gpus,
    unpack_numbers,
    unpack_raw,
)
from clusterconsole.backends.core.codec import MalformedRecord
from clusterconsole.backends.model.facts import NodeFacts
from clusterconsole.backends.telemetry.series import LAST_MINUTE_S, Devices, Point, pack

# More than a driver keeps for itself.
IN_USE_BYTES = 2**30

T = TypeVar("T")

_Column = Sequence[int | None]


class GpuSample(NamedTuple):
    index: int  # type: ignore[assignment]
    utilization_pct: float | None = None
    memory_used_bytes: int | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    lost: bool = False
    clock_mhz: int | None = None


class IbSample(NamedTuple):
    device: str
    port: int
    active: bool | None = None
    rx_bytes_per_s: float | None = None
    tx_bytes_per_s: float | None = None
    # Since the agent connected.
    new_errors: int | None = None
    # The port's own counters.
    rx_bytes: int | None = None
    tx_bytes: int | None = None


class Sample(NamedTuple):
    """One reading of a node's load. Most nodes are out of view, so it is unpacked on demand."""

    devices: tuple[str, ...]
    gpu_count: int
    blob: bytes

    @property
    def cpu_pct(self) -> int | None:
        return unpack_numbers(self.blob)[0]

    @property
    def memory_used_bytes(self) -> int | None:
        return unpack_numbers(self.blob)[1]

    @property
    def memory_total_bytes(self) -> int | None:
        return unpack_numbers(self.blob)[2]

    @property
    def gpus(self) -> list[GpuSample]:
        return [
            GpuSample(index, busy, used, temperature, power, bool(lost), clock)
            for index, (busy, used, temperature, power, lost, clock) in enumerate(zip(*self.columns()[0], strict=True))
        ]

    @property
    def ib(self) -> list[IbSample]:
        return [
            IbSample(device, port or 0, None if active is None else bool(active), *counts)
            for device, port, active, *counts in zip(self.devices, *self.columns()[1], strict=True)
        ]

    def columns(self) -> tuple[list[_Column], list[_Column]]:
        """Unpack the GPUs' values and the ports' values, each as one column for each field."""
        return self.split(unpack_numbers(self.blob))

    def split(self, numbers: Sequence[T]) -> tuple[list[Sequence[T]], list[Sequence[T]]]:
        """Split the flat numbers into the columns of the GPUs and those of the ports."""
        ports_at = HOST_WIDTH + GPU_WIDTH * self.gpu_count
        return (
            [numbers[first:ports_at:GPU_WIDTH] for first in range(HOST_WIDTH, HOST_WIDTH + GPU_WIDTH)],
            [numbers[first::PORT_WIDTH] for first in range(ports_at, ports_at + PORT_WIDTH)],
        )


class NodeSummary(NamedTuple):
    """A node's sample in a few numbers."""

    utilization_pct: float | None = None
    memory_pct: float | None = None
    temperature_c: float | None = None
    ib_bytes_per_s: float | None = None
    # Of the ports' line rate.
    ib_pct: float | None = None


NO_LOAD = NodeSummary()


class DeviceStates(NamedTuple):
    """The states of a node's devices, a change in any of which is worth a check at once."""

    gpus_lost: list[bool]
    ports_active: int
    in_use: bool


class _Capacities(NamedTuple):
    """What each GPU's memory and each port's traffic are a share of. They last while the facts and the devices do."""

    facts: NodeFacts | None
    devices: Any
    memory_bytes: list[int | None]
    line_bytes_per_s: list[float]
    named: Devices


class NodeTelemetry(NamedTuple):
    """A node's latest sample, what follows from it, and its last minute."""

    sample: Sample
    load: NodeSummary
    shape: DeviceStates
    at: float
    # When the next sample is overdue.
    stale_at: float
    # A point for each sample, with the newest last.
    history: tuple[Point, ...]
    capacities: _Capacities
    # Each port's errors since the agent connected. Negative if they cannot be read.
    errors: Sequence[int]


def decode_samples(event: Any, blob: bytes) -> list[Sample]:
    """Check an event of the telemetry stream, and give its samples, oldest first. Raises `MalformedRecord`."""
    devices, count = (event.get("devices"), event.get("count")) if type(event) is dict else (None, None)
    if type(devices) is not list or not {str}.issuperset(map(type, devices)) or type(count) is not int or count < 1:
        raise MalformedRecord("malformed Sample: expected the names of devices, and a count")
    size, rest = divmod(len(blob), count)
    gpu_count = count_gpus(blob[:size], len(devices))
    if rest or gpu_count is None:
        raise MalformedRecord("malformed Sample: expected whole rows of numbers")
    names = tuple(devices)
    return [Sample(names, gpu_count, blob[start : start + size]) for start in range(0, len(blob), size)]


def next_telemetry(
    last: NodeTelemetry | None, samples: Sequence[Sample], facts: NodeFacts | None, at: float, stale_after_s: float
) -> NodeTelemetry:
    """Work out a node's telemetry from the samples that have come together, carrying on the history of the `last`."""
    # This reads a thousand samples a second, so it works on the raw numbers, in which unknown is negative.
    readings = [sample.split(unpack_raw(sample.blob)) for sample in samples]
    capacities = _capacities(last.capacities if last else None, samples[-1], readings[-1][1][0], facts)
    # The samples share the time since the last one, unless that was a silence.
    since = last.at if last and last.at < at < last.stale_at else at - len(samples)
    step_s = (at - since) / len(samples)
    errors = last.errors if last and last.capacities.named == capacities.named else readings[0][1][4]
    points = []
    for place, (gpu_columns, port_columns) in enumerate(readings, 1 - len(readings)):
        busy, used, temperatures, power, lost, clock = gpu_columns
        _, active, received, sent, counts, _, _ = port_columns
        packed = pack((busy, temperatures, power, used, clock, sent, received, _new_errors(errors, counts)))
        points.append(Point(since, at + place * step_s, capacities.named, packed))
        since, errors = points[-1].at, counts
    loads, sending = _known(busy), _known(sent)
    hottest, most_used = max(temperatures, default=-1), max(used, default=0)
    summary = NodeSummary(
        sum(loads) / len(loads) if loads else None,
        _mean_pct(used, capacities.memory_bytes),
        hottest if hottest >= 0 else None,
        sum(sending) if sending else None,
        _mean_pct(sent, capacities.line_bytes_per_s),
    )
    states = DeviceStates([flag > 0 for flag in lost], active.count(1), most_used > IN_USE_BYTES)
    history = (*_of_the_last_minute(last.history if last else (), at), *points)
    return NodeTelemetry(samples[-1], summary, states, at, at + stale_after_s, history, capacities, errors)


def _known(numbers: Sequence[int]) -> Sequence[int]:
    return [number for number in numbers if number >= 0] if numbers and min(numbers) < 0 else numbers


def _mean_pct(parts: Sequence[int], wholes: Sequence[float | None]) -> float | None:
    shares = [part / whole for part, whole in zip(parts, wholes, strict=True) if part >= 0 and whole]
    return 100 * sum(shares) / len(shares) if shares else None


def _new_errors(before: Sequence[int], now: Sequence[int]) -> Sequence[int]:
    """A count that went down has started anew, with a new agent."""
    if before == now and min(now, default=0) >= 0:
        return (0,) * len(now)
    return [-1 if old < 0 else new - old if new >= old else new for old, new in zip(before, now, strict=True)]


def _of_the_last_minute(history: tuple[Point, ...], at: float) -> tuple[Point, ...]:
    if history and history[-1].at > at:
        # The clock was set back.
        return ()
    first = 0
    while first < len(history) and history[first].at <= at - LAST_MINUTE_S:
        first += 1
    return history[first:]


def device_states_of(facts: NodeFacts) -> DeviceStates:
    """The device states that a check saw, to compare with those of later samples."""
    in_use = _is_in_use([gpu.memory_used_bytes for gpu in facts.gpus])
    return DeviceStates([bool(gpu.error) for gpu in facts.gpus], sum(port.active for port in facts.ib), in_use)


def combined(loads: list[NodeSummary]) -> NodeSummary:
    """Sum up several nodes: the mean of each percentage, the highest temperature and the total traffic."""
    if not loads:
        return NO_LOAD
    utilization, memory, temperature, traffic, traffic_pct = zip(*loads, strict=True)
    return NodeSummary(mean(utilization), mean(memory), _highest(temperature), total(traffic), mean(traffic_pct))


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the known values. None if there are none."""
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def total(values: Iterable[float | None]) -> float | None:
    """The sum of the known values. None if there are none."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def percent_of(part: float | None, whole: float | None) -> float | None:
    """`part` as a percentage of `whole`. None if either is unknown, or `whole` is 0."""
    return 100 * part / whole if part is not None and whole else None


def _highest(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return max(known) if known else None


def _is_in_use(used_bytes: _Column) -> bool:
    return (_highest(used_bytes) or 0) > IN_USE_BYTES


def _capacities(
    last: _Capacities | None, sample: Sample, port_numbers: Sequence[int], facts: NodeFacts | None
) -> _Capacities:
    devices = sample.gpu_count, sample.devices, port_numbers
    if last and last.facts is facts and last.devices == devices:
        return last
    ports = sample.ib
    named = Devices(sample.gpu_count, tuple(f"{port.device}:{port.port}" for port in ports))
    memory_bytes = {gpu.index: gpu.memory_total_bytes for gpu in facts.gpus} if facts else {}
    rates_gbps = {(port.device, port.port): port.rate_gbps for port in facts.ib} if facts else {}
    return _Capacities(
        facts,
        devices,
        [memory_bytes.get(index) for index in range(sample.gpu_count)],
        [max(0, rates_gbps.get((port.device, port.port)) or 0) * 1e9 / 8 for port in ports],
        # Points compare their devices, which is quick while they are one object.
        last.named if last and last.named == named else named,
    )
