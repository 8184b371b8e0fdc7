"""`monitor`: its events and its metrics. The hardware is simulated."""

import dataclasses
import json
import re
import shutil
import subprocess
import urllib.request
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from clusterconsole.backends.core.paths import config_dir
from clusterconsole.backends.fleet.changes import DOWN_AFTER_S, NodeChanges
from clusterconsole.backends.fleet.metrics_server import serving
from clusterconsole.backends.fleet.prometheus import METRICS, exposition
from clusterconsole.backends.fleet.state import FleetState
from clusterconsole.backends.health.result import CheckResult, CheckStatus
from clusterconsole.backends.history.store import UNREACHABLE_PROBLEM
from clusterconsole.backends.hosts.host import Exclusion
from tests.support.fleets import FACTS, node, reading
from tests.support.hardware import PORTS, Machine
from tests.support.lab import free_port
from tests.support.tools import need_program
from tests.support.waiting import wait_until

TOP = Path(__file__).parents[2]
XID = CheckResult("gpu_xid", CheckStatus.FAIL, "Xid 79", advice="Reboot it.")


def fleet_of(*nodes, at=1000.0, **more):
    return FleetState({each.name: each for each in nodes}, at=at, **more)


def samples_of(text):
    families = text_string_to_metric_families(text)
    return [(s.name.removeprefix("clusterconsole_"), s.labels, s.value) for family in families for s in family.samples]


def test_each_failure_and_recovery_is_news_once_and_equal_ones_are_folded():
    changes = NodeChanges()
    out = node("out", XID, exclusions=(Exclusion("out", "fan", "me", 0),))
    down = node("down", error="timed out", since={UNREACHABLE_PROBLEM: 1000.0})
    broken = [node(name, XID, since={"gpu_xid": 900.0}) for name in "ab"]
    (failure,) = changes.find(fleet_of(*broken, out, down, node("well")))
    assert dataclasses.astuple(failure) == (True, ("a", "b"), 900.0, "gpu_xid: Xid 79", "Reboot it.")
    (outage,) = changes.find(fleet_of(*broken, down, at=1000 + DOWN_AFTER_S))
    assert (outage.nodes, outage.problem) == (("down",), "unreachable: timed out")
    assert changes.find(fleet_of(node("a", XID, error="rebooting"), down, at=2000)) == []
    (recovery,) = changes.find(fleet_of(node("a"), broken[1], node("out")))
    assert (recovery.has_failed, recovery.nodes, recovery.since) == (False, ("a",), 900.0)


def test_what_is_not_seen_has_no_sample_and_a_nodes_text_stays_text():
    hostile = dataclasses.replace(FACTS.gpus[0], name='x"} 1\nclusterconsole_node_up{node="fake"} 1\\')
    nodes = node("up", facts=dataclasses.replace(FACTS, gpus=(hostile,))), node("down", error="gone"), node("stale")
    readings = {"up": reading(util=50, temp=70), "down": reading(), "stale": reading(age_s=10**10)}
    found = samples_of(exposition(fleet_of(*nodes, readings=readings)).decode())
    assert {(name, tuple(labels)) for name, labels, _ in found} <= {(name, of[0]) for name, of in METRICS.items()}
    (model,) = [labels["model"] for name, labels, _ in found if name == "gpu_info" and labels["node"] == "up"]
    assert model == hostile.name.replace("\n", " ")
    up = {labels["node"]: value for name, labels, value in found if name == "node_up"}
    assert up == {"up": 1, "down": 0, "stale": 1}
    assert ("gpu_utilization_ratio", {"node": "up", "gpu": "3"}, 0.5) in found
    assert {labels["node"] for name, labels, _ in found if name == "gpu_temperature_celsius"} == {"up"}
    of_down = {name for name, labels, _ in found if labels.get("node") == "down"}
    assert of_down == {"node_up", "node_status", "node_excluded"}


def test_the_manual_names_every_metric():
    manual = (TOP / "docs/reference/metrics.md").read_text()
    assert [name for name in METRICS if f"`clusterconsole_{name}`" not in manual] == []


@pytest.mark.parametrize("flags", [("--listen", "70000"), ("--listen", "::1:80"), ("--notify", "hooks/secret")])
def test_bad_flags_are_named(cli, flags):
    result = cli("monitor", "-w", "localhost", *flags)
    assert (result.returncode, flags[0] in result.stderr, "secret" in result.stderr) == (2, True, False)


@pytest.mark.parametrize(
    ("method", "path", "accepted", "answer"),
    [
        ("GET", "/metrics", "gzip;q=0.5, br", (200, "gzip", True)),
        ("GET", "/metrics", "gzip;q=0, br", (200, None, True)),
        ("HEAD", "/metrics", "identity", (200, None, False)),
        ("HEAD", "/favicon.ico", "identity", (404, None, False)),
    ],
)
def test_ordinary_requests_are_answered(method, path, accepted, answer):
    with serving(FleetState, "127.0.0.1", 0) as port, closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, headers={"Accept-Encoding": accepted})
        reply = connection.getresponse()
        assert (reply.status, reply.headers["Content-Encoding"], bool(reply.read())) == answer


def fetch(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as answer:
            return answer.read().decode()
    except OSError:
        return ""


@pytest.mark.slow
def test_a_real_prometheus_scrapes_it_and_an_example_rule_fires(make_site, tmp_path):
    prometheus, promtool = need_program("prometheus"), need_program("promtool")
    machine = Machine(tmp_path, "node0001")
    port = f"{PORTS}/mlx5_0/ports/1"
    machine.add_nvidia().add_port("mlx5_0").write(f"{port}/counters/port_xmit_data", "1000")
    config_dir().mkdir(parents=True)
    (config_dir() / "profile.yaml").write_text('format: 1\nib_ports_gbps: {"mlx5_0:1": 400}\n')
    (config_dir() / "settings.yaml").write_text(f"profile: {config_dir()}/profile.yaml\n")
    site = make_site(1, node_env={"node0001": machine.environ})
    record = f'echo "$CLUSTERCONSOLE_EVENT $CLUSTERCONSOLE_NODE" >> {tmp_path}/events'
    monitor = site.start("monitor", "--listen", 0, "--on-event", record)
    address = re.search(r"http://(127.0.0.1:\d+)/metrics", monitor.stderr.readline())[1]
    wait_until(lambda: all(name in fetch(f"http://{address}/metrics") for name in ("check_status", "ib_transmitted")))
    metrics = fetch(f"http://{address}/metrics")
    assert ("ib_transmitted_bytes_total", {"node": "node0001", "device": "mlx5_0", "port": "1"}, 4000) in samples_of(
        metrics
    )
    lint = subprocess.run([promtool, "check", "metrics"], input=metrics, text=True, capture_output=True)
    assert (lint.returncode, lint.stderr) == (0, "")

    config = (TOP / "examples/prometheus.yml").read_text().replace("127.0.0.1:9550", address).replace("15s", "1s")
    (tmp_path / "prometheus.yml").write_text(config)
    shutil.copy(TOP / "examples/alerts.yml", tmp_path)
    web = f"127.0.0.1:{free_port()}"
    argv = [prometheus, "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={web}"]

    def firing():
        alerts = json.loads(fetch(f"http://{web}/api/v1/alerts") or '{"data": {"alerts": []}}')["data"]["alerts"]
        return [
            (alert["labels"]["alertname"], alert["labels"]["node"]) for alert in alerts if alert["state"] == "firing"
        ]

    def events():
        return (tmp_path / "events").read_text().splitlines() if (tmp_path / "events").exists() else []

    with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: "node0001" in fetch(f"http://{web}/api/v1/query?query=clusterconsole_node_up"))
            assert firing() == []
            machine.write_all({f"{port}/counters/link_downed": "1", f"{port}/state": "1: DOWN"})
            assert set(wait_until(firing, "an alert")) == {("NodeFailsCheck", "node0001")}
        finally:
            server.kill()
    wait_until(lambda: events() == ["node-failed node0001"], "the failure's event")
    machine.write(f"{port}/state", "4: ACTIVE")
    wait_until(lambda: events()[1:] == ["node-recovered node0001"], "the recovery's event")
    monitor.terminate()
    assert monitor.wait() == 143 and "node0001 failed: hw_ib" in monitor.stderr.read()
