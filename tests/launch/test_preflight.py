"""Real agents on this machine. Their GPUs, adapters and health are simulated."""

import asyncio
import json
import socket
import sys
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from clusterconsole.backends.health.result import CheckResult, CheckStatus
from clusterconsole.backends.hosts.host import Exclusion
from clusterconsole.backends.launch.devices.masks import CUDA, HABANA, HIP
from clusterconsole.backends.launch.launchers.command import script_behind
from clusterconsole.backends.launch.spec.model import Mode, NodeOverride
from clusterconsole.backends.model.facts import GpuProcess, IbPort, NodeFacts
from clusterconsole.backends.rpc.pool import SessionPool
from clusterconsole.backends.transport.base import Capabilities
from clusterconsole.backends.transport.target import Target
from tests.launch.rig import edits, gpus, local_nodes, messages, program
from tests.support.agents import ScriptedAgent
from tests.support.lab import free_port
from tests.support.tools import need_python36
from tests.support.waiting import eventually

XID = CheckResult("gpu_xid", CheckStatus.FAIL, "GPU 1 fell off the bus", advice="Reboot it.", gpus=(1,))


def facts(found=(), **fields):
    return NodeFacts(0.0, gpus=found, **fields)


def used(preview):
    return [node.node for node in preview.plan.nodes]


def stand_in_python(path, version):
    answer = {"version": version, "has_module": None, "has_torch": False, "torch_version": None, "has_deepspeed": False}
    return str(program(path, f"#!/bin/sh\necho \"$3\"'{json.dumps(answer)}'\n"))


async def test_what_is_missing_on_a_node_is_named_with_the_node(tmp_path):
    async with local_nodes(tmp_path, 2) as nodes:
        (tmp_path / "n1/work").mkdir()
        (tmp_path / "n1/train.py").touch()
        folder = await nodes.preview(cwd="~/work")
        script = await nodes.preview(cwd="~", python="/no/python", log_dir="train.py/logs")
    assert messages(folder.failures)["cwd"] == f"n2: the directory {tmp_path}/n2/work does not exist"
    assert messages(script.failures) == {
        "python": "n[1-2]: the interpreter /no/python does not exist",
        "script": "n2: train.py does not exist",
        "log_dir": f"n[1-2]: cannot write logs to {tmp_path}/train.py/logs: {tmp_path}/train.py is not a folder",
    }
    assert "--ignore python" in script.refusal().advice


async def test_a_script_is_checked_behind_its_interpreter_and_as_a_module(tmp_path):
    async with local_nodes(tmp_path, 4) as nodes:
        for name, text in (("n1", "old"), ("n2", "new"), ("n3", "new")):
            (tmp_path / name / "step.py").write_text(text)
        behind = await nodes.preview(sys.executable, "-u", "step.py", "--save", "later.py", cwd="~")
        module = await nodes.preview("step", module=True, cwd="~")
    assert [finding.text for finding in behind.failures] == ["n4: step.py does not exist"]
    for preview in (behind, module):
        assert messages(preview.warnings)["script"] == "n1: step.py differs from the other nodes' copy"


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("/env/bin/python3.11 -uB a.py b.py", "a.py"),
        ("torchrun --nproc_per_node 2 --standalone a.py", "a.py"),
        ("python -m torch.distributed.run --nnodes=2 a.py", "a.py"),
        ("accelerate launch --config_file c.yaml a.py", "a.py"),
        ("python -m pytest a.py", None),
        ("python -c pass a.py", None),
        ("python -W a.py b.py", None),
        ("python $CODE/a.py", None),
        ("python ~/a.py", None),
        ("torchrun --no-python a.py", None),
        ("torchrun -m a.py", None),
        ("bash run.sh a.py", None),
        ("python", None),
    ],
)
def test_only_a_script_that_must_exist_is_asked_for(command, script):
    assert script_behind(command.split()) == script


async def test_the_interpreter_is_tried_in_the_ranks_environment(tmp_path):
    async with local_nodes(tmp_path) as nodes:
        broken = await nodes.preview(env=edits("PYTHONHOME=/nowhere"))
        bare = await nodes.preview(python="python9")
    assert "does not run as Python 3" in messages(broken.failures)["python"]
    assert "is not on the PATH" in messages(bare.failures)["python"]


async def test_each_node_may_have_its_own_interpreter_of_the_same_version(tmp_path):
    pythons = {
        version: stand_in_python(tmp_path / version / "python", version) for version in ("3.9.1", "3.9.2", "3.8.0")
    }
    async with local_nodes(tmp_path, 3) as nodes:
        near, far = [
            await nodes.preview(python=pythons["3.9.1"], overrides=(NodeOverride("n2", pythons[version]),))
            for version in ("3.9.2", "3.8.0")
        ]
    assert near.ready and "n2: Python is 3.9.2" in messages(near.warnings)["python_version"]
    assert near.plan.nodes[1].ranks[0].argv[0] == pythons["3.9.2"]
    assert near.plan.nodes[1].env["PATH"].startswith(f"{tmp_path}/3.9.2:")
    assert messages(far.failures) == {"python_version": "n2: Python is 3.8.0, and 3.9.1 on the other nodes"}


async def test_a_module_is_found_without_importing_anything(tmp_path):
    (tmp_path / "pkg/space").mkdir(parents=True)
    (tmp_path / "pkg/__init__.py").write_text("open('imported', 'w')")
    (tmp_path / "pkg/space/train.py").touch()
    (tmp_path / "json.py").write_text("open('imported', 'w')")
    async with local_nodes(tmp_path) as nodes:
        found, missing = [await nodes.preview(name, module=True) for name in ("pkg.space.train", "pkg.trian")]
    assert found.ready and found.plan.nodes[0].ranks[0].argv[1:] == ("-u", "-m", "pkg.space.train")
    assert "finds no module pkg.trian" in messages(missing.failures)["script"]
    assert not (tmp_path / "imported").exists()


async def test_a_program_must_be_one_that_the_kernel_can_start(tmp_path):
    program(tmp_path / "run.sh", "#!/bin/sh\n")
    program(tmp_path / "windows.sh", "#!/bin/sh\r\n")
    program(tmp_path / "bare.sh", "echo\n")
    program(tmp_path / "stale", "#!/old/venv/python\n")
    (tmp_path / "text.sh").touch()
    causes = {
        "windows.sh": "Windows line ends",
        "bare.sh": "#! line",
        "./stale": "needs /old/venv/python",
        "text.sh": "not executable",
        "nothing": "neither on the PATH",
    }
    async with local_nodes(tmp_path) as nodes:
        for name, cause in causes.items():
            assert cause in messages((await nodes.preview(name)).failures)["script"]
        good = await nodes.preview("run.sh", python="/no/python")
        assert good.ready and good.plan.nodes[0].ranks[0].argv == ("./run.sh",)
        assert (await nodes.preview("env")).plan.nodes[0].ranks[0].argv == ("env",)


async def test_another_launcher_is_not_started_once_for_each_slot(tmp_path):
    torchrun = str(program(tmp_path / "torchrun", "#!/bin/sh\n"))
    async with local_nodes(tmp_path) as nodes:
        for command in ([torchrun, "train.py"], [sys.executable, "-m", "torch.distributed.run", "train.py"]):
            assert len((await nodes.preview(*command, slots=2)).plan.nodes[0].ranks) == 1
            nested = await nodes.preview(*command, slots=2, mode=Mode.TORCHRUN)
            assert "once for each slot" in messages(nested.failures)["launcher"]
        assert (await nodes.preview(torchrun, "train.py", slots=2, mode=Mode.NODE)).ready


async def test_a_venv_script_that_ends_on_a_false_test_still_counts_when_ignored(tmp_path):
    script = str(program(tmp_path / "activate", 'export A=1\n[ -n "$NOT_SET" ] && export B=1\n'))
    async with local_nodes(tmp_path) as nodes:
        assert "ended with code 1" in messages((await nodes.preview(venv_script=script)).failures)["venv_script"]
        ignored = await nodes.preview(venv_script=script, ignore=("venv_script",))
    assert ignored.ready and ignored.plan.nodes[0].env["A"] == "1"


async def test_a_stale_copy_of_the_script_and_a_missing_ninja_are_warnings(tmp_path):
    python = program(tmp_path / "bin/python", f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    (tmp_path / "deepspeed.py").touch()
    options = {
        "cwd": "~",
        "deepspeed": True,
        "python": str(python),
        "env": edits("PATH=/none", f"PYTHONPATH={tmp_path}"),
    }
    async with local_nodes(tmp_path, 3) as nodes:
        for name, text in (("n1", "old"), ("n2", "new"), ("n3", "new")):
            (tmp_path / name / "train.py").write_text(text)
        preview = await nodes.preview(**options)
        program(tmp_path / "bin/ninja", "#!/bin/sh\nexit 127\n")
        assert "ninja" in messages((await nodes.preview(**options)).warnings)
        program(tmp_path / "bin/ninja", "#!/bin/sh\n")
        with_ninja = await nodes.preview(**options, mode=Mode.TORCHRUN)
    assert preview.ready and messages(preview.warnings)["script"].startswith("n1: train.py differs")
    assert "ninja" in messages(preview.warnings) and "ninja" not in messages(with_ninja.warnings)
    assert "has no PyTorch" in messages(with_ninja.failures)["torchrun"]


async def test_without_a_count_one_unusable_node_stops_the_launch(tmp_path):
    async with local_nodes(tmp_path, 3, n3=None) as nodes:
        nodes.checks["n2"] = (XID, CheckResult("hw_ib", CheckStatus.UNKNOWN, "unreadable"))
        refused = await nodes.preview(ignore=("unreachable",))
        without = [Exclusion("N3.cluster", "in repair", "me", 0.0), Exclusion("n3", "in repair", "me", 0.0)]
        ignored = await nodes.preview(exclusions=without, ignore=("gpu_xid",))
    assert set(messages(refused.failures)) == {"unreachable", "gpu_xid"}
    assert refused.refusal().advice == "To pass over those nodes, add --num-nodes 1"
    assert ignored.ready and used(ignored) == ["n1", "n2"]
    assert ignored.notes == ("Excluded: n3 (in repair)",)
    assert messages(ignored.warnings) == {"gpu_xid": "n2: GPU 1 fell off the bus (ignored)"}
    assert "hw_ib" in [finding.id for finding in ignored.findings if finding.status is CheckStatus.UNKNOWN]


async def test_with_a_count_spares_stand_in_and_the_others_keep_their_places(tmp_path):
    async with local_nodes(tmp_path, 6, n1=None) as nodes:
        nodes.facts = {name: facts(gpus(2)) for name in nodes.names}
        nodes.facts["n3"] = facts(gpus(2, _0={"processes": (GpuProcess(9),)}))
        first = await nodes.preview(selection={"num_nodes": 3})
        nodes.checks["n2"] = (XID,)
        second = await nodes.preview(selection={"num_nodes": 3}, attempt=1, prefer=used(first))
        too_few = await nodes.preview(selection={"num_nodes": 4})
    assert (used(first), first.plan.spares) == (["n2", "n4", "n5"], ("n6",))
    assert [node.role for node in first.nodes.values()] == ["skipped", "used", "skipped", "used", "used", "spare"]
    assert "Skipped: n3 (GPU 0 is in use by process 9)" in first.notes
    assert second.ready and used(second) == ["n6", "n4", "n5"]
    assert second.plan.nodes[0].env["TORCHELASTIC_RESTART_COUNT"] == "1"
    assert not too_few.ready and "only 3 can be used" in str(too_few.refusal())
    assert "add --num-nodes" not in str(too_few.refusal())
    assert set(messages(too_few.failures)) == {"nodes", "unreachable", "gpu_xid", "gpu_busy"}


async def test_a_restart_keeps_the_size_of_each_place(tmp_path):
    lost = [Exclusion("n1", "lost", "me", 0.0, gpu_index=0), Exclusion("n2", "lost", "me", 0.0)]
    async with local_nodes(tmp_path, 5) as nodes:
        options = {"attempt": 1, "prefer": ["n1", "n2", "n3"], "rank_counts": [4, 3, 2], "exclusions": lost}
        preview = await nodes.preview(slots=4, selection={"num_nodes": 3}, **options)
    assert [(node.node, node.env[CUDA]) for node in preview.plan.nodes] == [
        ("n4", "0,1,2,3"),
        ("n5", "0,1,2"),
        ("n3", "0,1"),
    ]
    assert preview.ready and "Skipped: n1 (the job needs 4 slots here, and only 3 can be used)" in preview.notes


async def test_a_spare_that_hangs_does_not_hold_up_the_launch(tmp_path):
    (tmp_path / "activate").write_text("until [ -e previewed ]; do sleep 0.02; done\n")
    async with local_nodes(tmp_path, 2) as nodes:
        overrides = (NodeOverride("n2", venv_script=str(tmp_path / "activate")),)
        preview = await nodes.preview(selection={"num_nodes": 1}, overrides=overrides)
        (tmp_path / "previewed").touch()
    assert preview.ready and (preview.nodes["n2"].role, preview.nodes["n2"].environment) == ("spare", None)


async def test_a_failed_gpu_stops_a_launch_unless_it_was_left_out_by_name(tmp_path):
    async with local_nodes(tmp_path) as nodes:
        nodes.facts["n1"], nodes.checks["n1"] = facts(gpus(4)), (XID,)
        assert not (await nodes.preview(slots=1)).ready
        assert not (await nodes.preview(slots=None, selection={"num_gpus": 1})).ready
        assert (await nodes.preview(slots=4, devices={"n1": (0, 2)})).ready
        preview = await nodes.preview(slots=4, exclusions=[Exclusion("n1", "lost", "me", 0.0, None, "GPU-1abc", 1)])
    assert preview.ready and preview.plan.nodes[0].env[CUDA] == "0,2,3"
    assert [rank.gpu_index for rank in preview.plan.nodes[0].ranks] == [0, 2, 3]
    assert "left out of this job" in messages(preview.warnings)["gpu_xid"]


async def test_gpus_that_cannot_be_listed_are_not_taken_for_none(tmp_path):
    async with local_nodes(tmp_path) as nodes:
        nodes.facts["n1"] = facts(gpu_error="the driver did not answer")
        assert "the driver did not answer" in messages((await nodes.preview()).failures)["slots"]


async def test_nodes_outside_the_allocation_are_refused_without_being_asked(tmp_path):
    async with local_nodes(tmp_path, 2) as nodes:
        preview = await nodes.preview(selection={"allocation": frozenset({"n1"})})
    assert messages(preview.failures) == {"allocation": "n2: not in this allocation"}
    assert nodes.surveys == [["n1"]]


async def test_a_mixed_cluster_gets_each_vendors_own_variable(tmp_path):
    async with local_nodes(tmp_path, 4) as nodes:
        gaudi = gpus(2, "gaudi", _0={"module_id": 5}, _1={"module_id": 4})
        nodes.facts = {"n1": facts(gpus(3)), "n2": facts(gpus(2, "amd")), "n3": facts(gaudi)}
        preview = await nodes.preview(
            slots=None, devices={"n4": (0, 1)}, overrides=(NodeOverride("n4", vendor="intel"),)
        )
    masks = [{k: v for k, v in node.env.items() if "VISIBLE" in k or "MASK" in k} for node in preview.plan.nodes]
    assert masks == [{CUDA: "0,1,2"}, {HIP: "0,1", CUDA: "0,1"}, {HABANA: "5,4"}, {"ZE_AFFINITY_MASK": "0,1"}]
    assert messages(preview.warnings) == {"uneven": "n1: slots in use: 3, and 2 on the other nodes"}


async def test_amds_own_order_is_read_from_its_driver(tmp_path):
    for node, bus in {0: None, 2: 2, 10: 1}.items():
        properties = f"simd_count {bus or 0}\nlocation_id {(bus or 0) << 8}\ndomain 0\n"
        program(tmp_path / f"sys/class/kfd/kfd/topology/nodes/{node}/properties", properties)
    async with local_nodes(tmp_path, n1={"CLUSTERCONSOLE_ROOT": tmp_path}) as nodes:
        nodes.facts["n1"] = facts(gpus(2, "amd"))
        (node,) = (await nodes.preview(slots=2)).plan.nodes
    assert (node.env[HIP], [rank.gpu_index for rank in node.ranks]) == ("0,1", [1, 0])


async def test_which_nodes_a_mask_describes(tmp_path, monkeypatch):
    (tmp_path / ".deepspeed_env").write_text(f"{CUDA}=0\n")
    monkeypatch.setenv(CUDA, "2,3")
    async with local_nodes(tmp_path, 3, n3={"SLURMD_NODENAME": "n3", CUDA: "1"}) as nodes:
        nodes.facts = {name: facts(gpus(4)) for name in nodes.names}
        users = await nodes.preview(slots=None)
        monkeypatch.setenv("SLURMD_NODENAME", "n1")
        schedulers = await nodes.preview(slots=None)
    assert messages(users.failures)["visibility"].startswith(
        f"n3: {CUDA}='2,3' (from your shell) names a device outside"
    )
    assert [node.env[CUDA] for node in schedulers.plan.nodes] == ["2,3", "0,1,2,3", "1"]
    assert messages(schedulers.warnings)["visibility"].startswith("n2: which GPUs")
    assert f"{CUDA} (a device mask describes one machine)" in schedulers.notes[-1]


async def test_network_settings_are_held_against_the_node(tmp_path):
    ports = (IbPort("mlx5_0", 1, "ACTIVE"), IbPort("mlx5_1", 1, "DOWN"), IbPort("mlx5_10", 1, "ACTIVE"))
    accepted = ["NCCL_SOCKET_IFNAME=" + text for text in ("l", "=lo", "nope0,lo", "^docker")]
    accepted += [
        "GLOO_SOCKET_IFNAME=lo",
        *("NCCL_IB_HCA=" + text for text in ("mlx5", "mlx5_1", "^mlx5_0", "=mlx5_0:1")),
    ]
    refused = [
        "NCCL_SOCKET_IFNAME=nope0",
        "NCCL_SOCKET_IFNAME==l",
        "GLOO_SOCKET_IFNAME=l",
        "GLOO_SOCKET_IFNAME=lo,nope0",
    ]
    refused += ["NCCL_IB_HCA=" + text for text in ("=mlx5_1", "mlx4", "^mlx5", "mlx5_0:2")]
    async with local_nodes(tmp_path) as nodes:
        nodes.facts["n1"] = facts(ib=ports)
        for setting in accepted:
            preview = await nodes.preview("env", env=edits(setting))
            assert preview.ready and not preview.warnings, setting
        for setting in refused:
            (found,) = (await nodes.preview("env", env=edits(setting))).failures
            assert found.text.startswith(f"n1: {setting} (from --env)")
            assert ("mlx5_10:1" if "HCA" in setting else "lo") in found.advice
        partly = await nodes.preview("env", env=edits("NCCL_IB_HCA==mlx5_0,mlx5_1"))
        assert "names mlx5_1, with no active port" in messages(partly.warnings)["ib_hca"]


async def test_a_taken_port_is_refused_if_it_was_asked_for_and_otherwise_avoided(tmp_path, monkeypatch):
    async with local_nodes(tmp_path, 2) as nodes:
        with socket.create_server(("127.0.0.1", 0)) as taken:
            port = taken.getsockname()[1]
            monkeypatch.setattr("clusterconsole.backends.launch.preflight.master.DEEPSPEED_PORT", port)
            asked = await nodes.preview("env", master_port=port)
            restarted = await nodes.preview("env", master_port=port, attempt=1)
            default = await nodes.preview(deepspeed=True)
        free = await nodes.preview(deepspeed=True)
    assert f"n1: port {port} is in use" in messages(asked.failures)["master_port"]
    for preview in (restarted, default):
        assert preview.ready and preview.plan.master_port != port and f"Port {port} is in use" in preview.notes[0]
    assert free.plan.master_port == port
    # Not even a connection in TIME_WAIT is left.
    with socket.socket() as rank:
        rank.bind(("127.0.0.1", port))


async def test_two_launches_at_one_moment_get_different_ports(tmp_path, monkeypatch):
    monkeypatch.setattr("clusterconsole.backends.launch.preflight.master.DEEPSPEED_PORT", free_port())
    (tmp_path / "other").mkdir()
    async with local_nodes(tmp_path) as one, local_nodes(tmp_path / "other") as other:
        previews = [await nodes.preview(deepspeed=True) for nodes in (one, other, one)]
        ports = [preview.plan.master_port for preview in previews]
        # A controller restarts a job on its given port while the console that launched it is still open.
        restarted = await other.preview(master_port=ports[0], attempt=1)
    assert ports[0] == ports[2] == restarted.plan.master_port != ports[1]


async def test_cores_are_shared_out_or_refused(tmp_path):
    async with local_nodes(tmp_path) as nodes:
        whole = (await nodes.preview("env", bind_cores=True)).plan.nodes[0]
        cpu = whole.ranks[0].cores[0]
        crowded = await nodes.preview("env", slots=2, bind_cores=True, core_list=(cpu,))
        absent = await nodes.preview("env", bind_cores=True, core_list=(9999,))
    assert whole.env["OMP_NUM_THREADS"] == str(len(whole.ranks[0].cores))
    assert "2 ranks need a core each" in messages(crowded.failures)["cores"]
    assert "CPU 9999" in messages(absent.failures)["cores"]


async def test_an_empty_command_still_shows_the_devices(tmp_path):
    async with local_nodes(tmp_path) as nodes:
        nodes.facts["n1"] = facts(gpus(2))
        preview = await nodes.preview("")
    assert not preview.ready and len(preview.nodes["n1"].devices) == 2


async def test_the_agents_side_runs_on_python_36(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.launch.rig.sys", SimpleNamespace(executable=need_python36()))
    (folder := tmp_path / "é☃").mkdir()
    (folder / "activé").write_text("export A=é\n")
    (folder / "é.py").touch()
    async with local_nodes(tmp_path, 2) as nodes:
        options = {"cwd": str(folder), "venv_script": str(folder / "activé"), "log_dir": str(folder / "é")}
        preview = await nodes.preview("é.py", python=need_python36(), bind_cores=True, **options)
    assert preview.ready and preview.plan.nodes[1].env["A"] == "é"


class Replay:
    """Stands for many nodes, each of which gives the answers that one real agent gave."""

    each = SessionPool.each

    def __init__(self, real):
        self.calls, self._real, self._answers = Counter(), real, {}
        self.targets = defaultdict(lambda: Target("any", "any"))

    def capabilities(self, name):
        return Capabilities(sets_ssh_connection=True)

    async def session(self, name):
        async def answer(call):
            self.calls[name] += 1
            if call.name not in self._answers:
                self._answers[call.name] = asyncio.ensure_future(self._real._call(call))
            return await self._answers[call.name]

        session = ScriptedAgent(name, answer)
        session.hello = self._real.hello
        return session


@pytest.mark.parametrize(("count", "wanted", "asked"), [(1000, None, 1000), (1000, 2, 6)])
async def test_a_node_costs_four_requests_and_far_spares_cost_none(tmp_path, count, wanted, asked):
    async with local_nodes(tmp_path) as nodes:
        real, nodes.names = nodes.pool, [f"g{number}" for number in range(count)]
        replay = nodes.pool = Replay(await real.session("n1"))
        preview = await nodes.preview(slots=8, selection={"num_nodes": wanted})
        nodes.pool = real
    assert preview.ready and preview.plan.world_size == 8 * (wanted or count)
    assert len(replay.calls) == asked and len(nodes.surveys) == 1
    assert replay.calls.pop("g0") == 6 and max(replay.calls.values()) == 4


async def test_a_spare_that_connects_during_a_survey_is_visited_once(tmp_path):
    async with local_nodes(tmp_path) as nodes:
        real, nodes.names, nodes.checks["g0"] = nodes.pool, ["g0", "g1"], (XID,)
        replay = nodes.pool = Replay(await real.session("n1"))
        connect, survey, surveying = replay.session, nodes.survey, asyncio.Event()

        async def connect_late(name):
            if name == "g1":
                await surveying.wait()
            return await connect(name)

        async def survey_slowly(names):
            surveying.set()
            await eventually(lambda: replay.calls["g1"], "the spare's visit")
            return await survey(names)

        replay.session, nodes.survey = connect_late, survey_slowly
        preview = await nodes.preview(selection={"num_nodes": 1})
        nodes.pool = real
    assert (used(preview), nodes.surveys, replay.calls["g1"]) == (["g1"], [["g0"], ["g1"]], 6)
