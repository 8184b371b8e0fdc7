"""The demo's script: it breaks a GPU under the first training job, heats another, and says what to try next."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator

from clusterconsole.backends.api import jobs
from clusterconsole.backends.api.backend import Backend
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.demo.cluster import DemoCluster
from clusterconsole.backends.demo.faults import Fault
from clusterconsole.backends.fleet.state import Condition, FleetState, JobBrief
from clusterconsole.backends.launch.spec.model import LaunchSpec
from clusterconsole.backends.model.job_status import JobState

FAULT_AFTER_STEP = 75
HEAT_AFTER_STEP = 125
LOOK_INTERVAL_S = 1.0


class Tour:
    """Only the one GPU's fall and the other's heat are scripted. What follows is the product's own doing."""

    def __init__(
        self, demo: DemoCluster, fault_after_step: float = FAULT_AFTER_STEP, heat_after_step: float = HEAT_AFTER_STEP
    ) -> None:
        self._demo = demo
        self.fault_after_step = fault_after_step
        self.heat_after_step = heat_after_step
        self._seen_screens: set[str] = set()
        # The job, the node and the GPU, once it has fallen.
        self.victim: tuple[str, str, int] | None = None
        # The node and the GPU that overheat once the job has resumed, which makes a rank late.
        self.hot: tuple[str, int] | None = None

    def job(self, *arguments: str) -> LaunchSpec:
        """Give the demo's job, with the timing of collectives that PyTorch's ranks have by themselves."""
        return self._demo.job("--time-collectives", *arguments)

    @contextlib.asynccontextmanager
    async def open_backend(self, *, num_gpus: int | None = None) -> AsyncIterator[Backend]:
        """Open the demo's backend, and watch for the moment to break the GPU."""
        async with self._demo.backend(num_gpus=num_gpus) as backend:
            fault = asyncio.create_task(self._break_a_gpu(backend))
            try:
                yield backend
            finally:
                fault.cancel()
                await asyncio.wait([fault])

    def hint(self, screen: str, fleet: FleetState) -> str:
        """Say what to try next, in one line that fits 80 columns, with keys between backticks."""
        self._seen_screens.add(screen)
        ours = [job for job in fleet.jobs if not job.is_foreign]
        if not ours:
            return self._before_the_job(screen, fleet)
        return self._about(max(ours, key=lambda job: job.created_at), screen)

    def _before_the_job(self, screen: str, fleet: FleetState) -> str:
        if screen == "launch":
            return "A job is ready. `tab` reaches its GPUs and variables, and `L` launches it."
        if screen == "node":
            return "The node's evidence. `x` excludes it, and `3` opens a job that is ready to run."
        if screen == "health":
            return "Every check, with equal nodes folded. `3` opens a job that is ready to run."
        if screen == "matrix":
            return "`m` changes the metric, `enter` charts a cell, and `3` opens a job to run."
        if screen == "charts":
            return "`z` looks further back, and `3` opens a job that is ready to run."
        if screen == "fleet" and "node" not in self._seen_screens:
            if fleet.counts.get(Condition.FAIL) or fleet.counts.get(Condition.WARN):
                return "The hardware is simulated; the checks are real. `enter` opens a bad node."
            if not fleet.nodes or fleet.counts.get(Condition.CONNECTING):
                return "Connecting to the simulated nodes over SSH."
        return "`V` shows every GPU, `2` every check, and `3` a job that is ready to run."

    def _about(self, job: JobBrief, screen: str) -> str:
        node, gpu = self.victim[1:] if self.victim and self.victim[0] == job.id else (None, None)
        way_there = {"job": None, "jobs": "`enter`"}.get(screen, "`4`, then `enter`")
        if job.state is JobState.SUCCEEDED:
            return "Training is done, and so is the tour. `?` lists all keys, and `ctrl+c` quits."
        if job.state is JobState.STOPPED:
            return "The job was stopped on every node. `3` launches another."
        if job.state is JobState.FAILED:
            if way_there:
                return f"The job has failed. To see why, press {way_there}."
            if node in job.nodes:
                return f"One rank caused it, and the rest are victims. `R` resumes without {node}."
            return "The verdict names the cause. `R` runs the job again, and `3` edits it."
        if node in job.nodes:
            return f"GPU {gpu} of {node} has fallen off the bus."
        if node and self.hot and self.hot[0] in job.nodes:
            return f"GPU {self.hot[1]} of {self.hot[0]} is overheating. Watch the job find its late rank."
        if node:
            return f"Relaunched with a spare in place of {node}. `1` shows the fleet."
        if way_there:
            return f"The job is running. To follow its logs, press {way_there}."
        return "Real processes are training. " + (
            "`K` stops them." if self.victim else "Watch: a GPU is about to fail."
        )

    async def _break_a_gpu(self, backend: Backend) -> None:
        while not self.victim:
            await asyncio.sleep(LOOK_INTERVAL_S)
            for job_id in await asyncio.to_thread(self._jobs_past, self.fault_after_step):
                with contextlib.suppress(ClusterConsoleError):
                    await self._break_a_gpu_of(backend, job_id)
        while not self.hot:
            await asyncio.sleep(LOOK_INTERVAL_S)
            if self.victim[0] in await asyncio.to_thread(self._jobs_past, self.heat_after_step):
                with contextlib.suppress(ClusterConsoleError):
                    await self._heat_a_gpu_of(backend, self.victim[0])

    async def _heat_a_gpu_of(self, backend: Backend, job_id: str) -> None:
        job = await jobs.status(backend, job_id)
        node, gpu = job.node_jobs[-1].node, job.node_jobs[-1].ranks[-1].gpu_index
        if job.state is JobState.RUNNING and job.attempt and gpu is not None:
            await asyncio.to_thread(self._demo.plant, node, Fault.GPU_HOT, gpu)
            self.hot = node, gpu

    async def _break_a_gpu_of(self, backend: Backend, job_id: str) -> None:
        job = await jobs.status(backend, job_id)
        node_job = job.node_jobs[min(1, len(job.node_jobs) - 1)]
        gpus = [rank.gpu_index for rank in node_job.ranks if rank.gpu_index is not None and rank.ended_at is None]
        if job.state is JobState.RUNNING and gpus and not self.victim:
            gpu = gpus[(len(gpus) - 1) // 2]
            await asyncio.to_thread(self._demo.plant, node_job.node, Fault.GPU_LOST, gpu)
            self.victim = job.id, node_job.node, gpu

    def _jobs_past(self, step: float) -> list[str]:
        """train.py names a checkpoint after its job, and puts the step first. It may run in a project's folder."""
        found, home = [], self._demo.layout.home
        for checkpoint in (*home.glob("checkpoints/*.json"), *home.glob("*/checkpoints/*.json")):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                if json.loads(checkpoint.read_text())[0] >= step:
                    found.append(checkpoint.stem)
        return found
