"""A simulated cluster for as long as a `with` block lasts."""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from clusterconsole.backends.api.backend import Backend
from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.text import one_line
from clusterconsole.backends.demo.faults import Fault, fault_file, opening_faults
from clusterconsole.backends.demo.layout import GPUS_PER_NODE, Layout, demo_nodes
from clusterconsole.backends.hosts.host import Host, Selection
from clusterconsole.backends.launch.spec.model import EnvAction, EnvEdit, LaunchSpec
from clusterconsole.backends.settings import Settings
from clusterconsole.backends.transport.target import TransportOptions

JOB_NODES = 4
START_LIMIT_S = 120.0
END_LIMIT_S = 60.0

# What else the demo's process might inherit would steer it: a scheduler, pdsh, an ssh agent, a GPU mask, tokens.
_KEPT_VARIABLES = (
    *("PATH", "TERM", "COLOR", "NO_COLOR", "COLUMNS", "LINES", "LANG", "LC_", "TZ", "TMUX", "TMPDIR"),
    *("USER", "LOGNAME", "SHELL", "EDITOR", "VISUAL", "TEXTUAL", "LD_LIBRARY_PATH", "PYTHON", "PYTEST_"),
)


class DemoCluster:
    """Inside the block, this process's home, working directory and XDG folders are the demo's own."""

    layout: Layout

    def __init__(self, nodes: int = 8, folder: Path | None = None, *, faults: bool = True) -> None:
        """Its files go in a new folder under `folder`. Without `faults`, every node starts healthy and idle."""
        self._nodes = demo_nodes(nodes)
        self._parent = str(folder or tempfile.gettempdir())
        self._faults = opening_faults(nodes) if faults else []
        self.names = tuple(node.name for node in self._nodes)

    def __enter__(self) -> DemoCluster:
        if sys.platform != "linux":
            raise ClusterConsoleError("the demo's nodes run on this machine, so it needs Linux")
        with contextlib.ExitStack() as stack:
            self.layout = stack.enter_context(_simulator(len(self._nodes), self._parent))
            stack.enter_context(_at_home(self.layout.home))
            for number, fault, device in self._faults:
                self.plant(self.names[number], fault, device)
            self._cleanups = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanups.close()

    def backend(self, *, num_nodes: int | None = None, num_gpus: int | None = None) -> Backend:
        """Make a backend on the simulated nodes. By default a job takes a few, and leaves at least one spare."""
        hosts = tuple(Host(name, name, slots=GPUS_PER_NODE) for name in self.names)
        num_nodes = num_nodes or max(1, min(JOB_NODES, len(hosts) // 2))
        path = str(self.layout.hostfile)
        selection = Selection(hosts, path, num_nodes=num_nodes, num_gpus=num_gpus, path=path)
        transport = TransportOptions(ssh_config=str(self.layout.ssh_config))
        return Backend(selection, transport, Settings(), simulated=True)

    def job(self, *arguments: str) -> LaunchSpec:
        """Give the training job. `arguments` are those of train.py."""
        return LaunchSpec(
            (self.layout.script.name, *arguments),
            cwd=str(self.layout.home),
            python=sys.executable,
            name="tiny-llm",
            env=(EnvEdit("NCCL_DEBUG", EnvAction.SET, "WARN", "the demo"),),
        )

    def plant(self, name: str, fault: Fault, device: int = 0) -> None:
        """Break a node. `device` is the index of the GPU or adapter."""
        fault_file(self.layout.hardware(name), fault, device).touch()

    def repair(self, name: str, fault: Fault, device: int = 0) -> None:
        """Undo what `plant` did."""
        fault_file(self.layout.hardware(name), fault, device).unlink(missing_ok=True)


@contextlib.contextmanager
def _simulator(count: int, parent: str) -> Iterator[Layout]:
    argv = [sys.executable, "-W", "ignore", "-m", f"{__package__}.simulator", str(count), os.path.abspath(parent)]
    pipe = subprocess.PIPE
    # In a session of its own, so that what kills the console's process group leaves it to clean up.
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, cwd="/", start_new_session=True) as simulator:
        assert simulator.stdout
        ready = simulator.stdout.readline() if select.select([simulator.stdout], [], [], START_LIMIT_S)[0] else b""
        try:
            if ready:
                yield Layout(Path(json.loads(ready)))
        finally:
            errors = _end(simulator)
            if ready:
                # The keeper has removed it, unless it was killed itself.
                shutil.rmtree(json.loads(ready), ignore_errors=True)
        if not ready:
            raise ClusterConsoleError(f"the demo did not start: {errors or 'no answer'}")


def _end(simulator: subprocess.Popen[bytes]) -> str:
    """Returns the last line of its stderr."""
    try:
        errors = simulator.communicate(timeout=END_LIMIT_S)[1]
    except subprocess.TimeoutExpired:
        simulator.kill()
        return ""
    return one_line(errors.decode(errors="replace").strip().rpartition("\n")[2])


@contextlib.contextmanager
def _at_home(home: Path) -> Iterator[None]:
    environ = dict(os.environ)
    # A descriptor, since the directory may have been deleted or may not be readable.
    directory = os.open(".", os.O_PATH)
    try:
        _set_environment({name: value for name, value in environ.items() if name.startswith(_KEPT_VARIABLES)})
        os.environ["HOME"] = str(home)
        os.chdir(home)
        yield
    finally:
        os.fchdir(directory)
        os.close(directory)
        _set_environment(environ)


def _set_environment(environ: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environ)
