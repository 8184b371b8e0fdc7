"""What `--sync` and `--setup` do between preflight and the start. Preflight then runs again, on what they have made."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.tasks import uninterrupted, within
from clusterconsole.backends.core.text import counted, one_line, size_text
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.jobs.launcher import plan_attempt
from clusterconsole.backends.jobs.planned import OnEvent, PlannedAttempt, PreparationProgress
from clusterconsole.backends.jobs.setup import Setup
from clusterconsole.backends.jobs.start import NodesRefused
from clusterconsole.backends.jobs.sync import CheckedOut, ObjectSource, Sync
from clusterconsole.backends.launch.plan import LaunchPlan
from clusterconsole.backends.launch.snapshot import NAMED_FILES, take_snapshot
from clusterconsole.backends.launch.workspace import Snapshot, working_directory
from clusterconsole.backends.model.notice import Notice
from clusterconsole.backends.rpc.pool import SessionPool
from clusterconsole.backends.services import NodeServices
from clusterconsole.backends.transport.target import NodeError

DISCARD_LIMIT_S = 20.0


class Preparation:
    def __init__(
        self, planned: PlannedAttempt, services: NodeServices, earlier_pool: SessionPool | None, on_event: OnEvent
    ) -> None:
        """`earlier_pool` reaches the nodes of the attempt before."""
        assert planned.plan
        self._planned = planned
        self._services = services
        self._pool = services.pool
        self._earlier_pool = earlier_pool
        self._on_event = on_event
        self._job_id = planned.plan.job_id
        self._directory = working_directory(planned.spec, self._job_id)
        self._source: ObjectSource | None = None
        self._touched: set[str] = set()

    async def run(self) -> PlannedAttempt:
        """Prepare the nodes, and give the plan that can be started. A first attempt that fails leaves no directory."""
        try:
            return await self._run()
        except BaseException:
            if self._source and not self._planned.previous:
                await uninterrupted(self._discard())
            raise

    async def _run(self) -> PlannedAttempt:
        first = planned = self._planned
        spec, inputs = first.spec, first.unprepared
        assert inputs and planned.plan
        if spec.sync:
            self._source = await self._find_source()
            spec = replace(spec, snapshot=self._source.id)
        plan = replace(planned.plan, spec=spec)
        prepared: set[str] = set()
        # A node can go bad while it is being prepared, and a spare then takes its place.
        while nodes := [node.node for node in plan.nodes if node.node not in prepared]:
            prepared.update(nodes)
            await self._prepare(plan, nodes)
            planned = await plan_attempt(
                self._services,
                spec,
                inputs.selection,
                first.previous,
                same_size=inputs.same_size,
                left_out=inputs.left_out,
                job_id=self._job_id,
                prepared=prepared,
            )
            if not (planned.ready and planned.plan):
                raise planned.refusal()
            plan = planned.plan
        if self._source and spec.max_restarts:
            await self._leave_with_voters(self._source, planned.voters)
        for finding in planned.warnings:
            if not any((finding.id, finding.nodes) == (known.id, known.nodes) for known in first.warnings):
                self._on_event(Notice(finding.text, "warn"))
        return replace(
            first,
            spec=planned.spec,
            plan=plan,
            nodes=planned.nodes,
            voters=planned.voters,
            scripts=planned.scripts,
            unprepared=None,
        )

    async def _find_source(self) -> ObjectSource:
        spec, previous = self._planned.spec, self._planned.previous
        if not (spec.snapshot and previous and self._earlier_pool):
            return ObjectSource(self._planned.snapshot or await asyncio.to_thread(take_snapshot, spec))
        # A node that preflight has just heard from costs no time-out.
        answered = {node.name for node in self._planned.nodes.values() if node.environment}
        holders = sorted(dict.fromkeys((*previous.nodes, *previous.voters)), key=lambda node: node not in answered)
        return ObjectSource(Snapshot(spec.snapshot, {}), [(self._earlier_pool, node) for node in holders])

    async def _prepare(self, plan: LaunchPlan, nodes: Sequence[str]) -> None:
        afresh = await self._sync(self._source, nodes) if self._source else set()
        if not plan.spec.setup:
            return

        def show(done_count: int, line: str) -> None:
            text = f"Running --setup: {done_count}/{len(nodes)} nodes  {one_line(line)}"
            self._on_event(PreparationProgress(done_count / len(nodes), text.rstrip()))

        setup, is_restart = Setup(self._pool, plan, show), bool(self._planned.earlier_failures)
        if not is_restart:
            # Progress shows only in a terminal, and an install takes minutes.
            self._on_event(Notice(f"Running --setup on {counted(len(nodes), 'node')}."))
        show(0, "")
        await setup.run(nodes, again=lambda node: not is_restart or node in afresh)
        if setup.ran_on:
            self._on_event(Notice(f"Ran --setup on {fold(setup.ran_on)}."))

    async def _sync(self, source: ObjectSource, nodes: Sequence[str]) -> set[str]:
        """Give the nodes on which the directory is new."""

        def show() -> None:
            text = f"Sending the snapshot: {size_text(sync.sent_bytes)} so far"
            self._on_event(PreparationProgress(sync.sent_count / max(1, sync.lacking_count), text))

        sync = Sync(self._pool, self._job_id, source, show)
        self._touched.update(nodes)
        show()
        answers = await sync.check_out(nodes, self._directory)
        if errors := {node: each for node, each in answers.items() if isinstance(each, NodeError)}:
            raise NodesRefused({node: f"--sync failed: {error.reason}" for node, error in errors.items()})
        done = {node: each for node, each in answers.items() if isinstance(each, CheckedOut)}
        self._report(done, sync.sent_bytes)
        return {node for node in done if done[node].is_new}

    def _report(self, done: Mapping[str, CheckedOut], sent_bytes: int) -> None:
        by_change: dict[tuple[int, int], list[str]] = {}
        by_kept: dict[tuple[str, ...], list[str]] = {}
        for node, each in done.items():
            if each.written or each.removed:
                by_change.setdefault((each.written, each.removed), []).append(node)
            if each.kept:
                by_kept.setdefault(each.kept, []).append(node)
        changes = [
            f"{counted(written, 'file')} written{f' and {removed:,} removed' if removed else ''} on {fold(nodes)}"
            for (written, removed), nodes in by_change.items()
        ]
        said = "; ".join(changes) or "no file needed a change"
        spec = self._planned.spec
        what = "the job's snapshot" if spec.snapshot and self._planned.previous else spec.cwd
        self._on_event(Notice(f"Synced {what} to {self._directory}: {said}. Sent {size_text(sent_bytes)}."))
        for kept, nodes in by_kept.items():
            names = ", ".join(map(one_line, kept[:NAMED_FILES]))
            more = f" and {len(kept) - NAMED_FILES:,} more" if len(kept) > NAMED_FILES else ""
            text = f"{fold(nodes)}: changed there, so left as found and not as in the snapshot: {names}{more}"
            self._on_event(Notice(text, "warn"))
        if self._planned.previous and (new := [node for node in done if done[node].is_new]):
            text = f"{fold(new)}: {self._directory} is new there, so it has no checkpoint of an earlier attempt"
            self._on_event(Notice(text, "warn"))

    async def _leave_with_voters(self, source: ObjectSource, voters: Sequence[str]) -> None:
        """A restart needs most of the voters anyway, so one of them will be there to give a spare the code."""
        self._touched.update(voters)
        answers = await Sync(self._pool, self._job_id, source, lambda: None).store(voters)
        for node, error in answers.items():
            if error:
                self._on_event(Notice(f"{node}: it keeps no copy of the snapshot for spares ({error.reason})", "warn"))

    async def _discard(self) -> None:
        discarding = self._pool.each(self._touched, lambda each: each.discard_workspace(self._job_id, self._directory))
        with contextlib.suppress(asyncio.TimeoutError, ClusterConsoleError):
            await within(discarding, DISCARD_LIMIT_S)
