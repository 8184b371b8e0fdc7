"""Run a job's `--setup` command on its nodes."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from clusterconsole.backends.core.codec import decode_complete
from clusterconsole.backends.core.tasks import within
from clusterconsole.backends.core.text import plain
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.jobs.sharing import first_sharers, grouped
from clusterconsole.backends.jobs.start import NodesRefused
from clusterconsole.backends.launch.plan import LaunchPlan, NodePlan
from clusterconsole.backends.launch.workspace import working_directory
from clusterconsole.backends.rpc.pool import SessionPool
from clusterconsole.backends.transport.target import NodeError

LIMIT_S = 3600.0
SHOWN_LINES = 40
# The command travels in this variable, since it may hold a token and every user can read a command line.
COMMAND_VARIABLE = "CLUSTERCONSOLE_SETUP_COMMAND"

_NOT_FOUND = 127
_PATH_ADVICE = (
    "A shell over SSH has a short PATH. Give the program's whole path, "
    "or add its folder, as in --expand-env 'PATH=$HOME/.local/bin:$PATH'."
)


@dataclass(frozen=True, slots=True)
class _SetupEvent:
    exit_code: int | None
    # The end of it.
    output: str


class SetupFailed(NodesRefused):
    """The setup command failed on some nodes. The message ends with the output of one."""

    def __init__(self, reasons: Mapping[str, str], node: str, output: str) -> None:
        super().__init__(reasons)
        if lines := plain(output.replace("\r\n", "\n").replace("\r", "\n")).splitlines()[-SHOWN_LINES:]:
            self.message += f"\nThe end of its output on {fold([node])}:" + "".join(f"\n  {line}" for line in lines)


class Setup:
    def __init__(self, pool: SessionPool, plan: LaunchPlan, on_progress: Callable[[int, str], None]) -> None:
        """`on_progress` gets the number of nodes that are through, and the latest line that any has printed."""
        self.ran_on: list[str] = []
        self._pool = pool
        self._plan = plan
        self._on_progress = on_progress
        self._nodes = {node.node: node for node in plan.nodes}
        self._done_count = 0
        self._outputs: dict[str, str] = {}
        self._reasons: dict[str, str] = {}
        self._lacks_program = False

    async def run(self, nodes: Sequence[str], *, again: Callable[[str], bool]) -> None:
        """Run it on each node that has not been through it, or that is to run it `again`. Raises `SetupFailed`.

        Of the nodes that share the directory, one goes first: the rest then find made what they would all race to make.
        """
        directory = working_directory(self._plan.spec, self._plan.job_id)

        async def run_in_group(first: str, *others: str) -> None:
            await self._run_on(first, again(first))
            if first not in self._reasons:
                await asyncio.gather(*(self._run_on(node, again(node)) for node in others))

        groups = grouped(nodes, await first_sharers(self._pool, nodes, directory))
        await asyncio.gather(*(run_in_group(*group) for group in groups))
        if failed := [node for node in nodes if node in self._reasons]:
            error = SetupFailed(self._reasons, failed[0], self._outputs.get(failed[0], ""))
            if self._lacks_program:
                error.advice = _PATH_ADVICE
            raise error

    async def _run_on(self, node: str, again: bool) -> None:
        try:
            exit_code = await within(self._follow(self._nodes[node], again), LIMIT_S)
        except asyncio.TimeoutError:
            self._reasons[node] = f"--setup did not end within {LIMIT_S / 60:g} minutes"
        except NodeError as error:
            self._reasons[node] = f"--setup failed: {error.reason}"
        else:
            if exit_code:
                how = f"ended with code {exit_code}" if exit_code > 0 else f"was killed by signal {-exit_code}"
                self._reasons[node] = f"--setup {how}"
                self._lacks_program = self._lacks_program or exit_code == _NOT_FOUND
        self._done_count += 1
        self._on_progress(self._done_count, "")

    async def _follow(self, node: NodePlan, again: bool) -> int | None:
        spec = self._plan.spec
        session = await self._pool.session(node.node)
        events = session.run_setup(
            job=self._plan.job_id,
            argv=("/bin/sh", "-c", f'eval "${COMMAND_VARIABLE}"'),
            cwd=node.cwd,
            env={**node.env, COMMAND_VARIABLE: spec.setup or ""},
            unset=node.unset,
            key=json.dumps([spec.setup, spec.snapshot, node.cwd, node.container and node.container.image]),
            again=again,
            container=node.container.for_agent() if node.container else None,
        )
        exit_code = None
        async with contextlib.aclosing(events):
            async for data, _ in events:
                event = decode_complete(_SetupEvent, data)
                exit_code, self._outputs[node.node] = event.exit_code, event.output
                self._on_progress(self._done_count, "".join(event.output.strip().splitlines()[-1:]))
        if exit_code == 0:
            self.ran_on.append(node.node)
        return exit_code
