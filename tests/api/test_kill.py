"""`kill` on real processes. Their GPU is simulated: a file at a device's path under CLUSTERCONSOLE_ROOT."""

import dataclasses
import signal
import subprocess
import sys

import pytest

import clusterconsole
from clusterconsole.backends.api import processes
from clusterconsole.backends.api.backend import open_backend
from clusterconsole.backends.api.options import NodeOptions
from clusterconsole.backends.core.errors import InputError


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Start a process on this machine, by default with the GPU open."""
    device = tmp_path / "root/dev/nvidia0"
    device.parent.mkdir(parents=True)
    device.touch()
    monkeypatch.setenv("CLUSTERCONSOLE_ROOT", str(tmp_path / "root"))
    started = []

    def make(on_gpu=True, code="pass"):
        script = f"import signal; {code}; gpu = open({str(device) if on_gpu else '/dev/null'!r}); print(); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-S", "-u", "-c", script], **pipes))
        started[-1].stdout.readline()
        return started[-1]

    yield make
    for process in started:
        with process:
            process.kill()


@pytest.fixture
async def backend(start):
    options = NodeOptions(nodeset=("localhost",))
    async with open_backend(options, options.selection()) as opened:
        yield opened


def test_it_says_what_it_ends_and_ends_nothing_else(cli, start):
    stray, other = start(), start()
    assert "--yes" in cli("kill", "localhost", stray.pid).stderr and stray.poll() is None
    result = cli("kill", "localhost", stray.pid, "--yes")
    assert (result.returncode, result.stdout) == (0, f"{stray.pid} has ended.\n")
    assert f"localhost pid {stray.pid}: " in result.stderr and "import signal" in result.stderr
    assert (stray.wait(), other.poll()) == (-signal.SIGTERM, None)


def test_it_says_that_a_ranks_job_will_fail(cli, start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CLUSTERCONSOLE_JOB_ID", "k3x9q2ab")
        rank = start()
    said = cli("kill", "localhost", rank.pid, "--yes").stderr
    assert "If job k3x9q2ab still runs, this makes it fail. `clusterconsole stop k3x9q2ab` ends it." in said


async def test_one_process_without_a_gpu_refuses_them_all(backend, start):
    stray, bystander = start(), start(on_gpu=False)
    with pytest.raises(InputError, match=f"process {bystander.pid} .* holds no GPU"):
        await processes.describe(backend, "localhost", [stray.pid, bystander.pid])
    with pytest.raises(InputError, match="there is no process"):
        await processes.describe(backend, "localhost", [processes.MAX_PID])


async def test_a_later_process_with_the_same_pid_is_left_alone(backend, start):
    later = start()
    (seen,) = await processes.describe(backend, "localhost", [later.pid])
    earlier = [dataclasses.replace(seen, start_ticks=seen.start_ticks - 1), dataclasses.replace(seen, boot_id="old")]
    assert [result.ended for result in await processes.kill(backend, "localhost", earlier, force=True)] == [True, True]
    assert later.poll() is None


@pytest.mark.slow
def test_one_that_ignores_sigterm_is_said_to_run_until_it_is_forced(cli, start):
    stubborn = start(code="signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    result = cli("kill", "-y", "localhost", stubborn.pid)
    assert (result.returncode, stubborn.poll()) == (1, None) and "--force" in result.stdout
    (killed,) = cli.json("kill", "-y", "--force", "localhost", stubborn.pid)["processes"]
    assert (killed["ended"], stubborn.wait()) == (True, -signal.SIGKILL)


def test_a_script_can_do_it(start):
    stray = start()
    with clusterconsole.connect(nodes="localhost") as cluster:
        assert [(result.pid, result.ended) for result in cluster.kill("localhost", stray.pid)] == [(stray.pid, True)]


def test_a_hostfile_with_a_new_commands_name_still_opens(cli, tmp_path):
    (tmp_path / "kill").write_text("localhost\n")
    result = cli("kill", "--json")
    assert '"name": "localhost"' in result.stdout and "Opening the hostfile ./kill" in result.stderr
    assert "--yes" in cli("kill", "localhost", 1).stderr
