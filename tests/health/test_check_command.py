import json
import signal
from types import SimpleNamespace

import pytest

from clusterconsole.backends.health.result import CheckResult, CheckStatus, NodeHealth, NodeStatus
from clusterconsole.console.cli.check_report import print_results
from tests.support.hardware import Machine
from tests.support.waiting import is_alive, wait_until


@pytest.fixture
def local(tmp_path, cli):
    """`check` on one simulated machine."""
    machine = Machine(tmp_path).add_nvidia().add_port("mlx5_0")

    def check(*arguments):
        return cli("check", "-w", "localhost", *arguments, env=machine.environ)

    return SimpleNamespace(machine=machine, check=check)


def statuses(done):
    return {check["id"]: check["status"] for check in json.loads(done.stdout)["nodes"][0]["checks"]}


def test_a_fleet_over_ssh(tmp_path, cli, make_lab):
    machines = [Machine(tmp_path, f"node000{n}").add_nvidia(count=1 if n == 2 else 2) for n in (1, 2, 3, 4)]
    lab = make_lab(4, node_env={machine.name: machine.environ for machine in machines})
    nodes = ("-H", lab.hostfile, "-F", lab.ssh_config)
    done = cli("check", *nodes, "--num-nodes", "2", "--exclude-failed", "--report", "r.md")
    assert done.returncode == 1
    assert "node[0001,0003-0004]: pass" in done.stdout
    assert "gpu_count: 1 GPU, where 3 peers have 2" in done.stdout
    assert "4 nodes: 3 pass, 1 fail." in done.stdout
    assert "where 3 peers have 2" in (tmp_path / "r.md").read_text()
    again = cli("check", *nodes, "--json")
    found = json.loads(again.stdout)["nodes"]
    assert again.returncode == 0
    assert [(node["status"], node["excluded"]) for node in found[:2]] == [("pass", False), ("fail", True)]
    assert found[1]["checks"][0].keys() >= {"id", "status", "summary", "expected", "found", "advice"}
    alone = cli("check", *nodes, "-i", "node0002")
    assert "together with their peers" in alone.stderr and "their peers" not in done.stderr


def test_an_unreachable_node_exits_1(cli, own_home):
    (own_home / "config/clusterconsole").mkdir(parents=True)
    (own_home / "config/clusterconsole/settings.yaml").write_text("nodes: {localhost: {python: /nowhere}}")
    done = cli("check", "-w", "localhost", "--json")
    (node,) = json.loads(done.stdout)["nodes"]
    assert (done.returncode, node["status"], node["checks"]) == (1, "unreachable", [])


@pytest.mark.slow
def test_unknown_checks_show_and_fail_only_a_strict_run(local):
    local.machine.remove("/dev/kmsg")
    done = local.check()
    assert done.returncode == 0
    assert "gpu_xid: the kernel log could not be read" in done.stdout
    assert local.check("--strict").returncode == 1
    assert local.check("--strict", "--only", "check_hw_ib, gpu_count").returncode == 0


@pytest.mark.parametrize(("check", "status"), [("gpu_xid", "unknown"), ("gpu_xgmi", "skipped")])
@pytest.mark.slow
def test_people_are_not_told_that_a_node_passed_if_no_check_did(local, tmp_path, check, status):
    local.machine.remove("/dev/kmsg")
    done = local.check("--only", check, "--report", "r.md")
    lines, report = done.stdout.splitlines(), (tmp_path / "r.md").read_text()
    assert (done.returncode, lines[0]) == (0, "localhost: not checked")
    assert lines[-1] == f"1 node: 1 not checked. 1 check: 1 {status}."
    assert "| not checked | 1 | localhost |" in report and "## localhost: not checked" in report
    assert json.loads(local.check("--only", check, "--json").stdout)["nodes"][0]["status"] == "pass"


def test_own_checks_and_only(local, tmp_path):
    (tmp_path / "p.yaml").write_text(
        f"""
        gpus: 3
        skip: [memlock, never]
        checks:
          fine: {{command: echo ready, expect: ready}}
          wrong: {{command: echo later, expect: ready, warn_only: true}}
          broken: printf '\\033]0;x\\007disk is gone'; exit 3
          missing: no-such-program
          stuck: {{command: sleep 600, timeout_s: 0.2}}
          never: touch {tmp_path}/mark
          counted: echo run >> {tmp_path}/runs
        """
    )
    found = statuses(local.check("--profile", "p.yaml", "--json"))
    expected = {"fine": "pass", "wrong": "warn", "broken": "fail", "missing": "unknown", "stuck": "fail"}
    assert found.items() >= {**expected, "never": "skipped", "memlock": "skipped", "gpu_count": "fail"}.items()
    done = local.check("--profile", "p.yaml", "--only", "broken")
    assert "broken: exit code 3: disk is gone" in done.stdout
    assert "gpu_count" not in done.stdout
    assert ((tmp_path / "runs").read_text(), (tmp_path / "mark").exists()) == ("run\n", False)


def test_a_saved_profile_fits_its_node_and_catches_a_change(local, tmp_path):
    assert local.check("--save-profile", "p.yaml").returncode == 0
    assert local.check("--profile", "p.yaml", "--strict", "--save-profile", "p.yaml").returncode == 0
    local.machine.replace("/proc/meminfo", "SwapTotal: 0", "SwapTotal: 4096")
    done = local.check("--profile", "p.yaml", "--json", "--save-profile", "q.yaml")
    assert [check for check, status in statuses(done).items() if status in ("fail", "warn")] == ["hw_swap"]
    assert "no node is healthy" in done.stderr
    assert not (tmp_path / "q.yaml").exists()


def test_an_nhc_file_applies_and_lists_the_rest(local, tmp_path):
    (tmp_path / "n.conf").write_text("* || check_hw_eth eth9\n* || check_fs_free / 1%\n")
    done = local.check("--profile", "n.conf", "--json")
    assert (done.returncode, statuses(done)["hw_eth"]) == (1, "fail")
    assert "n.conf, line 2: not applied" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--only", "gpu_xids"), "Did you mean gpu_xid?"),
        (("--on-fail", ""), "the command is empty"),
        (("--profile", "nd96"), "built-in sizes are"),
        (("--profile", "gone.yaml"), "cannot read the profile"),
        (("--save-profile", "mine.yaml"), "so it is kept"),
    ],
)
def test_bad_input_is_refused_before_any_node_is_asked(local, tmp_path, arguments, words):
    (tmp_path / "mine.yaml").write_text("format: 1\nchecks: {a: 'true'}\n")
    done = local.check(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert not local.machine.path("/bin/calls").exists()


@pytest.mark.slow
def test_ctrl_c_prints_what_is_known_and_leaves_no_process(tmp_path, cli, make_lab):
    quick, stuck = (Machine(tmp_path, name).add_nvidia() for name in ("node0001", "node0002"))
    stuck.program("nvidia-smi", f"echo $$ > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/pid; exec sleep 600")
    (tmp_path / "p.yaml").write_text("limits: {deadline_s: 600}")
    lab = make_lab(2, node_env={machine.name: machine.environ for machine in (quick, stuck)})
    process = cli.start("check", "-H", lab.hostfile, "-F", lab.ssh_config, "--profile", "p.yaml")
    wait_until(lambda: process.stderr.readline() == "Waiting for node0002\n")
    wait_until((tmp_path / "pid").exists)
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate()
    assert (process.returncode, "node0001: pass" in stdout) == (130, True)
    assert "Interrupted before an answer from node0002" in stderr
    wait_until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_nodes_that_differ_only_in_good_figures_share_an_entry(capsys):
    missing = CheckResult("nccl_allreduce", CheckStatus.SKIPPED, "all_reduce_perf is not installed")
    healths = {
        name: NodeHealth(name, NodeStatus.PASS, (CheckResult("cpu_stream", CheckStatus.PASS, figure), missing))
        for name, figure in (("n1", "30 GB/s"), ("n2", "31 GB/s"), ("n3", "30 GB/s"))
    }
    print_results(healths, (), show_all=False)
    assert capsys.readouterr().out.splitlines()[:4] == [
        "n[1-3]: pass",
        "  pass     cpu_stream on n[1,3]: 30 GB/s",
        "  pass     cpu_stream on n2: 31 GB/s",
        "  skipped  nccl_allreduce: all_reduce_perf is not installed",
    ]
