"""What changes by the second, in the rows that `sample.py` describes."""

import time
from typing import TYPE_CHECKING, Any

from .. import protocol
from ..request import Request, StreamRequest, implements, streams
from ..sample import Batch, pack_rows
from ..system import System
from . import ib
from .gpus import GpuReader
from .host import memory_bytes
from .timed_reads import Overdue, TimedReads

if TYPE_CHECKING:
    from ..request import Agent

# A slower answer is used in a later sample, so that a slow GPU tool does not hold up the rest.
GPU_WAIT_S = 2.0
GPU_DEADLINE_S = 20.0
# Each read of a port's counter is a command to the adapter's firmware.
ERRORS_INTERVAL_S = 10.0

_GPU_FIELDS = ("utilization_pct", "memory_used_bytes", "temperature_c", "power_w")
_NO_READING: "list[int | None]" = [None, None, None, None, 0, None]


@streams(protocol.stream_samples)
def samples(request: "StreamRequest[protocol.Samples]", interval_s: float, batch: int) -> None:
    """Sample the node's load every `interval_s`, and send `batch` samples at a time, until the request is cancelled."""
    sampler, held = request.shared(Sampler), Batch(batch, request.emit)
    while not request.cancelled.is_set():
        began = time.monotonic()
        held.add(*sampler.take())
        request.cancelled.wait(max(0, began + interval_s - time.monotonic()))


@implements(protocol.release_gpus)
def release(request: Request, released: bool) -> None:
    """Say whether NVML must be let go of between samples, so that a GPU can be reset."""
    request.shared(GpuReader).released = released


class Sampler:
    def __init__(self, agent: "Agent") -> None:
        self._system = agent.shared(System)
        self._timed_reads = agent.shared(TimedReads)
        self._gpus = agent.shared(GpuReader)
        self._gpu_rows: "list[list[int | None]]" = []
        self._gpus_read_at = 0.0
        self._ticks: "tuple[int, int] | None" = None
        self._devices: "list[str] | None" = None
        self._meters: "list[_PortMeter]" = []

    def take(self) -> "tuple[list[str], bytes]":
        """Take one sample: the name of each port's adapter, and the packed rows of the host, the GPUs and the ports."""
        memory = self._system.read("/proc/meminfo")
        total, available = memory_bytes(memory, "MemTotal"), memory_bytes(memory, "MemAvailable")
        used = None if total is None or available is None else total - available
        rows = [[self._cpu_pct(), used, total], *self._sample_gpus()]
        meters = self._port_meters()
        return [meter.port.device for meter in meters], pack_rows(rows + [meter.row() for meter in meters])

    def has_read_gpus_since(self, moment: float) -> bool:
        """Whether the GPUs have answered since then, by the monotonic clock. If not, a sample repeats an older one."""
        return self._gpus_read_at > moment

    def _cpu_pct(self) -> "int | None":
        words = (self._system.read("/proc/stat") or "")[:256].partition("\n")[0].split()[1:9]
        if len(words) < 5 or not all(map(str.isdigit, words)):
            return None
        total = sum(map(int, words))
        idle = int(words[3]) + int(words[4])  # With the time spent waiting for I/O.
        before, self._ticks = self._ticks, (total, idle)
        if not before:
            return None
        total_ticks, idle_ticks = total - before[0], idle - before[1]
        if total_ticks <= 0:
            return None
        return max(0, min(100, round(100 - 100 * idle_ticks / total_ticks)))

    def _sample_gpus(self) -> "list[list[int | None]]":
        try:
            self._timed_reads.start("sample", self._read_gpus).result(GPU_WAIT_S)
        except Overdue:
            if time.monotonic() - self._gpus_read_at > GPU_DEADLINE_S:
                return [_NO_READING] * len(self._gpu_rows)
        return self._gpu_rows

    def _read_gpus(self) -> None:
        gpus = self._gpus.sample(GPU_DEADLINE_S)
        self._gpu_rows = [_NO_READING] * len(self._gpu_rows) if gpus is None else list(map(gpu_row, gpus))
        self._gpus_read_at = time.monotonic()

    def _port_meters(self) -> "list[_PortMeter]":
        devices = self._system.listdir(ib.FOLDER)
        if devices != self._devices:
            known = {(meter.port.device, meter.port.number): meter for meter in self._meters}
            ports = ib.ports(self._system)
            self._meters = [known.get((port.device, port.number)) or _PortMeter(port) for port in ports]
            self._devices = devices
        return self._meters


class _PortMeter:
    def __init__(self, port: ib.Port) -> None:
        self.port = port
        self._traffic: "list[int | None]" = [None, None]
        self._read_at = 0.0
        self._errors = port.errors()
        self._errors_read_at = time.monotonic()
        self._new_errors = 0

    def row(self) -> "list[int | None]":
        """Give the port's row, with its traffic as rates since the last call."""
        state, traffic, now = self.port.state(), self.port.traffic_bytes(), time.monotonic()
        # A counter that went down was reset.
        rates = [
            None if old is None or new is None or new < old else round((new - old) / (now - self._read_at))
            for old, new in zip(self._traffic, traffic)
        ]
        self._traffic, self._read_at = traffic, now
        if now - self._errors_read_at >= ERRORS_INTERVAL_S:
            errors = self.port.errors()
            if errors is not None and self._errors is not None:
                self._new_errors += sum(max(0, count - self._errors.get(name, 0)) for name, count in errors.items())
            self._errors, self._errors_read_at = errors, now
        active = None if state is None else int(state == "ACTIVE")
        return [self.port.number, active, *rates, None if self._errors is None else self._new_errors, *traffic]


def gpu_row(gpu: "dict[str, Any]") -> "list[int | None]":
    """Turn a GPU's reading into its row of whole numbers."""
    values = [*(gpu.get(name) for name in _GPU_FIELDS), int(bool(gpu.get("error"))), gpu.get("clock_mhz")]
    return [None if value is None else round(value) for value in values]
