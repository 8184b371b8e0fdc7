"""Wires the backend's thread, the screens, the themes and the keys together."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType

from clusterconsole.backends.api import fleet
from clusterconsole.backends.api.thread import BackendThread, OpenBackend
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.text import plain
from clusterconsole.backends.fleet.state import FleetState
from clusterconsole.backends.launch.spec.model import LaunchSpec
from clusterconsole.console.tui import latency, screens
from clusterconsole.console.tui.base_app import BaseApp, Hint
from clusterconsole.console.tui.dialogs.base import Dialog
from clusterconsole.console.tui.dialogs.ssh import DialogAsker
from clusterconsole.console.tui.keys import checked_keymap
from clusterconsole.console.tui.palette import Commands, Palette
from clusterconsole.console.tui.screens.base import ConsoleScreen
from clusterconsole.console.tui.typeahead import Typeahead
from clusterconsole.widgets.base.chrome import SECTIONS

FRAME_S = 0.2
LONGEST_FRAME_S = 1.5
COVERED_FRAME_S = 10.0


def _first_screen(section: str) -> ConsoleScreen:
    """Screens are imported when first opened, which keeps the start quick."""
    module = importlib.import_module(f"{screens.__name__}.{section}")
    screen: ConsoleScreen = getattr(module, f"{section.capitalize()}Screen")()
    return screen


class ConsoleApp(BaseApp):
    TITLE = "clusterconsole"
    MODES: ClassVar[dict[str, Any]] = {section: partial(_first_screen, section) for section in SECTIONS}
    COMMANDS: ClassVar[set[Any]] = {Commands}
    ESCAPE_TO_MINIMIZE = False
    # No widget of ours uses Textual's selection, which fails on a click that meets a dialog as it closes.
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "quit", "Quit. Jobs go on", show=False, priority=True, id="app.quit")
    ]

    def __init__(
        self,
        open_backend: OpenBackend,
        read_only: bool,
        hint: Hint | None,
        first_spec: Callable[[], LaunchSpec] | None,
        welcome: bool,
    ) -> None:
        self._asker = DialogAsker(self)
        super().__init__(BackendThread(open_backend, self._asker), read_only, hint, first_spec)
        self.typeahead = Typeahead(self)
        self.wants_demo = False
        self.failure: ClusterConsoleError | None = None
        self._collector = latency.Collector()
        self._welcome = welcome
        self._drawn_at = time.monotonic()

    async def on_mount(self) -> None:
        if not self.is_headless:
            # So that the terminal is put back as it was.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.exit, None, 128 + signal.SIGTERM)
        self._asker.start()
        self.backend.start()
        problems = self.appearance.problems + self._remap_keys()
        await self.switch_mode("fleet")
        for problem in problems:
            self.notify(problem, severity="warning")
        self.run_worker(self._follow_fleet())
        self.run_worker(self._keep_ages_counting())
        self.run_worker(self._renew_covered_screens())
        self.run_worker(self._collector.run())
        if self._welcome:
            self.attempt("offer the demo", self._offer_the_demo)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.InputEvent):
            self._collector.note_input()
        if self.typeahead.admits(event):
            await super().on_event(event)

    async def on_unmount(self) -> None:
        self.typeahead.close()
        await self.backend.close()

    async def open_node(self, name: str, order: Sequence[str] = ()) -> None:
        """Put the node's screen on top of the present one."""
        from clusterconsole.console.tui.screens.node import NodeScreen

        await self.push_screen(NodeScreen(name, order if len(order) > 1 else list(self.fleet.nodes)))

    async def open_job(self, job_id: str) -> None:
        """Go to the list of jobs, and put the job's screen on top."""
        from clusterconsole.console.tui.screens.foreign_job import screen_of_job
        from clusterconsole.console.tui.screens.jobs import JobsScreen

        await self.open_section("jobs")
        if isinstance(self.screen, JobsScreen):
            self.screen.select(job_id)
        await self.push_screen(screen_of_job(job_id))

    async def open_launch_form(self, names: Sequence[str]) -> None:
        """Go to the form, which keeps its nodes unless some are named."""
        from clusterconsole.console.tui.screens.launch import LaunchScreen

        await self.open_section("launch")
        if names and isinstance(self.screen, LaunchScreen):
            self.screen.use_nodes(names)

    async def open_in_launch_form(self, job_id: str) -> None:
        """Read the job from its nodes, and only then go to the form."""
        from clusterconsole.backends.api import launches
        from clusterconsole.console.tui.screens.launch import LaunchScreen

        job = await self.backend.call(launches.as_launched, job_id)
        await self.open_section("launch")
        if isinstance(self.screen, LaunchScreen):
            self.screen.use_job(job)

    async def refresh_fleet(self) -> None:
        """Take the backend's newest snapshot, tell of its new troubles, and draw it."""
        self._take_snapshot(await self.backend.call(fleet.snapshot))

    def redraw(self) -> None:
        """Draw the topmost screen that is no dialog."""
        self._drawn_at = time.monotonic()
        in_view = (screen for screen in reversed(self.screen_stack) if isinstance(screen, ConsoleScreen))
        if screen := next(in_view, None):
            screen.refresh_view()

    async def action_quit(self) -> None:
        if not (isinstance(self.screen, Dialog) and self.screen.interrupt()):
            self.exit()

    def action_command_palette(self) -> None:
        if not isinstance(self.screen, Palette):
            self.push_screen(Palette())

    def _fatal_error(self) -> None:
        """Textual's own report shows local variables, and a job's secrets may be among them."""
        report = "".join(traceback.format_exception(self._exception))
        self.panic(Text(f"{plain(report)}\nThe console has crashed. Your jobs go on."))

    def _remap_keys(self) -> list[str]:
        if not self.keymap:
            return []
        self.keymap, problems = checked_keymap(self.keymap)
        self.set_keymap(self.keymap)
        return problems

    async def _offer_the_demo(self) -> None:
        from clusterconsole.console.tui.dialogs.welcome import Welcome

        if await self.push_screen_wait(Welcome()):
            self.wants_demo = True
            self.exit()

    async def _follow_fleet(self) -> None:
        try:
            self._take_snapshot(await self.backend.call(fleet.start, read_only=self.read_only))
        except ClusterConsoleError as error:
            self.failure = error
            self.exit()
            return
        told = None
        # These calls fail only once the console is closing.
        with contextlib.suppress(ClusterConsoleError):
            while True:
                await asyncio.sleep(FRAME_S)
                if self._looking_at != told:
                    told = self._looking_at
                    await self.backend.call(fleet.look_at, *told)
                await self.refresh_fleet()

    async def _keep_ages_counting(self) -> None:
        """Old data must look old, even if the backend has stalled and gives no snapshot."""
        while True:
            await asyncio.sleep(FRAME_S)
            if time.monotonic() - self._drawn_at > LONGEST_FRAME_S:
                self.redraw()

    async def _renew_covered_screens(self) -> None:
        """Each keeps the snapshot that it last drew, which after a minute shares nothing with the newest.

        That would be 40 MB a screen at 1,024 nodes.
        """
        while True:
            await asyncio.sleep(COVERED_FRAME_S)
            for screen in [screen for stack in self._screen_stacks.values() for screen in stack]:
                if isinstance(screen, ConsoleScreen) and not screen.is_in_view and self._collector.is_user_idle:
                    screen.refresh_view()

    def _take_snapshot(self, snapshot: FleetState) -> None:
        if snapshot is self.fleet:
            return
        for trouble in set(snapshot.troubles) - set(self.fleet.troubles):
            self.notify(trouble, severity="error")
        if snapshot.list_change and snapshot.list_change is not self.fleet.list_change:
            self.notify(snapshot.list_change.text)
            self.marks.intersection_update(snapshot.nodes)
        if not self.read_only:
            for job_id in _needing_adoption(snapshot) - _needing_adoption(self.fleet):
                self.attempt(f"adopt job {job_id}", functools.partial(self._adopt, job_id))
        self.fleet = snapshot
        self.redraw()

    async def _adopt(self, job_id: str) -> None:
        from clusterconsole.backends.api import launches

        if notice := await self.backend.call(launches.adopt, job_id):
            self.show_notices([notice])


def _needing_adoption(snapshot: FleetState) -> set[str]:
    return {job.id for job in snapshot.jobs if job.needs_adoption}


def make_app(
    open_backend: OpenBackend,
    *,
    read_only: bool = False,
    hint: Hint | None = None,
    first_spec: Callable[[], LaunchSpec] | None = None,
    welcome: bool = False,
) -> ConsoleApp:
    """Build the console without starting it.

    `open_backend` is called on the backend's thread. `first_spec` gives the job that the launch form starts with.
    `welcome` is for a user who named no nodes, and offers this machine or the demo.
    """
    return ConsoleApp(open_backend, read_only, hint, first_spec, welcome)


def run_app(app: ConsoleApp) -> int:
    """Run the console on the terminal until it quits, and return its exit code."""
    latency.switch_threads_sooner()
    app.run()
    if app.failure:
        raise app.failure
    return app.return_code or 0
