"""What can be done to nodes, from any screen that shows them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType

from clusterconsole.backends.api import exclusions, fleet, history
from clusterconsole.backends.api.nodes import login_argv
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.fleet.state import SEVERITY, NodeState
from clusterconsole.backends.health.result import CheckStatus, NodeHealth, NodeStatus
from clusterconsole.backends.hosts.exclusions import summarised
from clusterconsole.backends.hosts.host import Exclusion
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.console.tui.dialogs.deep import ChooseDeepChecks
from clusterconsole.console.tui.dialogs.exclude import Exclude
from clusterconsole.console.tui.dialogs.save import save_text
from clusterconsole.console.tui.screens.base import ConsoleScreen
from clusterconsole.console.tui.screens.copying import copy_files
from clusterconsole.console.tui.screens.terminal import run_on_terminal
from clusterconsole.widgets.base.ink import Line
from clusterconsole.widgets.node.text import named

SSH_FAILED = 255


class NodeActionsScreen(ConsoleScreen):
    """A screen with the keys that act on nodes. A subclass gives `targets`."""

    CHANGES = frozenset({"exclude", "exclude_gpu", "include", "deep", "shell", "run", "send", "launch"})
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "pane(1)", "pane", id="app.next_pane", tooltip="Next pane"),
        Binding("x", "exclude", "exclude", id="nodes.exclude", tooltip="Exclude from launches, with a reason"),
        Binding("u", "include", "include", id="nodes.include", tooltip="Include again: lift the exclusion"),
        Binding("exclamation_mark", "run", "run", id="nodes.run", tooltip="Run a shell command"),
        Binding("L", "launch", "launch", id="nodes.launch", tooltip="Launch a job, on the marked nodes if any"),
        Binding("r", "recheck", "recheck", id="nodes.recheck", tooltip="Recheck now, or reconnect"),
        Binding("s", "shell", "shell", id="nodes.shell", tooltip="Shell on the node"),
        Binding("l", "logs", "logs", id="nodes.logs", tooltip="Logs of the job there, or follow a file"),
        Binding("D", "deep", "deep checks", id="nodes.deep", tooltip="Deep checks: start or stop them"),
        Binding("d", "doctor", "doctor", id="nodes.doctor", tooltip="Doctor: which step of reaching the nodes fails"),
        Binding("H", "history", "History: rank the nodes by how often they failed", show=False, id="nodes.history"),
        Binding("C", "send", "Copy files to the nodes, or fetch them", show=False, id="nodes.send"),
        Binding("y", "copy", "Copy the names as a node set", show=False, id="nodes.copy"),
        Binding("ctrl+s", "export", "export", id="nodes.export", tooltip="Export a health report as Markdown"),
    ]

    def targets(self) -> Sequence[str]:
        """The nodes that a key acts on now."""
        raise NotImplementedError

    def launch_targets(self) -> Sequence[str]:
        """The nodes that the launch form is set to. None leaves the form as it is."""
        return self.targets()

    def shell_target(self) -> str | None:
        """The one node that a shell opens on."""
        return next(iter(self.targets()), None)

    def report_targets(self) -> Sequence[str]:
        """The nodes that a health report covers."""
        return self.targets()

    def check_in_question(self) -> str | None:
        """The id of the check that the cursor is on."""
        return None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """A terminal that is too small shows no target, and its hidden rows may name nodes that have left."""
        allowed = super().check_action(action, parameters)
        return None if allowed and self.has_class("-tiny") and action not in ("escape", "back", "help") else allowed

    def action_exclude(self) -> None:
        self.act("exclude", self.exclude)

    def action_include(self) -> None:
        self.act("include", self.include)

    def action_recheck(self) -> None:
        self.act("recheck", self._recheck)

    def action_run(self) -> None:
        from clusterconsole.console.tui.dialogs.run import RunCommand

        self.act("run a command", lambda nodes: self.ask(RunCommand(nodes)))

    def action_doctor(self) -> None:
        from clusterconsole.console.tui.dialogs.doctor import Doctor

        if names := list(self.targets()):
            self.app.push_screen(Doctor(names))

    def action_history(self) -> None:
        from clusterconsole.console.tui.dialogs.history import HistoryDialog

        async def show() -> None:
            if name := await self.ask(HistoryDialog()):
                self.app.call_later(self.console_app.open_node, name)

        self.attempt("show the history", show)

    def action_send(self) -> None:
        self.act("copy", self._send)

    def action_deep(self) -> None:
        self.act("run the deep checks", self._stop_deep if self.console_app.deep.running else self._start_deep)

    def action_shell(self) -> None:
        if name := self.shell_target():
            self.attempt("open a shell", partial(self._shell, name))

    def action_logs(self) -> None:
        from clusterconsole.console.tui.screens.jobs import open_logs

        self.act("open the logs", lambda nodes: open_logs(self, _names(nodes)))

    def action_launch(self) -> None:
        app = self.console_app
        app.attempt("open the launch form", partial(app.open_launch_form, self.launch_targets()))

    def action_copy(self) -> None:
        if names := self.targets():
            self.app.copy_to_clipboard(fold(names))
            self.notify(f"Copied {named(names)}")

    def action_export(self) -> None:
        self.attempt("save the report", partial(save_text, self.app, "the report", "health-report.md", self.report))

    def act(self, what: str, work: Callable[[Sequence[NodeState]], Awaitable[object]]) -> None:
        """Start `work` on the targets. They are fixed at the key press, whatever the cursor does afterwards."""
        if nodes := [self.fleet.nodes[name] for name in self.targets()]:
            self.console_app.attempt(what, partial(work, nodes))

    async def report(self) -> str:
        """Write the health report as Markdown."""
        healths = [_health(self.fleet.nodes[name]) for name in self.report_targets()]
        return await self.backend.call(history.report, healths)

    async def exclude(self, nodes: Sequence[NodeState], gpu: int | None = None) -> None:
        """Ask for a reason, and exclude the nodes or one GPU of theirs."""
        if request := await self.ask(Exclude(nodes, self._likely_reason(nodes, gpu), gpu)):
            reason, gpus, expires_at = request
            made = await self.backend.call(
                exclusions.exclude_nodes, _names(nodes), reason, gpus=gpus, expires_at=expires_at
            )
            await self.show_change("Excluded", made)

    async def include(self, nodes: Sequence[NodeState], gpus: Collection[int] = ()) -> None:
        """Ask for consent, and lift the exclusions of the nodes or of some of their GPUs."""
        entries = [entry for node in nodes for entry in _exclusions_of(node, gpus)]
        if not entries:
            self.notify(f"Nothing is excluded on {named(_names(nodes))}.")
            return
        names = list(dict.fromkeys(entry.node for entry in entries))
        lines: list[Line] = [[(f"{target}  ", "label bold"), text] for target, text in summarised(entries)]
        if failing := [node.name for node in nodes if node.exclusions and node.health and node.health.failed]:
            lines += [[], [(f"A check still fails on {named(failing)}.", "warn")]]
        if await self.confirm("Let launches use these again?", lines, "Include", danger=False):
            await self.show_change("Included", await self.backend.call(exclusions.include_nodes, names, gpus=gpus))

    async def show_change(self, done: str, changed: Sequence[Exclusion]) -> None:
        """Show at once the effect of a change to the exclusions, and say what was `done`."""
        await self.console_app.refresh_fleet()
        self.notify(f"{done} {', '.join(dict.fromkeys(target for target, _ in summarised(changed))) or 'nothing'}.")

    def _likely_reason(self, nodes: Sequence[NodeState], gpu: int | None) -> str:
        worst = min(nodes, key=lambda node: SEVERITY[node.health_condition])
        problems = [check for check in worst.problems if gpu is None or gpu in check.gpus]
        check = next((check for check in problems if check.id == self.check_in_question()), None)
        if not check and problems and not worst.error:
            check = problems[0]
        if check:
            return f"{check.id}: {check.summary}"
        return (worst.trouble or "") if gpu is None else ""

    async def _recheck(self, nodes: Sequence[NodeState]) -> None:
        names = _names(nodes)
        await self.backend.call(fleet.recheck, names)
        await self.console_app.refresh_fleet()
        counts = Counter(self.fleet.nodes[name].health_condition for name in names if name in self.fleet.nodes)
        found = ", ".join(f"{count:,} {word}" if len(names) > 1 else word for word, count in counts.most_common())
        self.notify(f"Checked {named(names)}: {found}.")

    async def _send(self, nodes: Sequence[NodeState]) -> None:
        await copy_files(self, _names(nodes))

    async def _start_deep(self, nodes: Sequence[NodeState]) -> None:
        if not (checks := await self.ask(ChooseDeepChecks(nodes))):
            return
        app, names = self.console_app, _names(nodes)

        async def run() -> None:
            results = await app.deep.run(app.backend, names, checks)
            counts = Counter(result.status for result in results)
            found = ", ".join(f"{counts[status]:,} {status}" for status in CheckStatus if counts[status])
            text, failed = f"{found or 'No results'}. See the Health screen.", counts[CheckStatus.FAIL]
            app.notify(text, title="Deep checks", severity="error" if failed else "information")

        app.deep.worker = app.attempt("run the deep checks", run)
        app.redraw()

    async def _stop_deep(self, _: Sequence[NodeState]) -> None:
        deep = self.console_app.deep
        lines = [[f"They run on {named(deep.names)}. What they have measured so far is not kept."]]
        if await self.confirm("Stop the deep checks?", lines, "Stop") and deep.worker and deep.running:
            deep.worker.cancel()
            self.notify("Stopped the deep checks.")

    async def _shell(self, name: str) -> None:
        argv = await self.backend.call(login_argv, name)
        greeting = f"A shell on {name}. Leave it with exit to return to the console."
        if run_on_terminal(self.app, argv, greeting) == SSH_FAILED:
            raise ClusterConsoleError("ssh ended with an error. The doctor (d) says which step fails.")


def _exclusions_of(node: NodeState, gpus: Collection[int]) -> Sequence[Exclusion]:
    """Those of the given GPUs, or all of the node's if none is given."""
    if not gpus:
        return node.exclusions
    wanted = [node.gpu_exclusion(gpu) for gpu in gpus]
    return [entry for entry in node.exclusions if entry in wanted]


def _names(nodes: Sequence[NodeState]) -> list[str]:
    return [node.name for node in nodes]


def _health(node: NodeState) -> NodeHealth:
    if node.health and not node.error:
        return node.health
    return NodeHealth(node.name, NodeStatus.UNREACHABLE, error=node.error or "not reached yet", advice=node.advice)
