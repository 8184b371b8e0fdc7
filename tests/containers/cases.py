"""Jobs in a real runtime, on real OpenSSH. `test_runtimes.py` runs these on a `machine.py` for each runtime."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy
import pytest

from clusterconsole.backends.model.facts import NodeFacts
from tests.containers import machine
from tests.containers.registry import registry
from tests.e2e.test_training import EXAMPLE, LOOPBACK, final_weights
from tests.launch.rig import gpus, local_nodes, messages
from tests.support.site import kill, lines_of, wait_until_gone
from tests.support.waiting import is_alive, wait_until

RUNTIME, FOLDER = os.environ["MACHINE_RUNTIME"], Path(os.environ["MACHINE_FOLDER"])
IMAGE = str(FOLDER / "image") if RUNTIME == "apptainer" else machine.IMAGE
PATH = f"{machine.BIN}:/usr/bin:/bin"
# These give the image the tests' own Python. The nodes' is /usr/bin/python3, which stays outside.
_PYTHON = {sys.prefix, sys.base_prefix, str(Path(numpy.__file__).parents[1])}
_ARCH = sysconfig.get_config_var("MULTIARCH")
_LIBRARIES = tuple(filter(os.path.exists, [f"/usr/lib/{_ARCH}", f"/lib/{_ARCH}", "/lib64"]))
WITH_PYTHON = ("--image", IMAGE, *(f"--mount={path}:ro" for path in (*sorted(_PYTHON), *_LIBRARIES)))


def on(*runtimes):
    """Make it a test only on the machines of these runtimes."""
    return lambda test: test if RUNTIME in runtimes else None


def runtime(*words):
    return subprocess.run([RUNTIME, *words], capture_output=True, text=True, check=True).stdout


def command_lines():
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found[int(path.parent.name)] = path.read_bytes()
    return found


def containers():
    """The runtime's own list, and any process that bears a container's name."""
    listed = [] if RUNTIME == "apptainer" else runtime("ps", "--all", "--format", "{{.Names}}").split()
    words = [line.rstrip(b"\0").rpartition(b"\0")[2].decode(errors="replace") for line in command_lines().values()]
    return {*listed, *(word for word in words if word.startswith("clusterconsole-") and " " not in word)}


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.fixture
def site(make_site):
    return make_site(2, remote_path=PATH)


@pytest.fixture(scope="module", autouse=True)
def bystander():
    """Somebody else's container, with a name like ours. All that the tests do must leave it, and it alone."""
    if RUNTIME == "apptainer":
        yield set()
        return
    runtime("run", "--detach", "--network=host", "--pid=host", "--name=clusterconsole-other", IMAGE, "sleep", "3600")
    yield {"clusterconsole-other"}
    assert runtime("inspect", "--format", "{{.State.Status}}", "clusterconsole-other").strip() == "running"


def test_ranks_get_exact_bytes_off_command_lines_and_a_stop_leaves_nothing(site, tmp_path_factory, bystander):
    data = tmp_path_factory.mktemp("data")
    script = site.script("""
        import getpass, json
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        subprocess.Popen(["setsid", "env", "-i", "/bin/sleep", "3601"])
        seen = {
            "argv": [os.fsencode(word).hex() for word in sys.argv[1:]],
            "value": os.environb[b"ODD"].hex(),
            "who": [os.getuid(), getpass.getuser(), os.getcwd(), os.environ["FROM_IMAGE"]],
            "writable": [os.access(path, os.W_OK) for path in (".", Path.home(), "/data")],
            "there": [os.path.exists(path) for path in ("/data", "/usr/bin/python3")],
        }
        print(json.dumps(seen)); ready(); wait_for("never")
    """)
    value, words = b"hunter2 $(echo no) '\"\\\n\xff", [b"", b"a b\n\xfe", b"${local_rank}", b"argument-7"]
    flags = ("--env", "LAB_NODE=any", "--env", b"ODD=" + value, "--mount", f"{data}:/data:ro")
    job_id = site.detach(*WITH_PYTHON, *flags, script, *words)
    pids = script.pids(2)
    lines = command_lines()
    assert not [line for line in lines.values() if b"hunter2" in line]
    assert {pid for pid, line in lines.items() if b"argument-7" in line} == set(pids)
    names = sorted(name.rpartition("-")[0] for name in containers() - bystander)
    assert names == [f"clusterconsole-{job_id}-1-{host}" for host in site.lab.hosts]

    assert site.run("stop", job_id).returncode == 0
    assert containers() == bystander
    assert not [line for line in command_lines().values() if line.endswith(b"3601\0")]
    output = site.run("logs", job_id).stdout
    for rank in range(2):
        seen, last = lines_of(output, rank)
        assert last == "saved"
        assert json.loads(seen) == {
            "argv": [word.hex() for word in words],
            "value": value.hex(),
            "who": [machine.USER_ID, machine.USER, str(site.cli.cwd), "yes"],
            "writable": [True, True, False],
            "there": [True, sys.base_prefix == "/usr"],
        }


@on("docker", "apptainer")
def test_ddp_on_two_nodes_survives_a_killed_rank(site, bystander):
    script = site.script("""
        import runpy, torch
        steps, real_step = [], torch.optim.SGD.step
        def step(self):
            steps.append(None)
            if not attempt and len(steps) == 25:
                ready(); wait_for("never")
            return real_step(self)
        torch.optim.SGD.step = step
        runpy.run_path(str(here / "train_ddp.py"), run_name="__main__")
    """)
    (script.folder / "train_ddp.py").write_text(EXAMPLE.read_text())
    options = (*WITH_PYTHON, *LOOPBACK, "--env", "LAB_NODE=any", "--max-restarts", 1)
    launch = site.start("launch", *options, script, "--steps", 40, "--checkpoint", "run.pt")
    pids = script.pids(2)
    wait_until(lambda: "in wait_for" in site.run("stacks").stdout, "the hook's stacks")
    kill(pids[1:])
    output, said = launch.communicate()
    assert launch.returncode == 0, said
    assert "Rank 1" in said and "SIGKILL" in said
    assert output.count("resumed after step 20") == 2
    assert len(final_weights(output)) == 2 and len(set(final_weights(output).values())) == 1
    assert containers() == bystander


@on("docker")
def test_torchrun_runs_in_the_image_and_why_names_the_rank(make_site, bystander):
    site = make_site(1, slots=2, remote_path=PATH)
    script = site.script('print("up"); ready(); wait_for("pid.0.0"); {}["label"] if rank else wait_for("never")')
    result = site.run("launch", *WITH_PYTHON, "--env", "LAB_NODE=any", "--mode", "torchrun", script)
    assert result.returncode == 1 and lines_of(result.stdout, 0) == ["up"], result.stderr
    assert "Rank 1" in result.stderr and "KeyError" in result.stderr
    assert containers() == bystander


@pytest.mark.parametrize("victim", ["watchdog too", "starter"] if RUNTIME == "docker" else ["supervisor"])
def test_no_container_is_left_after_a_kill(make_site, victim, bystander):
    site = make_site(1, remote_path=PATH)
    script = 'trap "touch saved; exit" TERM; echo $$ > draft; mv draft pid; sleep 3602 & wait'
    job_id = site.detach("--image", IMAGE, "sh", "-c", script)
    wait_until((site.cli.cwd / "pid").exists, "the rank")
    rank, supervisor = int((site.cli.cwd / "pid").read_text()), site.supervisor("node0001", job_id)
    victims = {"supervisor": [supervisor], "watchdog too": [parent_of(supervisor), supervisor]}
    kill(victims.get(victim, [parent_of(rank)]))
    wait_until_gone([rank])
    wait_until(lambda: containers() == bystander, "the container's end")
    assert site.ended(job_id)["state"] == "failed"
    assert not [line for line in command_lines().values() if line.endswith(b"3602\0")]
    if victim == "starter":
        assert "The container on node0001 failed" in site.run("why", job_id).stdout
    else:
        assert (site.cli.cwd / "saved").exists()


@on("docker")
def test_the_job_outlives_the_runtimes_client(make_site, bystander):
    site = make_site(1, remote_path=PATH)
    script = "touch up; until [ -e go ]; do sleep 0.05; done; echo done"
    launch = site.start("launch", "--image", IMAGE, "sh", "-c", script)
    wait_until((site.cli.cwd / "up").exists, "the rank")
    (client,) = (pid for pid, line in command_lines().items() if b"docker\0run\0" in line)
    kill([client], signal.SIGKILL)
    wait_until(lambda: not is_alive(client))
    (site.cli.cwd / "go").touch()
    output, said = launch.communicate()
    assert (launch.returncode, lines_of(output, 0)) == (0, ["done"]), said
    assert containers() == bystander


@on("docker", "apptainer")
def test_a_missing_image_is_pulled_with_progress_but_not_by_a_dry_run(site, bystander):
    image = "127.0.0.1:5000/pulled:1"
    # An ordinary user has no /dev/fuse here, with which to mount a SIF.
    flags = ("--image", image, *(["--container-arg=--unsquash"] if RUNTIME == "apptainer" else []))
    (site.cli.cwd / "activate").write_text("export ACTIVE=$(ls /bin/busybox)\n")
    command = ("--venv-script", "activate", "sh", "-c", "echo $RANK $ACTIVE")
    with registry("pulled", (FOLDER / "image.tar").read_bytes()) as released:
        assert "is not here yet" in site.run("launch", "--dry-run", *flags, *command).stderr
        launch = site.start("launch", *flags, *command)
        said = launch.stderr.readline()
        assert said.startswith("Pulling the image on node"), said
        released.set()
        output, said = launch.communicate()
        assert launch.returncode == 0, said
        assert [lines_of(output, rank) for rank in range(2)] == [["0 /bin/busybox"], ["1 /bin/busybox"]]
        findings = site.json("launch", "--dry-run", *flags, "true")["findings"]
        assert [found["status"] for found in findings if found["id"] == "image"] == ["pass"]
        refused = site.run("launch", "--image", "127.0.0.1:5000/absent:1", "true")
    assert refused.returncode == 1 and "cannot pull 127.0.0.1:5000/absent:1" in refused.stderr
    assert "manifest unknown" in refused.stderr
    assert containers() == bystander


@on("docker")
def test_a_script_that_only_the_node_has_is_refused_behind_its_interpreter(make_site, tmp_path_factory, bystander):
    site, outside = make_site(1, remote_path=PATH), tmp_path_factory.mktemp("outside") / "train.py"
    outside.write_text("")
    result = site.run("launch", *WITH_PYTHON, sys.executable, outside)
    assert result.returncode == 1 and f"{outside} does not exist" in result.stderr and "--mount" in result.stderr
    assert containers() == bystander


def test_setup_runs_inside_the_image_on_the_synced_code(make_site, bystander):
    site = make_site(1, remote_path=PATH)
    (site.cli.cwd / "run.sh").write_text("cat made\n")
    result = site.run("launch", "--image", IMAGE, "--sync", "--setup", "echo $FROM_IMAGE *.sh > made", "sh", "run.sh")
    assert (result.returncode, lines_of(result.stdout, 0)) == (0, ["yes run.sh"]), result.stderr
    assert containers() == bystander


async def test_preflight_looks_inside_the_image(tmp_path):
    async with local_nodes(tmp_path, n1={"PATH": PATH}) as nodes:
        preview = await nodes.preview(image=IMAGE)
        assert messages(preview.failures) == {"python": "n1: the interpreter python3 is not on the PATH"}
        preview = await nodes.preview(image=IMAGE, mounts=("/absent:/data",))
        assert messages(preview.failures) == {"mount": "n1: /absent does not exist, so it cannot be mounted"}
        preview = await nodes.preview("true", image=IMAGE, container_args=("--no-such-flag",))
        assert "unknown flag: --no-such-flag" in messages(preview.failures)["container"]
        nodes.facts["n1"] = NodeFacts(0.0, gpus=gpus(2))
        (toolkit,) = (await nodes.preview("true", image=IMAGE)).failures
        words = {"docker": "could not select device driver", "podman": "unresolvable CDI", "apptainer": "without the"}
        assert toolkit.id == "toolkit" and words[RUNTIME] in toolkit.message


@on("docker")
async def test_a_daemon_that_is_closed_to_the_user_and_a_foreign_user_are_named(tmp_path):
    subprocess.run([sys.executable, "-c", "import socket; socket.socket(1).bind('closed')"], cwd=tmp_path, check=True)
    (tmp_path / "closed").chmod(0)
    closed = {"PATH": PATH, "DOCKER_HOST": f"unix://{tmp_path}/closed"}
    async with local_nodes(tmp_path, 2, n1=closed, n2={"PATH": PATH}) as nodes:
        found = {each.id: each for each in (await nodes.preview(image=IMAGE, container_args=("--user=7",))).failures}
    assert "permission denied" in found["runtime"].text and "group `docker`" in found["runtime"].advice
    assert found["container"].nodes == ("n2",)


@on("podman")
async def test_only_the_chosen_gpus_are_given_and_the_mask_counts_within_them(tmp_path):
    """The GPUs are stand-ins, in a CDI file as nvidia-ctk would name them."""
    devices = [
        {
            "name": gpu.uuid,
            "containerEdits": {
                "mounts": [{"hostPath": "/dev/null", "containerPath": f"/dev/nvidia{gpu.index}", "options": ["bind"]}]
            },
        }
        for gpu in gpus(4)
    ]
    spec = Path("/etc/cdi/nvidia.json")
    spec.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}))
    try:
        async with local_nodes(tmp_path, n1={"PATH": PATH, "CUDA_VISIBLE_DEVICES": "3,1"}) as nodes:
            nodes.facts["n1"] = NodeFacts(0.0, gpus=gpus(4))
            (node,) = (await nodes.preview("true", slots=2, image=IMAGE)).plan.nodes
            assert node.env["CUDA_VISIBLE_DEVICES"] == "1,0"
            assert [word for word in node.container.options if "nvidia" in word] == [
                "--device=nvidia.com/gpu=GPU-3abc",
                "--device=nvidia.com/gpu=GPU-1abc",
            ]
            extra = ("--device=nvidia.com/gpu=GPU-0abc",)
            (node,) = (await nodes.preview("true", slots=2, image=IMAGE, container_args=extra)).plan.nodes
            assert node.env["CUDA_VISIBLE_DEVICES"] == "GPU-3abc,GPU-1abc"
    finally:
        spec.unlink()
