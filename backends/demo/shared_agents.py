"""Agents of a large demo, hundreds to a process. What is asked of every node is answered without a thread.

A thousand threads that each wake once a second spend a small machine on taking turns.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from clusterconsole.backends.agent import protocol
from clusterconsole.backends.agent.probes.telemetry import gpu_row
from clusterconsole.backends.agent.probes.timed_reads import TimedRead, TimedReads
from clusterconsole.backends.agent.request import Agent, StreamRequest
from clusterconsole.backends.agent.sample import Batch, pack_rows
from clusterconsole.backends.demo.faults import Fault
from clusterconsole.backends.demo.hardware import MEMORY_BYTES, Hardware
from clusterconsole.backends.demo.layout import GPUS_PER_NODE

_SAMPLES = protocol.stream_samples.name
# On simulated hardware none of these can block.
_QUICK = (
    protocol.hello.name,
    protocol.ping.name,
    protocol.read_facts.name,
    protocol.release_gpus.name,
    protocol.list_jobs.name,
    protocol.list_process_groups.name,
)


class BatchedAgent(Agent):
    """Feed it on an event loop."""

    def __init__(self, write: Callable[[bytes], object], environ: dict[str, str], hardware: Hardware) -> None:
        super().__init__(write, environ)
        self._hardware = hardware
        timed_reads: TimedReads = _InlineReads(self)
        self.provide(TimedReads, timed_reads)

    def start(self, request: StreamRequest[Any], message: dict[str, Any]) -> threading.Thread | None:
        """Answer on the event loop where that cannot block, and otherwise in a thread."""
        if message["op"] == _SAMPLES:
            arguments = message["arguments"]
            self._keep_sampling(request, arguments["interval_s"], Batch(arguments["batch"], request.emit))
        elif message["op"] in _QUICK:
            asyncio.get_running_loop().call_soon(self.answer, request, message)
        else:
            return super().start(request, message)
        return None

    def _keep_sampling(self, request: StreamRequest[Any], interval_s: float, held: Batch) -> None:
        if not request.cancelled.is_set():
            asyncio.get_running_loop().call_later(interval_s, self._keep_sampling, request, interval_s, held)
            held.add(*_sample(self._hardware))


class _InlineReads(TimedReads):
    def start(self, key: object, work: Callable[[], Any]) -> TimedRead:
        """Do the read at once, in the caller's thread."""
        timed_read = TimedRead(work)
        timed_read.run()
        return timed_read


def _sample(hardware: Hardware) -> tuple[list[str], bytes]:
    """What the real sampler would read, without its hundred files."""
    hardware.look()
    ports = []
    for index in range(GPUS_PER_NODE):
        rate = hardware.port_bytes_per_s(index)
        ports.append([1, int(not hardware.has(Fault.IB_DOWN, index)), rate, rate, 0, None, None])
    host = [round(hardware.cpu_pct), hardware.memory_used_bytes, MEMORY_BYTES]
    gpus = [gpu_row(hardware.gpu(index, full=False)) for index in range(GPUS_PER_NODE)]
    return [f"mlx5_{index}" for index in range(GPUS_PER_NODE)], pack_rows([host, *gpus, *ports])
