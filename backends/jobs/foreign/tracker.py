"""Which jobs the nodes' processes make up, and what became of those that were seen before."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.core.tasks import cancel_and_wait, within
from clusterconsole.backends.core.text import one_line
from clusterconsole.backends.diagnosis.verdict import StackGroup, Verdict
from clusterconsole.backends.hosts.nodeset import describe_errors, expand, fold
from clusterconsole.backends.jobs.foreign.joining import continued, is_ours, join
from clusterconsole.backends.jobs.foreign.store import Sighting, SightingStore
from clusterconsole.backends.logs.files import follow_paths
from clusterconsole.backends.logs.lines import ChunkKind, LogChunk
from clusterconsole.backends.model.foreign import ForeignJob, ProcessGroup, ProcessGroups, SlurmJob
from clusterconsole.backends.model.job_status import JobState
from clusterconsole.backends.model.job_summary import JobSummary, is_foreign_id
from clusterconsole.backends.rpc.session import NodeSession
from clusterconsole.backends.services import NodeServices
from clusterconsole.backends.telemetry.samples import mean
from clusterconsole.backends.transport.target import NodeError

JUDGED_AT_ONCE = 4
JUDGE_AGAIN_S = 60.0
SLURM_TIMEOUT_S = 20.0
FOLLOW_LOOK_S = 2.0


class ForeignJobs:
    """It knows only the chosen nodes, and only as of the last `look` at each."""

    def __init__(self, services: NodeServices) -> None:
        self.running: Mapping[str, ForeignJob] = {}
        # For each of our own jobs, the GPUs that its processes hold on each node.
        self.our_gpus: Mapping[str, Mapping[str, tuple[int, ...]]] = {}
        # The nodes that were asked longest ago come first.
        self.answers: dict[str, ProcessGroups] = {}
        # Why Slurm could not be asked for the jobs that have ended.
        self.slurm_error: str | None = None
        self._services = services
        self._store = SightingStore()
        self._sightings: dict[str, Sighting] | None = None
        self._judged_at: dict[str, float] = {}
        self._turns = asyncio.Semaphore(JUDGED_AT_ONCE)

    async def look(self, nodes: Iterable[str], *, read_gpus: bool = False, lazily: bool = False) -> dict[str, str]:
        """Ask these nodes for their processes, and say why some did not answer.

        Without `read_gpus`, a node goes by its last check. `lazily`, it may give its last answer again.
        """
        answers = await self._services.pool.each(
            nodes,
            lambda session: session.list_process_groups(
                self.answers.get(session.name) if lazily else None, read_gpus=read_gpus
            ),
        )
        has_changed = False
        for node, answer in answers.items():
            old, new = self.answers.pop(node, None), None if isinstance(answer, NodeError) else answer
            has_changed = has_changed or old is not new
            if new:
                self.answers[node] = new
        if has_changed or self._sightings is None:
            await self._join()
        return {node: answer.reason for node, answer in answers.items() if isinstance(answer, NodeError)}

    async def forget(self, nodes: Collection[str]) -> None:
        """Drop what these nodes said, since they cannot be seen now."""
        if [self.answers.pop(node) for node in nodes if node in self.answers]:
            await self._join()

    async def ask_slurm(self) -> None:
        """Learn how the user's latest Slurm jobs ended, if a node runs Slurm. They need not have been seen to run."""
        node = next((node for node, answer in self.answers.items() if answer.has_slurm), None)
        if node is None:
            return
        try:
            answer = (await within(self._services.pool.each([node], _ended_slurm_jobs), SLURM_TIMEOUT_S))[node]
        except asyncio.TimeoutError:
            answer = NodeError(node, "no answer")
        self.slurm_error = answer.reason if isinstance(answer, NodeError) else None
        for record in () if isinstance(answer, NodeError) else answer:
            old = (self._sightings or {}).get(f"slurm-{record.number}")
            job = self._with_record(old.job if old else None, record)
            if job and job.id not in self.running and not (old and old.job.slurm):
                await self._keep(Sighting(job))

    async def judge_ended(self) -> None:
        """Give a verdict to each remembered job whose processes are no longer listed."""
        now = time.monotonic()
        due = [
            each.job
            for each in self._remembered()
            if not each.verdict
            and not self.answers.keys().isdisjoint(each.job.nodes)
            and now - self._judged_at.get(each.job.id, -JUDGE_AGAIN_S) >= JUDGE_AGAIN_S
        ]
        self._judged_at.update((job.id, now) for job in due)
        await asyncio.gather(*map(self._judge, due))

    def summaries(self) -> list[JobSummary]:
        """List the jobs that run, and those of the user's that were seen before. `with_load` can add to the first."""
        found = [_summary(job, JobState.RUNNING) for job in self.running.values()]
        for each in self._remembered():
            summary = _summary(each.job, JobState.UNKNOWN)
            if verdict := each.verdict:
                exit_code = each.job.slurm.exit_code if each.job.slurm else None
                summary = replace(
                    summary, state=verdict.state, cause=verdict.cause, ended_at=each.ended_at, exit_code=exit_code
                )
            found.append(summary)
        return found

    def with_load(self, summary: JobSummary, gpus: Mapping[str, Sequence[int]]) -> JobSummary:
        """Add to a job the count of these GPUs and their mean load."""
        loads = [self.answers[node].utilization_pct.get(index) for node, indices in gpus.items() for index in indices]
        were_read = any(self.answers[node].utilization_pct for node in summary.nodes if node in self.answers)
        return replace(summary, gpus=len(loads) if were_read else None, utilization_pct=mean(loads))

    def own_jobs(self) -> list[ForeignJob]:
        """List the user's own jobs on the chosen nodes, whether or not they still run."""
        return [*(job for job in self.running.values() if job.is_own), *(each.job for each in self._remembered())]

    async def find(self, job_id: str) -> ForeignJob:
        """Give a job with all that was ever seen of it. The nodes are asked only if it is not known yet."""
        errors: Mapping[str, str] = {}
        if job_id not in self.running:
            errors = await self.look(
                (node for node in self._services.names if node not in self.answers), read_gpus=True
            )
        if job_id not in self.running and job_id.startswith("slurm-"):
            await self.ask_slurm()
        if sighting := (self._sightings or {}).get(job_id):
            return sighting.job
        if job_id in self.running:
            return self.running[job_id]
        advice = (
            "`clusterconsole jobs --all` lists the jobs; give the same -H or -w. "
            "For one that ended before it was seen, give its log: `clusterconsole why --file LOG`."
        )
        advice += f" Not reached: {fold(errors)}." if errors else ""
        advice += f" Slurm could not be asked: {self.slurm_error}." if self.slurm_error else ""
        raise InputError(f"there is no job {job_id!r}", advice)

    async def why(self, job_id: str) -> Verdict:
        """Judge a job as it is now. A cause that was found at its end stands, since its log may be written over."""
        job = await self.find(job_id)
        kept = (self._sightings or {}).get(job_id)
        return kept.verdict if kept and kept.verdict and kept.verdict.cause else await self._judge(job)

    async def stacks(self, job_id: str) -> Sequence[StackGroup]:
        """Collect the ranks' Python stacks, without pausing them."""
        from clusterconsole.backends.jobs.foreign.evidence import collect_stacks, observe

        seen = await observe(await self.find(job_id), self._services.pool)
        if not seen.ranks and not seen.has_ended:
            raise InputError(f"job {job_id} runs no rank at present, only its launcher")
        return await collect_stacks(seen, self._services.pool)

    async def logs(self, job_id: str, *, follow: bool) -> AsyncGenerator[LogChunk, None]:
        """Give the lines of the job's output files. With `follow`, go on until its processes have ended."""
        from clusterconsole.backends.jobs.foreign.evidence import observe

        pool = self._services.pool
        seen = await observe(await self.find(job_id), pool)
        if not seen.job.is_own:
            raise InputError(f"job {job_id} belongs to {seen.job.owner}, and only they can see where its output goes")
        if not (files := seen.files()):
            raise InputError(f"job {job_id} has no log to read: {seen.lack_of_logs}", describe_errors(seen.unseen))
        ended = asyncio.Event()

        async def wait_for_end() -> None:
            while not (await observe(seen.job, pool)).has_ended:
                await asyncio.sleep(FOLLOW_LOOK_S)
            ended.set()

        waiting = [asyncio.create_task(wait_for_end())] if follow and not seen.has_ended else []
        for node, reason in seen.unseen.items():
            # Its files may be its own, and then the log is not whole.
            if seen.job.parts[node].outputs:
                yield LogChunk(node, None, time.time(), f"{one_line(reason)}\n".encode(), ChunkKind.NOTE)
        try:
            async with contextlib.aclosing(follow_paths(pool, files, wait=bool(waiting), until=ended)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            await cancel_and_wait(*waiting)

    async def _judge(self, job: ForeignJob) -> Verdict:
        from clusterconsole.backends.jobs.foreign.evidence import explain, observe

        async with self._turns:
            seen = await observe(job, self._services.pool)
            if seen.has_ended and job.launcher == "slurm" and job.is_own and not job.slurm:
                await self.look(seen.activity)
                await self.ask_slurm()
                job = (self._sightings or {}).get(job.id, Sighting(job)).job
                seen = await observe(job, self._services.pool)
            verdict = await explain(seen, self._services)
        latest = (self._sightings or {}).get(job.id)
        if seen.has_ended and latest and latest.job.parts == job.parts and job.id not in self.running:
            await self._keep(Sighting(job, verdict, seen.ended_at))
        return verdict

    def _remembered(self) -> list[Sighting]:
        """Those on the chosen nodes that do not run now."""
        chosen = set(self._services.names)
        sightings = (self._sightings or {}).values()
        return [each for each in sightings if each.job.id not in self.running and not chosen.isdisjoint(each.job.nodes)]

    async def _join(self) -> None:
        if self._sightings is None:
            self._sightings = await asyncio.to_thread(self._store.load)
        our_gpus: dict[str, dict[str, tuple[int, ...]]] = {}
        for node, answer in self.answers.items():
            for group in filter(is_ours, answer.groups):
                our_gpus.setdefault(group.key, {})[node] = group.gpus
        self.running, self.our_gpus = join(self.answers, time.time()), our_gpus
        for job in [job for job in self.running.values() if _is_worth_keeping(job)]:
            old = self._sightings.get(job.id)
            whole = continued(old.job if old else None, job)
            self._judged_at.pop(job.id, None)
            if old is None or old.verdict or whole.parts != old.job.parts:
                await self._keep(Sighting(whole))

    async def _keep(self, sighting: Sighting) -> None:
        assert self._sightings is not None
        self._sightings[sighting.job.id] = sighting
        await asyncio.to_thread(self._store.keep, sighting)

    def _with_record(self, job: ForeignJob | None, record: SlurmJob) -> ForeignJob | None:
        """Add Slurm's record to a job, or make the job from it. None if it ran on none of the chosen nodes."""
        parts = dict(job.parts) if job else {}
        blank = ProcessGroup(
            "slurm", record.number, "", False, record.owner, True, "", (), record.started_at, (), (), (), ()
        )
        with contextlib.suppress(InputError):
            for name in expand(record.nodes):
                for host in self._services.host_index.find(name)[:1]:
                    parts.setdefault(host.name, blank)
        job_id = f"slurm-{record.number}"
        if not parts or not is_foreign_id(job_id):
            return None
        # The node that ran the batch script may be the one that was lost, and the file is mostly on a shared disk.
        parts = {node: replace(part, outputs=part.outputs or record.outputs) for node, part in parts.items()}
        name, command = one_line(record.name), job.command if job else one_line(record.command)
        return ForeignJob(
            job_id, name, "slurm", record.owner, True, command, record.started_at, record.ended_at, parts, record
        )


def _is_worth_keeping(job: ForeignJob) -> bool:
    """Of a lone program without a log, nothing can be said once it has ended."""
    return job.is_own and (job.is_distributed or any(part.outputs for part in job.parts.values()))


async def _ended_slurm_jobs(session: NodeSession) -> list[SlurmJob]:
    offset_s = session.clock_offset_s
    records = await session.list_ended_slurm_jobs()
    return [replace(each, started_at=each.started_at - offset_s, ended_at=each.ended_at - offset_s) for each in records]


def _summary(job: ForeignJob, state: JobState) -> JobSummary:
    return JobSummary(
        job.id, job.name, state, job.nodes, 1, job.started_at, job.command, owner=job.owner, launcher=job.launcher
    )
