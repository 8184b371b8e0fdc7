"""Which jobs there are, from this machine's store and from the nodes' folders."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.core.text import counted
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.jobs.queue import Queue, QueuedJob
from clusterconsole.backends.jobs.record import JobRecord, is_job_id
from clusterconsole.backends.jobs.scan import NodeJobScanner, ScanResult
from clusterconsole.backends.jobs.store import LocalJobStore
from clusterconsole.backends.model.job_status import JobState
from clusterconsole.backends.model.job_summary import refuse_foreign
from clusterconsole.backends.rpc.pool import SessionPool
from clusterconsole.backends.rpc.replies import NodeJobEntry


@dataclass(frozen=True, slots=True)
class ListedJob:
    """A job's latest attempt, with what its nodes just said of it. Nodes in neither mapping were not asked."""

    record: JobRecord
    node_jobs: Mapping[str, NodeJobEntry]
    errors: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class JobListing:
    # Newest first.
    jobs: Sequence[ListedJob]
    # The selected nodes that did not answer, with the reasons.
    unreachable: Mapping[str, str]


class JobIndex:
    """`pool_of` gives the pool that reaches a job's nodes. Those of a job that `is_settled` are not asked."""

    def __init__(
        self,
        pool: SessionPool,
        nodes: Sequence[str],
        store: LocalJobStore,
        pool_of: Callable[[JobRecord], SessionPool],
        is_settled: Callable[[JobRecord], bool],
    ) -> None:
        self._pool = pool
        self.nodes = nodes
        self._store = store
        self.queue = Queue(store)
        self._pool_of = pool_of
        self._is_settled = is_settled
        self._scanners: dict[SessionPool, NodeJobScanner] = {}
        # The latest attempt seen of each job. It stands in for the store where that has none or cannot be written.
        self._seen: dict[str, JobRecord] = {}

    def remember(self, record: JobRecord) -> None:
        """Note an attempt as the job's latest."""
        self._seen[record.id] = record

    def adopt(self, record: JobRecord, pool: SessionPool) -> JobRecord:
        """Note an attempt that a node of `pool` told us of, and give it as we will use it.

        ssh options can run commands, so a node's word on how to connect, or on our files, is never taken.
        """
        ours = self.known(record.id)
        record = replace(
            record,
            transport=pool.options,
            exclusions_path=ours.exclusions_path if ours else None,
            on_fail_digest=ours.on_fail_digest if ours else None,
            alerts_digest=ours.alerts_digest if ours else None,
        )
        if not ours or ours.attempt < record.attempt:
            self.remember(record)
        return record

    def forget(self, job_id: str) -> None:
        """Drop all that this machine knows of a job."""
        self._seen.pop(job_id, None)
        self._store.forget(job_id)

    def known(self, job_id: str) -> JobRecord | None:
        """Give the latest attempt that this machine knows of, without asking a node."""
        records = filter(None, (self._store.record(job_id), self._seen.get(job_id)))
        return max(records, key=lambda record: record.attempt, default=None)

    async def listing(self, *, everywhere: bool, most_nodes: int | None = None) -> JobListing:
        """List the jobs. Only `everywhere` takes in those that this machine started on none of the selected nodes.

        It also asks each selected node as the newest launch on it did, since the user has not said how.
        With `most_nodes`, repeated listings go round a large fleet, and ask only about known jobs every time.
        """
        selected = set(self.nodes)
        records = [
            record
            for record in await asyncio.to_thread(self._all_known)
            if everywhere or not selected.isdisjoint(host.name for host in record.selection.hosts)
        ]
        pools = dict.fromkeys(self.nodes, self._pool)
        if everywhere:
            pools.update(self._pools_of_launches(records))
        scans, unreachable = await self._scan(pools, records, most_nodes)
        latest = {record.id: record for record in records}
        for pool, seen in scans.items():
            found = [
                self._fetch(pool, job_id, attempt, seen.holders(job_id, attempt))
                for job_id, attempt in seen.latest_attempts().items()
                if job_id not in latest or latest[job_id].attempt < attempt
            ]
            latest.update((record.id, record) for record in await asyncio.gather(*found) if record)
        listed = await asyncio.gather(*(self._where_it_is(record, scans) for record in latest.values()))
        listed.sort(key=lambda job: (job.record.started_at, job.record.id), reverse=True)
        return JobListing(listed, unreachable)

    async def queued(self, *, everywhere: bool) -> list[QueuedJob]:
        """List the jobs that have not started, newest first. `everywhere` is as for `listing`."""
        selected, jobs = set(self.nodes), await asyncio.to_thread(self.queue.jobs)
        return [job for job in reversed(jobs) if everywhere or not selected.isdisjoint(job.nodes)]

    async def find(self, text: str | None, *, everywhere: bool) -> str:
        """Give the id of the job that `text` means: an id, else the newest of that name, else a unique prefix.

        None means the newest job.
        """
        if text and is_job_id(text) and (self.known(text) or self.queue.job(text)):
            return text
        queued = await self.queued(everywhere=everywhere)
        listing = await self.listing(everywhere=everywhere)
        found: dict[str, JobRecord | QueuedJob] = {job.record.id: job.record for job in listing.jobs}
        found.update((job.id, job) for job in queued)
        records = sorted(found.values(), key=lambda job: job.listed_at, reverse=True)
        if text is None and records:
            return records[0].id
        for matches in ([r for r in records if r.id == text], [r for r in records if r.name == text]):
            if matches:
                return matches[0].id
        ids = [record.id for record in records if text and record.id.startswith(text)]
        if len(ids) == 1:
            return ids[0]
        if ids:
            raise InputError(f"{text!r} could be any of {', '.join(ids)}", "Give more of the id.")
        advice = (
            "`clusterconsole jobs` lists the jobs. For one that another machine started, give its hostfile with -H. "
            "One that was started some other way goes by its id in `jobs --all`."
        )
        if listing.unreachable:
            advice += f" Not reached: {fold(listing.unreachable)}."
        raise InputError("there is no job" + ("" if text is None else f" {text!r}"), advice)

    async def latest(self, job_id: str, *, ask_spares: bool = False) -> JobRecord:
        """Give the job's latest attempt. Another machine may have relaunched it, so its last known nodes are asked.

        They and its voters were told of its successor. An older release told nobody, so whoever acts on the answer
        must also `ask_spares`.
        """
        refuse_foreign(job_id)
        record = self.known(job_id) or await self._first_sight(job_id)
        while True:
            pool = self._pool_of(record)
            seen = await self._scanner(pool).look(record.nodes)
            node_jobs = seen.node_jobs.get((job_id, record.attempt), {}).values()
            states = {node_job.state for node_job in node_jobs}
            others = [host.name for host in record.selection.hosts] if ask_spares else record.voters
            if JobState.RUNNING not in states and (ask_spares or states != {JobState.SUCCEEDED}):
                seen = await self._scanner(pool).look(dict.fromkeys((*record.nodes, *others)), 0, set(others))
            attempt = seen.latest_attempts().get(job_id, 0)
            if attempt <= record.attempt:
                return record
            newer = await self._fetch(pool, job_id, attempt, seen.holders(job_id, attempt))
            if not newer:
                return record
            record = newer

    async def attempt(self, job_id: str, attempt: int | None) -> JobRecord:
        """Give one attempt, counted from 0. None means the latest."""
        refuse_foreign(job_id)
        if attempt is not None:
            for known in (self.known(job_id), self._store.record(job_id, attempt)):
                if known and known.attempt == attempt:
                    return known
        latest = await self.latest(job_id)
        if attempt in (None, latest.attempt):
            return latest
        if attempt is None or not 0 <= attempt < latest.attempt:
            raise InputError(f"job {job_id} has had {counted(latest.attempt + 1, 'attempt')}", "They count from 1.")
        # A job that has moved no longer lists the nodes of its earlier attempts.
        listed = [host.name for host in latest.selection.hosts]
        for pool, nodes in ((self._pool_of(latest), listed), (self._pool, self.nodes)):
            seen = await self._scanner(pool).look(nodes)
            if record := await self._fetch(pool, job_id, attempt, seen.holders(job_id, attempt)):
                return record
        raise InputError(f"no node that answers has attempt {attempt + 1} of job {job_id}")

    async def was_chosen(self, record: JobRecord) -> bool:
        """Say whether any of the listed nodes still knows that a claim chose this attempt."""
        seen = await self._scanner(self._pool_of(record)).look([host.name for host in record.selection.hosts])
        return (record.id, record.attempt) in seen.successors

    async def _scan(
        self, pools: Mapping[str, SessionPool], records: Sequence[JobRecord], most_nodes: int | None
    ) -> tuple[dict[SessionPool, ScanResult], dict[str, str]]:
        """Ask each selected node through its pool, and the unsettled jobs' nodes. Also says who did not answer."""
        wanted, urgent = self._nodes_to_ask(pools, records)
        results = await asyncio.gather(
            *(self._scanner(pool).look(nodes, most_nodes, urgent) for pool, nodes in wanted.items())
        )
        scans = dict(zip(wanted, results, strict=True))
        unreachable = {node: scans[pool].errors[node] for node, pool in pools.items() if node in scans[pool].errors}
        # Flags that reach no node at all may be out of date: a deleted ssh config, or an allocation that has ended.
        stale = {
            pool
            for pool, scan in scans.items()
            if len(scan.errors) == len(wanted[pool]) and pool.options != self._pool.options
        }
        retried = [node for node in unreachable if pools[node] in stale]
        if retried:
            scan = scans[self._pool] = await self._scanner(self._pool).look(
                wanted[self._pool] | dict.fromkeys(retried), 0
            )
            for node in retried:
                if node not in scan.errors:
                    del unreachable[node]
        return scans, unreachable

    def _nodes_to_ask(
        self, pools: Mapping[str, SessionPool], records: Sequence[JobRecord]
    ) -> tuple[dict[SessionPool, dict[str, None]], set[str]]:
        """The nodes of each pool, in order, and those among them whose earlier answer will not do."""
        wanted: dict[SessionPool, dict[str, None]] = {self._pool: {}}
        for node, pool in pools.items():
            wanted.setdefault(pool, {})[node] = None
        urgent: set[str] = set()
        for record in records:
            if self._is_settled(record):
                continue
            pool = self._pool_of(record)
            wanted.setdefault(pool, {}).update(dict.fromkeys(record.nodes))
            if self._scanner(pool).runs(record, record.nodes[0]):
                # The first node hears of a failure anywhere, so it speaks for a job that runs.
                urgent.add(record.nodes[0])
            else:
                urgent.update(record.nodes)
        return wanted, urgent

    def _pools_of_launches(self, records: Sequence[JobRecord]) -> dict[str, SessionPool]:
        """For each selected node that a launch has reached, the pool of the newest such launch."""
        targets = self._pool.targets
        left = {(node, targets[node].host, targets[node].user, targets[node].port) for node in self.nodes}
        pools: dict[str, SessionPool] = {}
        for record in sorted(records, key=lambda record: record.started_at, reverse=True):
            reached = left.intersection((host.name, host.host, host.user, host.port) for host in record.selection.hosts)
            for node, *_ in reached:
                pools[node] = self._pool_of(record)
            left -= reached
        return pools

    async def _first_sight(self, job_id: str) -> JobRecord:
        if queued := self.queue.job(job_id):
            way_on = "Launch it anew." if queued.state.ended else f"To cancel it: clusterconsole stop {job_id}"
            raise InputError(f"job {job_id} is on no node", f"{queued.explanation}\n{way_on}")
        for job in (await self.listing(everywhere=False)).jobs:
            if job.record.id == job_id:
                return job.record
        raise InputError(f"there is no job {job_id!r}")

    async def _fetch(self, pool: SessionPool, job_id: str, attempt: int, nodes: list[str]) -> JobRecord | None:
        record = await self._scanner(pool).record(job_id, attempt, nodes)
        return record and self.adopt(record, pool)

    async def _where_it_is(self, record: JobRecord, scans: Mapping[SessionPool, ScanResult]) -> ListedJob:
        """Follow a job that has moved off the nodes which were asked."""
        job = self._listed(record, scans)
        has_moved = any((record.id, record.attempt) in seen.successors for seen in scans.values())
        if job.node_jobs or job.errors or not has_moved:
            return job
        record = await self.latest(record.id)
        pool = self._pool_of(record)
        return self._listed(record, {pool: await self._scanner(pool).look(record.nodes, 0)})

    def _listed(self, record: JobRecord, scans: Mapping[SessionPool, ScanResult]) -> ListedJob:
        key = record.id, record.attempt
        # Other flags than the job's own may reach only some of its nodes, and the rest would then seem to be lost.
        own = None if self._is_settled(record) else scans.get(self._pool_of(record))
        seen = next((seen for seen in (own, *scans.values()) if seen and key in seen.node_jobs), own)
        if seen is None:
            return ListedJob(record, {}, {})
        errors = {node: seen.errors[node] for node in record.nodes if node in seen.errors}
        # A start that lost may have left a folder with this attempt's number on another node.
        node_jobs = seen.node_jobs.get(key, {})
        return ListedJob(record, {node: node_jobs[node] for node in record.nodes if node in node_jobs}, errors)

    def _all_known(self) -> list[JobRecord]:
        """A job that only the nodes told us of is not among them, so that it goes when its folders do."""
        in_store = [job_id for job_id in self._store.job_ids() if self._store.record(job_id)]
        return list(filter(None, map(self.known, in_store)))

    def _scanner(self, pool: SessionPool) -> NodeJobScanner:
        if pool not in self._scanners:
            self._scanners[pool] = NodeJobScanner(pool)
        return self._scanners[pool]
