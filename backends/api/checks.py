"""Run the health checks, choose what they expect, and act on what they find."""

from __future__ import annotations

import asyncio
import dataclasses
import math
import os
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from clusterconsole.backends.api.backend import Backend
from clusterconsole.backends.api.check_actions import CheckActions
from clusterconsole.backends.api.check_results import check_ids, narrowed, report_of
from clusterconsole.backends.api.check_values import CheckEnd, CheckReport, CheckRequest, ProfileInfo
from clusterconsole.backends.api.streams import Events
from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.core.tasks import cancel_and_wait
from clusterconsole.backends.health.checker import HealthChecker
from clusterconsole.backends.health.deep.catalog import (
    BURN_IN_CHECKS,
    DEEP_CHECKS,
    MAX_BURN_IN_S,
    PAIR_CHECK,
    DeepProgress,
)
from clusterconsole.backends.health.peers import MIN_NODES
from clusterconsole.backends.health.result import CheckResult, NodeHealth
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.model.notice import Notice

NAME_THE_SLOW_AFTER_S = 3.0

CheckEvent = Notice | DeepProgress | CheckEnd


def check(backend: Backend, request: CheckRequest, *, operation: str | None = None) -> AsyncGenerator[CheckEvent, None]:
    """Run one round of checks on every node, and act on the results. The last event is a `CheckEnd`.

    Interrupted while nodes are being read, it still ends with the answers that there are; later, with nothing.
    """
    events: Events[CheckEvent] = Events()

    async def work() -> None:
        # A checker of its own, since the profile and the choice of checks hold for this round alone.
        source = backend.settings.profile if request.profile is None else request.profile
        checker = HealthChecker(backend.pool, source, backend.history.record)
        try:
            await _CheckRound(backend, request, checker, events.put).run()
        finally:
            await checker.close()
        if checker.trouble:
            events.put(Notice(f"The ports' error counters are not kept for the next check: {checker.trouble}", "warn"))

    return events.of(work, backend, operation)


def run_deep(
    backend: Backend, names: Sequence[str], checks: Collection[str]
) -> AsyncGenerator[DeepProgress | CheckResult, None]:
    """Run deep checks on the watched fleet, and stream their progress and then their results, which stay on show."""
    events: Events[DeepProgress | CheckResult] = Events()

    async def work() -> None:
        try:
            results = await _run_deep(backend, backend.health, names, checks, events.put)
        finally:
            await backend.health.judge()
            backend.monitor.publish()
        for result in results:
            events.put(result)

    return events.of(work, backend, None)


def profile(backend: Backend) -> ProfileInfo:
    """Say which profile the watched fleet is judged by."""
    return ProfileInfo(backend.health.profile.name, backend.health.profile.notes)


async def use_profile(backend: Backend, source: str | None) -> ProfileInfo:
    """Judge the watched fleet by a built-in size or a file, or by none, and check the nodes that answer."""
    backend.health.set_profile(source)
    await backend.monitor.recheck([node.name for node in backend.monitor.fleet.nodes.values() if not node.error])
    return profile(backend)


def profile_names() -> list[str]:
    """List the built-in profiles."""
    from clusterconsole.backends.health.profiles.azure import size_names

    return list(size_names())


def profile_model(healths: Sequence[NodeHealth]) -> NodeHealth | None:
    """Choose the node that `save_profile` would describe."""
    from clusterconsole.backends.health.profiles import saving

    return saving.model_of(healths)


async def profile_exists(backend: Backend, path: str) -> bool:
    """Say whether saving would replace an earlier profile. Raises `InputError` for any other file."""
    from clusterconsole.backends.health.profiles import saving

    await asyncio.to_thread(saving.refuse_to_replace, Path(path))
    return os.path.exists(path)


async def save_profile(backend: Backend, path: str, model: NodeHealth) -> None:
    """Write down what a healthy node has, as a profile."""
    from clusterconsole.backends.health.profiles import saving

    await profile_exists(backend, path)
    await asyncio.to_thread(saving.save_profile, Path(path), [model])


class _CheckRound:
    def __init__(
        self, backend: Backend, request: CheckRequest, checker: HealthChecker, tell: Callable[[CheckEvent], None]
    ) -> None:
        self._backend = backend
        self._request = request
        self._names = request.nodes or backend.names
        self._checker = checker
        self._tell = tell
        self._only: set[str] | None = None
        self._excluded: set[str] = set()

    async def run(self) -> None:
        backend, request = self._backend, self._request
        await self._refuse_bad_input()
        self._excluded = await backend.exclusions.excluded_nodes()
        await self._survey()
        deep = set(DEEP_CHECKS) if request.deep else set()
        if request.pairs:
            deep.add(PAIR_CHECK)
        if request.burn_in:
            deep.update(BURN_IN_CHECKS)
        burn_in_s = _burn_in_s(request.burn_in)
        await _run_deep(backend, self._checker, self._names, self._only or deep, self._tell, burn_in_s)
        whole = await self._checker.judge()
        self._warn_if_peerless(whole.values())
        healths = narrowed(whole, self._names, self._only)
        actions = CheckActions(backend, healths, self._tell)
        await actions.take(request, whole)
        if request.capture is not None:
            await actions.capture(self._checker, request.capture)
        report = self._report(healths)
        report = dataclasses.replace(
            report,
            ok=report.ok and actions.ok,
            excluded=actions.excluded,
            spares_used=actions.spares_used,
            on_fail=actions.on_fail,
            errors=tuple(actions.errors) or None,
        )
        self._tell(CheckEnd(report, healths))

    async def _refuse_bad_input(self) -> None:
        request = self._request
        if request.on_fail is not None and not request.on_fail.strip():
            raise InputError("--on-fail: the command is empty", "Give a shell command, or leave the flag out.")
        _burn_in_s(request.burn_in)
        for text in self._checker.profile.notes:
            self._tell(Notice(text))
        if request.save_profile:
            await profile_exists(self._backend, request.save_profile)
        if request.capture is not None:
            from clusterconsole.backends.health.capture import refuse_to_replace

            await asyncio.to_thread(refuse_to_replace, Path(request.capture))
        if request.only:
            self._only = check_ids(request.only, self._checker.profile)
            self._checker.keep_own_checks(self._only)

    async def _survey(self) -> None:
        pending = set(self._names)

        async def name_the_slow() -> None:
            named: set[str] = set()
            while True:
                await asyncio.sleep(NAME_THE_SLOW_AFTER_S)
                if pending and pending != named:
                    named = set(pending)
                    self._tell(Notice(f"Waiting for {fold(named)}"))

        naming = asyncio.create_task(name_the_slow())
        try:
            await self._checker.survey(self._names, pending.discard)
        except asyncio.CancelledError:
            # Ctrl-C at one stuck node should not cost the answers of the rest.
            healths = narrowed(await self._checker.judge(), self._names, self._only)
            self._tell(CheckEnd(dataclasses.replace(self._report(healths), ok=False), healths, tuple(sorted(pending))))
            raise
        finally:
            await cancel_and_wait(naming)

    def _warn_if_peerless(self, healths: Iterable[NodeHealth]) -> None:
        """A node that fails beside its peers can pass alone, which is how one is checked after a repair."""
        read = [health.facts for health in healths if health.facts]
        has_devices = any(facts.gpus or facts.ib for facts in read)
        if len(read) < MIN_NODES and has_devices and self._backend.selection.listed and not self._checker.profile.name:
            text = f"Fewer than {MIN_NODES} nodes were read, so a missing GPU or port may not fail."
            self._tell(Notice(f"{text} Check them together with their peers, or give --profile.", "warn"))

    def _report(self, healths: Mapping[str, NodeHealth]) -> CheckReport:
        return report_of(healths, self._checker.profile, self._excluded, strict=self._request.strict)


async def _run_deep(
    backend: Backend,
    checker: HealthChecker,
    names: Sequence[str],
    checks: Collection[str],
    on_progress: Callable[[DeepProgress], None],
    burn_in_s: int | None = None,
) -> list[CheckResult]:
    """Those of `checks` that load the hardware: first on each node, and then between pairs."""
    single = (DEEP_CHECKS | BURN_IN_CHECKS).keys() & checks
    if not single and PAIR_CHECK not in checks:
        return []
    from clusterconsole.backends.health.deep.runner import DeepChecks

    runner = DeepChecks(backend.pool, checker)
    found: list[Sequence[CheckResult]] = []
    if single:
        found += (await runner.run(names, only=single, burn_in_s=burn_in_s, on_progress=on_progress)).values()
    if PAIR_CHECK in checks:
        found += (await runner.pairs(names, on_progress=on_progress)).values()
    return [result for results in found for result in results]


def _burn_in_s(asked: bool | float) -> int | None:
    if isinstance(asked, bool):
        return None
    if not isinstance(asked, int | float) or not 0 < asked <= MAX_BURN_IN_S:
        raise InputError(
            f"--burn-in takes seconds, above 0 and up to {MAX_BURN_IN_S:,}, not {asked!r}",
            "With no number, it lasts until the GPUs are hot.",
        )
    return math.ceil(asked)
