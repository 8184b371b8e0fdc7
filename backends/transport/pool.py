"""One session for each node, opened when it is first needed."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from clusterconsole.backends.records import MalformedRecord
from clusterconsole.backends.transport.bundle import agent_argv, agent_command
from clusterconsole.backends.transport.process import ProcessPipe
from clusterconsole.backends.transport.session import NodeSession
from clusterconsole.backends.transport.target import NodeError, Target, TransportOptions

T = TypeVar("T")


class SessionPool:
    def __init__(self, targets: Iterable[Target], options: TransportOptions) -> None:
        self.options = options
        self.targets = {target.name: target for target in targets}
        self._opening: dict[str, asyncio.Task[NodeSession]] = {}

    def add(self, targets: Iterable[Target]) -> None:
        """Learn of more nodes. A name that is already known keeps its target."""
        for target in targets:
            self.targets.setdefault(target.name, target)

    async def session(self, name: str) -> NodeSession:
        """The node's live session. Callers share one attempt to connect, and a later call tries again."""
        task = self._opening.get(name)
        if task is None or (task.done() and (task.cancelled() or task.exception() or task.result().down)):
            task = self._opening[name] = asyncio.create_task(self._open(self.targets[name]))
        return await asyncio.shield(task)

    def uses_srun(self, name: str) -> bool:
        """If so, a supervisor must stay inside its agent's step, and the job ends with its allocation."""
        return self.options.transport == "srun"

    async def lasting_session(self, name: str) -> NodeSession:
        """A session whose agent may start a supervisor that outlives this process."""
        return await self.session(name)

    async def each(self, names: Iterable[str], work: Callable[[NodeSession], Awaitable[T]]) -> dict[str, T | NodeError]:
        """Do `work` on all the nodes at once. A node's failure is its value."""

        async def attempt(name: str) -> T | NodeError:
            try:
                return await work(await self.session(name))
            except NodeError as error:
                return error
            except MalformedRecord as error:
                return NodeError(name, error.message)

        names = list(names)
        return dict(zip(names, await asyncio.gather(*map(attempt, names)), strict=True))

    async def close(self) -> None:
        tasks = list(self._opening.values())
        for task in tasks:
            task.cancel()
        opened = await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(session.close() for session in opened if isinstance(session, NodeSession)))

    async def _open(self, target: Target) -> NodeSession:
        argv = agent_argv(target)
        if target.host != "localhost":
            config = ["-F", self.options.ssh_config] if self.options.ssh_config else []
            argv = ["ssh", *config, "--", target.host, agent_command(target)]
        return await NodeSession.open(target.name, await ProcessPipe.start(argv))
