"""The launch form. Each edit is sent through preflight, and the plan that is shown is the one that runs."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from clusterconsole.backends.api import launches, pulls
from clusterconsole.backends.api.fleet import refresh_jobs
from clusterconsole.backends.api.launches import LaunchedJob, PlannedAttempt
from clusterconsole.backends.api.nodes import selection, transport_options
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.text import counted
from clusterconsole.backends.fleet.state import ListChange
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.launch.env.files import read_env_file
from clusterconsole.backends.launch.env.secrets import MASK
from clusterconsole.backends.launch.preview import NodeRole, Preview
from clusterconsole.backends.launch.spec.defaults import new_spec
from clusterconsole.backends.launch.spec.model import EnvAction, EnvEdit
from clusterconsole.backends.launch.spec.to_flags import command_line, own_edits
from clusterconsole.console.tui.dialogs.base import AskText
from clusterconsole.console.tui.dialogs.setting import AskValid, CommandLineDialog
from clusterconsole.console.tui.dialogs.variable import VariableDialog
from clusterconsole.console.tui.launch_form import FIELDS, YOU, Draft, Field
from clusterconsole.console.tui.screens.base import Activity, ConsoleScreen
from clusterconsole.console.tui.screens.job_file import edit_draft, load_draft, save_draft
from clusterconsole.console.tui.screens.launch_consent import agreed_launch, without_failing
from clusterconsole.widgets.base import glyphs
from clusterconsole.widgets.base.canvas import TextView
from clusterconsole.widgets.base.ink import Line
from clusterconsole.widgets.base.panes import Deck, Pane
from clusterconsole.widgets.base.table import Table
from clusterconsole.widgets.launch.device_grid import DevicesPane
from clusterconsole.widgets.launch.fields import FieldsPane
from clusterconsole.widgets.launch.preflight import (
    failing_nodes,
    plan_lines,
    preflight_lines,
    readiness,
    roles_line,
)
from clusterconsole.widgets.launch.variables import VariablesPane, variable_rows

# Edits that come this close together are sent through preflight as one.
SETTLE_S = 0.15
RECHECK_S = 20.0
# Preflight rests this many times as long as it took, so that a large cluster is not kept busy.
REST_FACTOR = 10
SPACIOUS_FROM = (170, 45)

LAUNCH = Activity("launch the job", "launching")


class LaunchScreen(ConsoleScreen):
    SECTION = NAME = "launch"
    ABOUT = (
        "Each edit is checked on the nodes, and the plan shows exactly what will run. Tab moves between the panes. The "
        "environment and the plan are those of the node at the cursor of the devices."
    )
    AUTO_FOCUS = "#fields"
    CHANGES = frozenset({"launch"})
    KEY_ORDER = ("launch.start", "app.next_pane")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("L", "launch", "launch", id="launch.start", tooltip="Confirm, and start the job"),
        Binding("tab", "pane(1)", "pane", id="app.next_pane", tooltip="Next pane"),
        Binding("enter", "edit", "edit", id="launch.edit", tooltip="Change the field or variable at the cursor"),
        Binding("space", "toggle_device", "toggle GPU", id="launch.toggle", tooltip="Use this GPU, or leave it out"),
        Binding("c", "toggle_column", "on all nodes", id="launch.column", tooltip="Toggle this GPU on every node"),
        Binding("x", "leave_out", "leave out", id="launch.leave_out", tooltip="Leave out this row, or what fails"),
        Binding("b", "fold", "Fold equal nodes or the launcher's variables, or unfold", show=False, id="launch.fold"),
        Binding("equals_sign", "add", "add variable", id="launch.add", tooltip="Add a variable, for all nodes or some"),
        Binding("I", "prepend", "prepend", id="launch.prepend", tooltip="Put an entry in front of this variable's"),
        Binding(
            "delete,backspace",
            "unset",
            "unset",
            id="launch.unset",
            tooltip="Unset it; take back a value for some nodes",
        ),
        Binding("f", "env_file", "Add the variables of an env file", show=False, id="launch.env_file"),
        Binding("ctrl+z", "undo", "undo", id="launch.undo", tooltip="Undo the last edit"),
        Binding("slash", "find_field", "option", id="launch.find", tooltip="Go to an option by its name"),
        Binding("right_square_bracket", "node(1)", "node", id="launch.next_node", tooltip="Next node's plan"),
        Binding("left_square_bracket", "node(-1)", "Previous node's plan", show=False, id="launch.previous_node"),
        Binding("ctrl+s", "save", "save", id="launch.save", tooltip="Save as a job file"),
        Binding("ctrl+o", "load", "load", id="launch.load", tooltip="Load a job file"),
        Binding("y", "copy", "command line", id="launch.copy", tooltip="Show and copy the equal command line"),
        Binding("ctrl+e", "editor", "Edit the job in $EDITOR", show=False, id="launch.editor"),
        Binding("r", "recheck", "Run preflight again", show=False, id="launch.recheck"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.draft: Draft | None = None
        self.preview: Preview | None = None
        self.job_file: str | None = None
        self._history: list[Draft] = []
        self._opened = asyncio.Event()
        # The draft that `preview` or `_refusal` is about.
        self._checked: Draft | None = None
        self._refusal: str | None = None
        self._pulling: str | None = None
        self._recheck_at = float("inf")
        self._wanted_variable: EnvEdit | None = None
        # The node whose variables are shown.
        self._described: str | None = None
        self._headline = TextView(wraps=False, classes="headline")
        self._fields = FieldsPane()
        self._devices = DevicesPane()
        self._variables = VariablesPane()
        self._findings = TextView(scrolls=True, id="findings")
        self._list_change: ListChange | None = None
        self._plan = TextView(scrolls=True, id="plan")
        self._preflight_pane = Pane("Preflight", self._findings, id="preflight")
        self._plan_pane = Pane("Plan", self._plan, id="plan-pane")

    def compose_body(self) -> ComposeResult:
        """Yield the headline and the five panes."""
        yield self._headline
        yield Deck(self._fields, self._devices, self._variables, self._preflight_pane, self._plan_pane)

    def on_mount(self) -> None:
        async def begin() -> None:
            chosen = await self.backend.call(selection)
            spec = await asyncio.to_thread(self.console_app.first_spec or partial(new_spec, ()))
            self.edit(Draft(spec, chosen, chosen.hosts))
            self._opened.set()

        self.attempt("open the launch form", begin)

    async def _follow_hostfile(self) -> None:
        chosen = await self.backend.call(selection)
        assert self.draft
        self.edit(self.draft.in_cluster(chosen.hosts))

    def use_nodes(self, names: Sequence[str]) -> None:
        """Launch on exactly these; on any of the cluster's if there are none."""

        async def use() -> None:
            await self._opened.wait()
            assert self.draft
            draft = self.draft.with_nodes(names)
            self.edit(draft.choosing(num_nodes=None) if names else draft)

        self.attempt("choose the nodes", use)

    def use_job(self, job: LaunchedJob) -> None:
        """Fill the form with what an earlier job was launched with, as a step that can be undone."""

        async def use() -> None:
            await self._opened.wait()
            assert self.draft
            self.edit(self.draft.like(job.spec, job.selection))
            notes = list(job.notes)
            known = {host.name for host in self.draft.hosts}
            if outside := fold(host.name for host in job.selection.hosts if host.name not in known):
                notes.append(f"Its nodes {outside} are outside this console.")
            opened = f"The form holds {job.name} ({job.id}). Launching it makes a new job."
            self.notify("\n".join([opened, *notes]), severity="warning" if notes else "information")

        self.attempt("open the job in the form", use)

    def edit(self, draft: Draft) -> None:
        """Make this the form's draft, as a step that can be undone."""
        if draft != self.draft:
            if self.draft:
                self._history.append(self.draft)
            self._take(draft)

    async def check(self, draft: Draft, ignoring: Sequence[str] = (), *, dry_run: bool = True) -> PlannedAttempt:
        """Send the draft through preflight, and show what it says. `ignoring` holds for this one time."""
        began = time.monotonic()
        spec = draft.changed(ignore=tuple(dict.fromkeys((*draft.spec.ignore, *ignoring)))).spec
        self._recheck_at = float("inf")
        try:
            preview = await self.backend.call(launches.plan, spec, draft.selection, dry_run=dry_run)
        except ClusterConsoleError as error:
            self._show_result(draft, None, str(error))
            raise
        finally:
            self._recheck_at = time.monotonic() + max(RECHECK_S, REST_FACTOR * (time.monotonic() - began))
        self._show_result(draft, preview, None)
        return preview

    def update_view(self) -> None:
        """Draw the headline, and run preflight again if its answer is old."""
        self.set_class(self.size.width >= SPACIOUS_FROM[0] and self.size.height >= SPACIOUS_FROM[1], "-spacious")
        if self.draft and self.fleet.list_change is not self._list_change:
            self._list_change = self.fleet.list_change
            self.attempt("follow the hostfile", self._follow_hostfile)
        if self.is_active and time.monotonic() > self._recheck_at:
            self.action_recheck()
        verdict: Line = [(f"{glyphs.QUIET[0]} Asking the nodes…", "dim")]
        if self.draft and not self.draft.spec.commands:
            verdict = [(f"{glyphs.QUIET[0]} Give a command to launch", "bold")]
        elif self._pulling:
            verdict = [(f"{glyphs.QUIET[0]} {self._pulling}", "accent")]
        elif self._refusal:
            verdict = [(f"{glyphs.FAIL[0]} Not ready", "fail bold"), f": {self._refusal.splitlines()[0]}"]
        elif self.preview:
            verdict = readiness(self.preview)
        roles = roles_line(self.preview) if self.preview and self.preview.ready else []
        checking = [("   checking…", "accent")] if self.preview and self._checked is not self.draft else []
        self._headline.show([[*verdict, *(self.under_way(LAUNCH) or checking), "   ", *roles]])

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """Hold back every key until the form has its first draft."""
        allowed = super().check_action(action, parameters)
        if allowed and not self.draft:
            return None
        return allowed

    def possible_actions(self) -> Mapping[str, object]:
        """The keys of the grid and of the variables work only in their own pane."""
        on_grid, on_variable = self._devices.has_focus_within, self._variables.has_focus_within
        return {
            **dict.fromkeys(("toggle_device", "toggle_column"), on_grid),
            **dict.fromkeys(("prepend", "unset"), on_variable),
            "leave_out": on_grid or (self.preview and failing_nodes(self.preview)),
            "fold": on_grid or on_variable,
            "edit": on_variable or self._fields.has_focus_within,
            "undo": self._history,
        }

    def on_table_moved(self, event: Table.Moved) -> None:
        if event.table is self._devices.grid:
            self._show_node()

    def on_table_chosen(self, event: Table.Chosen) -> None:
        if event.table is not self._devices.grid and self.draft:
            self.action_edit()

    def on_device_grid_clicked(self) -> None:
        self.action_toggle_device()

    def action_launch(self) -> None:
        self.attempt_once(LAUNCH, self._launch)

    def action_edit(self) -> None:
        if not self._variables.has_focus_within:
            self._edit_field(next(field for field in FIELDS if field.label == self._fields.table.current))
        elif self._variables.current:
            self._edit_variable(None)
        else:
            self._variables.fold()

    def action_find_field(self) -> None:
        async def find() -> None:
            dialog = AskText("Go to an option", placeholder="a word of its name, flag or help")
            text = (await self.ask(dialog) or "").strip()
            if text and not self._fields.find(text):
                self.notify(f"No option mentions “{text}”.")

        self.attempt("find the option", find)

    def action_add(self) -> None:
        self._ask_for_edit(VariableDialog(None, self.fleet.nodes), None)

    def action_prepend(self) -> None:
        self._edit_variable(EnvAction.PREPEND)

    def action_unset(self) -> None:
        row = self._variables.current
        if self.draft and row and row.limited:
            self.edit(self.draft.without_edit(row.limited))
        elif self.draft and row:
            self.edit(self.draft.with_edit(EnvEdit(row.variable.name, EnvAction.UNSET, "", YOU)))

    def action_env_file(self) -> None:
        self.attempt("read the env file", self._add_env_file)

    def action_undo(self) -> None:
        self._take(self._history.pop())

    def action_toggle_device(self) -> None:
        grid = self._devices.grid
        self._toggle(grid.rows.get(grid.current or "", []))

    def action_toggle_column(self) -> None:
        self._toggle([name for name, node in self.preview.nodes.items() if node.devices] if self.preview else [])

    def action_leave_out(self) -> None:
        grid = self._devices.grid
        if not self._devices.has_focus_within:
            if self.draft and self.preview and (failing := failing_nodes(self.preview)):
                self.edit(without_failing(self.draft, self.preview, failing))
                self.notify(f"Left {fold(failing)} out of this launch.")
        elif self.draft and grid.current:
            if not (rest := {host.name for host in self.draft.selection.hosts} - set(grid.rows[grid.current])):
                self.notify("A launch needs at least one node.", severity="warning")
                return
            self.edit(self.draft.with_nodes(rest))

    def action_fold(self) -> None:
        if self._variables.has_focus_within:
            self._variables.fold()
        else:
            self._devices.grid.folded = not self._devices.grid.is_folded
            self._show_devices()

    def action_node(self, by: int) -> None:
        nodes = self.preview.nodes if self.preview else {}
        if used := [name for name, node in nodes.items() if node.role is NodeRole.USED]:
            node = self._devices.node
            self._devices.go_to(used[(used.index(node) + by) % len(used) if node in used else 0])
            self._show_node()

    def action_recheck(self) -> None:
        async def recheck() -> None:
            await asyncio.sleep(SETTLE_S)
            assert self.draft
            try:
                await self.check(self.draft)
            except ClusterConsoleError:
                return  # The form shows it.

        self._recheck_at = float("inf")
        self.attempt("run preflight", recheck, group="preflight")

    def action_save(self) -> None:
        self.attempt("save the job", self._save)

    def action_load(self) -> None:
        self.attempt("load the job", self._load)

    def action_copy(self) -> None:
        self.attempt("write the command line", self._copy_command_line)

    def action_editor(self) -> None:
        self.attempt("edit the job", self._open_editor)

    async def _launch(self) -> None:
        """The form takes edits while preflight runs, so each look is at the draft as it was at the key press."""

        def follow(before: Draft, narrowed: Draft) -> None:
            if before is self.draft:
                self.edit(narrowed)

        assert self.draft
        preview = await agreed_launch(self, self.draft, self._check_pulling, follow)
        if not preview:
            return
        if preview.unprepared:
            self.notify("Preparing the nodes. The job opens once its ranks have started.")
        job = await self.backend.call(launches.start, preview)
        self.console_app.show_notices(job.notices)
        # The job has just taken the GPUs that preflight found free.
        self._checked, self._recheck_at = None, 0.0
        if job.is_waiting:
            await self.backend.call(refresh_jobs)
            await self.console_app.open_section("jobs")
        else:
            await self.console_app.open_job(job.id)

    async def _check_pulling(self, draft: Draft, ignoring: Sequence[str]) -> PlannedAttempt:
        showing = asyncio.create_task(self._show_pulls())
        try:
            return await self.check(draft, ignoring, dry_run=False)
        finally:
            showing.cancel()
            self._pulling = None

    async def _show_pulls(self) -> None:
        async with contextlib.aclosing(self.backend.stream(pulls.progress)) as lines:
            async for self._pulling in lines:
                self.refresh_view()

    async def _save(self) -> None:
        assert self.draft
        if path := await save_draft(self, self.draft, self.job_file):
            self.job_file = str(path)

    async def _load(self) -> None:
        dialog = AskText("Load a job file", value=self.job_file or "", placeholder="a path on this machine")
        answer = await self.ask(dialog)
        if answer and self.draft:
            self.job_file = answer
            self.edit(await load_draft(self.draft, os.path.expanduser(answer.strip())))
            self.notify(f"Loaded {answer}")

    async def _open_editor(self) -> None:
        assert self.draft
        if edited := await edit_draft(self, self.draft):
            self.edit(edited)

    async def _add_env_file(self) -> None:
        lines = [[("NAME=value on each line, as for `launch --env-file`.", "dim")]]
        dialog = AskText("Add the variables of a file", lines, placeholder="a path on this machine")
        if path := (await self.ask(dialog) or "").strip():
            edits = await asyncio.to_thread(read_env_file, os.path.expanduser(path), path)
            assert self.draft
            self.edit(self.draft.with_env_file(path, edits))
            self.notify(f"Read {counted(len(edits), 'variable')} from {path}")

    async def _copy_command_line(self) -> None:
        assert self.draft
        draft = self.draft
        transport = await self.backend.call(transport_options)
        text = await asyncio.to_thread(command_line, draft.spec, draft.selection, transport)
        self.app.copy_to_clipboard(text)
        await self.ask(CommandLineDialog(text, own_edits(draft.spec)[1]))

    def _take(self, draft: Draft) -> None:
        self.draft = draft
        self._fields.show([field.row(draft) for field in FIELDS])
        self._show_devices()
        self.action_recheck()
        self.update_view()
        self.refresh_bindings()

    def _show_result(self, draft: Draft, preview: Preview | None, complaint: str | None) -> None:
        if draft is not self.draft:
            return
        self._checked, self.preview, self._refusal = draft, preview, complaint
        lines = preflight_lines(preview) if preview else [[(line, "fail")] for line in (complaint or "").splitlines()]
        self._findings.show(lines)
        self.set_class(bool(preview and draft.spec.commands and preview.failures), "-failing")
        self._preflight_pane.annotate([], _badge(preview))
        self.refresh_bindings()
        self._show_devices()
        if self._wanted_variable:
            self._variables.go_to(self._wanted_variable.name, self._wanted_variable.nodes)
            self._wanted_variable = None
        self.update_view()

    def _show_devices(self) -> None:
        assert self.draft
        self._devices.show(self.preview, self.draft.spec.devices)
        self._show_node()

    def _show_node(self) -> None:
        assert self.draft
        preview, name, edits = self.preview, self._devices.node, self.draft.spec.env
        if not preview or not name:
            self._variables.show(None, variable_rows((), edits, ()))
            self._plan.show([[("There is no plan yet.", "dim")]])
            self._plan_pane.annotate([])
            return
        # A node that was not asked has no environment, and the user's edits should stay in view.
        asked = next((node for node in (preview.nodes[name], *preview.nodes.values()) if node.environment), None)
        self._described = asked.name if asked else None
        rows = variable_rows(asked.variables if asked else (), edits, self.draft.edits_on(self._described))
        self._variables.show(self._described, rows)
        plan = preview.plan
        node = next((node for node in plan.nodes if node.node == name), None) if plan else None
        if plan and node:
            self._plan.show(plan_lines(preview, node))
            place = f"{name}, node {node.node_rank + 1} of {len(plan.nodes)}"
            self._plan_pane.annotate([(f"{place} · master {plan.master_addr}:{plan.master_port}", "dim")])
        else:
            self._plan.show([[(f"Nothing will run on {name}." if plan else "There is no plan yet.", "dim")]])
            self._plan_pane.annotate([])

    def _toggle(self, names: Sequence[str]) -> None:
        grid = self._devices.grid
        slot = grid.slot
        if not self.draft or not grid.current or slot is None:
            return
        turn_on = slot not in grid.chosen(grid.current)
        self.edit(self.draft.with_devices({name: grid.chosen_with(name, slot, turn_on) for name in names}))

    def _edit_field(self, field: Field) -> None:
        async def ask() -> None:
            if changed := await self.ask(AskValid(field.label, field.help, text, lambda text: field.read(draft, text))):
                self.edit(changed)

        assert self.draft
        draft, text = self.draft, field.text(self.draft)
        if field.choices:
            self.edit(field.read(draft, field.choices[(field.choices.index(text) + 1) % len(field.choices)]))
        elif text.isprintable():
            self.attempt("change the field", ask)
        else:
            self.notify("This holds a line break or a control character. Change it in $EDITOR.", severity="warning")

    def _edit_variable(self, action: EnvAction | None) -> None:
        """Ask for a change to the variable at the cursor. An `action` of None changes the value as it is given now."""
        row = self._variables.current
        if not self.draft or not row:
            return
        variable = row.variable
        edits = (edit for edit in reversed(self.draft.edits_on(self._described)) if edit.name == variable.name)
        last = row.limited or next(edits, None)
        own = last if last and last.origin == YOU and not action else None
        value = "" if action else variable.value or ""
        edit = own or EnvEdit(variable.name, action or EnvAction.SET, value, YOU, nodes=row.key.nodes)
        # A field can hold neither a secret that we see only masked, nor control characters.
        hidden = not edit.value.isprintable() or (not action and MASK in (variable.value or ""))
        if hidden and not (own and own.value.isprintable()):
            edit = replace(edit, value="")
        self._ask_for_edit(VariableDialog(edit, self.fleet.nodes, hidden=hidden), own)

    def _ask_for_edit(self, dialog: VariableDialog, replacing: EnvEdit | None) -> None:
        async def ask() -> None:
            edit = await self.ask(dialog)
            if edit and self.draft:
                self._wanted_variable = edit
                self.edit(self.draft.with_edit(edit, replacing))
                self._variables.focus_inside()

        self.attempt("change the variable", ask)


def _badge(preview: Preview | None) -> Line:
    if not preview or not preview.ready:
        return [glyphs.FAIL]
    return [glyphs.WARN] if preview.warnings else []
