"""How a job's processes are found, and the order in which they are told to end."""

import os
import signal
import subprocess
import sys

import pytest

from clusterconsole.backends.agent.jobs import processes
from tests.support.waiting import wait_until


def test_a_wrapper_script_gets_its_term_before_the_child_that_it_waits_for(tmp_path, monkeypatch):
    real_kill = os.kill

    def slow_kill(pid, number):
        """As on a loaded node, where each signal takes effect before the next is sent."""
        real_kill(pid, number)
        wait_until(lambda: not processes.identify(wrapper.pid), "the wrapper's end")

    script = 'trap "touch saved; exit" TERM; sleep 600 & echo $!; wait'
    with subprocess.Popen(["sh", "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as wrapper:
        child = processes.identify(int(wrapper.stdout.readline()))
        wait_until(lambda: processes.name_of(child) == "sleep", "the child to start")
        monkeypatch.setattr(os, "kill", slow_kill)
        processes.send([child, processes.identify(wrapper.pid)], signal.SIGTERM)
    assert (tmp_path / "saved").exists()


# For each byte that it reads, it forks a successor and exits.
FORKS_WHEN_TOLD = """
import os
while os.write(1, b"%d\\n" % os.getpid()) and os.read(0, 1):
    if os.fork():
        break
"""


@pytest.mark.parametrize("escapes", [1, 5])
def test_a_scan_finds_the_successor_of_a_process_that_left_after_it_was_listed(tmp_path, monkeypatch, escapes):
    real_listdir = os.listdir
    pids = []

    def slow_listdir(path):
        """As on a loaded node, where a listing is out of date before it is used."""
        names = real_listdir(path)
        if len(pids) <= escapes:
            os.write(first.stdin.fileno(), b"x")
            pids.append(int(first.stdout.readline()))
            wait_until(lambda: not processes.identify(pids[-2]), "the parent's end")
        return names

    command, pipe = [sys.executable, "-c", FORKS_WHEN_TOLD], subprocess.PIPE
    with subprocess.Popen(command, env={"MARK": str(tmp_path)}, stdin=pipe, stdout=pipe) as first:
        pids.append(int(first.stdout.readline()))
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", slow_listdir)
            found = processes.carrying(f"MARK={tmp_path}".encode())
        assert [process.pid for process in found] == pids[-1:]
