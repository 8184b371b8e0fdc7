"""A few real OpenSSH nodes, the command line pointed at them, and ranks that a test can steer through files."""

import contextlib
import json
import os
import re
import signal
import textwrap
from pathlib import Path

from tests.support.waiting import is_alive, wait_until

# Its module lies elsewhere in each release.
_CONTROLLER = re.compile(rb"clusterconsole\.[\w.]*controller")
_PREAMBLE = """\
import os, signal, subprocess, sys, time
from pathlib import Path
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
node, here = os.environ["LAB_NODE"], Path(__file__).parent
def ready():
    (here / f"draft.{attempt}.{rank}").write_text(str(os.getpid()))
    (here / f"draft.{attempt}.{rank}").rename(here / f"pid.{attempt}.{rank}")
def wait_for(name):
    while not (here / name).exists():
        time.sleep(0.02)
"""


class Script:
    def __init__(self, folder, body):
        folder.mkdir()
        self.folder = folder
        self.path = folder / "rank.py"
        self.path.write_text(_PREAMBLE + textwrap.dedent(body))

    def __str__(self):
        return str(self.path)

    def tell(self, name):
        (self.folder / name).touch()

    def pids(self, count, attempt=0):
        """By rank, once that many ranks have called `ready()`."""
        paths = [self.folder / f"pid.{attempt}.{rank}" for rank in range(count)]
        wait_until(lambda: all(path.exists() for path in paths), f"{count} ranks of attempt {attempt}")
        return [int(path.read_text()) for path in paths]

    def has_started(self, attempt=0):
        return any(self.folder.glob(f"pid.{attempt}.*"))


class Site:
    def __init__(self, cli, lab, slots):
        self.cli, self.lab = cli, lab
        lab.hostfile.write_text("".join(f"{host} slots={slots}\n" for host in lab.hosts))
        self.flags = ("-H", lab.hostfile, "-F", lab.ssh_config)
        self._scripts = 0

    def script(self, body):
        self._scripts += 1
        return Script(self.cli.cwd / f"script{self._scripts}", body)

    def run(self, command, *args, **options):
        return self.cli(command, *self.flags, *args, **options)

    def start(self, command, *args, **options):
        return self.cli.start(command, *self.flags, *args, **options)

    def json(self, command, *args, **options):
        return self.cli.json(command, *self.flags, *args, **options)

    def detach(self, *args, **options):
        result = self.run("launch", "--detach", *args, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def job(self, job_id=None, **options):
        return next((job for job in self.json("jobs", **options)["jobs"] if job_id in (None, job["id"])), None)

    def ended(self, job_id=None, **options):
        def summary():
            job = self.job(job_id, **options)
            return job if job and job["state"] in ("succeeded", "failed", "stopped") else None

        return wait_until(summary, "the job's end")

    def second_machine(self):
        """The environment of a machine that has seen none of this one's launches."""
        return {"XDG_STATE_HOME": str(self.cli.cwd / "second-machine")}

    def job_folder(self, host, job_id, attempt=0):
        return self.lab.home(host) / ".local/state/clusterconsole/jobs" / host / f"{job_id}.{attempt}"

    def supervisor(self, host, job_id, attempt=0):
        return json.loads((self.job_folder(host, job_id, attempt) / "status.json").read_text())["supervisor"]

    def processes(self, host=None, label=""):
        """Whatever descends from a login to this lab's nodes, however it detached itself: pid and command line."""
        mark = os.fsencode(f"\0HOME={self.lab.home(host)}\0" if host else f"\0HOME={self.lab.folder}/home/")
        found = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if mark in b"\0" + Path(f"/proc/{pid}/environ").read_bytes() and is_alive(pid):
                    found[pid] = Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
        return {pid: command for pid, command in found.items() if label in command}

    def wait_until_clean(self):
        try:
            wait_until(lambda: not self.processes(), "every process to end")
        except AssertionError as error:
            raise AssertionError(f"{error}: {self.processes()}") from None

    def close(self):
        kill([*self.controllers(), *self.processes()])

    def controllers(self):
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                is_controller = _CONTROLLER.search(Path(f"/proc/{pid}/cmdline").read_bytes())
                if is_controller and os.readlink(f"/proc/{pid}/cwd") == str(self.cli.cwd) and is_alive(pid):
                    found.append(pid)
        return found


def kill(pids, number=signal.SIGKILL):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_until_gone(pids):
    wait_until(lambda: not any(map(is_alive, pids)), f"the end of {pids}")


def lines_of(output, rank):
    mark = f" r{rank}: "
    return [line.partition(mark)[2] for line in output.split("\n") if line.partition(":")[0].endswith(mark[:-2])]
