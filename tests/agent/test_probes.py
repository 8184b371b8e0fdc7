"""The probes on machines that are odd, stuck or of another vendor."""

import os
import threading
import time
from types import SimpleNamespace

import pytest

from clusterconsole.backends.agent.probes import collect, gpus, kernel_lines, telemetry
from clusterconsole.backends.agent.probes.logscan import LogScanner
from clusterconsole.backends.agent.probes.programs import Ran
from clusterconsole.backends.agent.request import Agent, Request
from clusterconsole.backends.agent.system import System
from clusterconsole.backends.core.codec import decode
from clusterconsole.backends.health.checks.base import CheckInput
from clusterconsole.backends.health.evaluate import node_status, run_checks
from clusterconsole.backends.health.result import NodeHealth
from clusterconsole.backends.model.facts import NodeFacts
from tests.support.fleets import one_sample
from tests.support.hardware import PORTS, Machine, problems, result, unknowns

XID_79 = "NVRM: Xid (PCI:0000:10:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def agent(machine):
    agent = Agent(lambda _: None, machine.environ)
    yield agent
    agent.close()


def look(agent, **arguments):
    facts = decode(NodeFacts, collect.facts(Request(agent, 1, b""), **arguments))
    checks = tuple(run_checks(CheckInput(facts, clock_offset_s=0)))
    return NodeHealth("n1", node_status(facts, checks), checks, facts)


def test_this_machine_gives_facts():
    agent = Agent(lambda _: None, dict(os.environ))
    facts = look(agent).facts
    agent.close()
    assert facts.memory_total_bytes == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert facts.kernel == os.uname().release
    assert "lo" in [interface.name for interface in facts.interfaces]


def test_an_empty_root_is_unknown_and_never_pass(machine, agent):
    for folder in ("/proc", "/sys", "/dev"):
        machine.remove(folder)
    health = look(agent)
    assert {check.id for check in health.checks if check.status.value not in ("unknown", "skipped")} == {"clock_skew"}
    assert health.status.value == "unknown"
    assert {"gpu_count", "hw_ib"} <= unknowns(health)


@pytest.mark.parametrize("path", [PORTS, f"{PORTS}/mlx5_0/ports"])
def test_ports_that_cannot_be_listed_are_unknown(machine, agent, path):
    machine.link(path, "/nowhere")
    health = look(agent)
    assert health.status.value == result(health, "hw_ib").status.value == "unknown"


@pytest.mark.parametrize(
    ("path", "text", "confined"),
    [
        ("/proc/1/comm", "sshd", True),
        ("/proc/self/cgroup", "0::/system.slice/slurmstepd.scope/job_7/step_extern/user", True),
        ("/proc/self/cgroup", "0::/user.slice/user-1000.slice/session-3.scope", False),
    ],
)
def test_a_login_into_a_pod_or_a_slurm_job_has_not_lost_the_other_gpus(machine, agent, path, text, confined):
    machine.add_nvidia().edit_gpu(1)
    machine.write(path, text)
    assert problems(look(agent)) == ({} if confined else {"gpu_count": "fail"})


def test_a_state_that_nvidia_smi_could_not_read_is_unknown_and_a_wrong_fabric_fails(machine, agent):
    clocks = "<clocks_event_reasons><a_reason_gpu_idle>Unknown Error</a_reason_gpu_idle></clocks_event_reasons>"
    fabric = "<fabric><health><incorrect_configuration>No Partition</incorrect_configuration></health></fabric>"
    machine.add_nvidia().replace("/bin/smi.xml", "</gpu>", f"{clocks}{fabric}</gpu>")
    health = look(agent)
    assert (unknowns(health), problems(health)) == ({"gpu_clock_throttling"}, {"fabric_manager": "fail"})


def test_a_hung_mount_and_a_hung_adapter_cost_one_thread_each(machine, agent):
    let_go, asked = threading.Event(), []

    class HungMount(System):
        def space(self, mount_point):
            if mount_point == "/my data":
                asked.append(mount_point)
                let_go.wait()
            return super().space(mount_point)

    agent.provide(System, HungMount(agent))
    machine.append("/proc/mounts", "server:/data /my\\040data nfs4 rw 0 0\n")
    state = machine.add_port("mlx5_0").path(f"{PORTS}/mlx5_0/ports/1/state")
    state.unlink()
    os.mkfifo(state)
    try:
        healths = [look(agent, deadline_s=2) for _ in range(2)]
    finally:
        let_go.set()
        os.close(os.open(state, os.O_RDWR))
    for health in healths:
        assert problems(health) == {"fs_mounts": "fail"}
        assert "/my data (nfs4): no answer" in result(health, "fs_mounts").summary
        assert {"hw_ib", "ib_errors"} <= unknowns(health)
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ("exec sleep 600", "fail", "hangs"),
        ("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18", "fail", "mismatch"),
        ("kill -SEGV $$", "fail", "signal 11"),
        ("echo 'Insufficient Permissions'; exit 4", "unknown", "exited 4"),
        ("echo 'GPU access blocked by the operating system'; exit 17", "unknown", "exited 17"),
        ("exit 127", "unknown", "exited 127"),
        ("echo '<nvidia_smi_log><gpu>'", "unknown", "no readable XML"),
        ("echo '<nvidia_smi_log><gpu></gpu>'", "unknown", "no readable XML"),
    ],
)
def test_nvidia_smi_that_gives_no_answer(machine, agent, script, status, words):
    machine.add_nvidia().program("nvidia-smi", script)
    machine.write("/run/nvidia-persistenced/socket", "")
    health = look(agent, deadline_s=1 if "sleep" in script else 20)
    assert health.status.value == result(health, "nvsmi_healthmon").status.value == status
    assert words in result(health, "nvsmi_healthmon").summary
    assert "gpu_count" in unknowns(health)


def test_one_lost_gpu_that_fails_the_whole_query_does_not_hide_the_rest(machine, agent):
    machine.add_nvidia(count=3).edit_gpu(1)
    machine.write("/bin/smi-some.xml", machine.path("/bin/smi.xml").read_text())
    machine.write("/bin/smi.xml", "Unable to determine the device handle for GPU0000:11:00.0: Unknown Error\n")
    machine.write("/bin/smi.exit", "255")
    health = look(agent)
    assert [(gpu.error, gpu.temperature_c) for gpu in health.facts.gpus] == [
        (None, 30),
        ("Unknown Error", None),
        (None, 30),
    ]
    assert {check.gpus for check in health.failed} == {(1,)}
    assert "-q -x -i 0000:10:00.0,0000:12:00.0" in machine.path("/bin/calls").read_text()


def test_nvidia_smi_is_not_run_for_every_reading_and_names_mig_instances(machine, agent, monkeypatch):
    monkeypatch.setattr(gpus, "TOOL_INTERVAL_S", 3600)
    machine.add_nvidia(count=1).replace(
        "/bin/smi.xml", "</gpu>", "<mig_mode><current_mig>Enabled</current_mig></mig_mode></gpu>"
    )
    machine.write("/bin/list.txt", "GPU 0: Test GPU (UUID: GPU-1)\n  MIG 1g.5gb     Device  0: (UUID: MIG-a)\n")
    assert look(agent).facts.gpus[0].mig_uuids == look(agent).facts.gpus[0].mig_uuids == ("MIG-a",)
    assert machine.path("/bin/calls").read_text().count("-q -x") == 1


def test_gpus_without_software_are_unknown(machine, agent):
    machine.add_pci("0000:10:00.0", "0x10de", "0x030200", "nouveau")
    assert look(agent).status.value == "unknown"


@pytest.mark.parametrize("exit_code", [9, 12])
def test_software_without_gpus_only_warns_and_displays_are_no_gpus(machine, agent, exit_code):
    machine.program("nvidia-smi", f"echo 'NVIDIA-SMI has failed'; exit {exit_code}")
    machine.add_pci("0000:10:00.0", "0x10de", "0x030000", "nouveau")
    machine.add_pci("0000:11:00.0", "0x10de", "0x030200", "vfio-pci")
    assert problems(look(agent)) == {"nvsmi_healthmon": "warn"}


def test_a_gpu_handed_to_a_virtual_machine_leaves_the_others_readable(machine, agent):
    machine.add_nvidia()
    machine.add_pci("0000:30:00.0", "0x10de", "0x030200", "vfio-pci")
    health = look(agent)
    assert len(health.facts.gpus) == 2 and problems(health) == {}


def test_amd_sensors_errors_and_processes(machine, agent):
    card = {
        "vendor": "0x1002",
        "uevent": "DRIVER=amdgpu\nPCI_SLOT_NAME=0000:27:00.0",
        "unique_id": "ab12",
        "gpu_busy_percent": "97",
        "hwmon/hwmon3/temp2_input": "61000",
        "hwmon/hwmon3/temp2_crit": "100000",
        "hwmon/hwmon3/power1_input": "540000000",
        "ras/umc_err_count": "ue: 1\nce: 5",
        "ras/xgmi_wafl_err_count": "ue: 2\nce: 0",
        "ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : P",
    }
    machine.write_all({f"/sys/class/drm/card1/device/{name}": text for name, text in card.items()})
    kfd = {"topology/nodes/2/properties": "simd_count 4\nlocation_id 9984", "topology/nodes/2/gpu_id": "77"}
    machine.write_all({f"/sys/class/kfd/kfd/{name}": text for name, text in {**kfd, "proc/55/vram_77": "4096"}.items()})
    health = look(agent)
    (gpu,) = health.facts.gpus
    assert (gpu.vendor, gpu.uuid, gpu.temperature_c, gpu.power_w, gpu.remap_pending) == (
        "amd",
        "GPU-ab12",
        61,
        540,
        True,
    )
    assert [(process.pid, process.memory_bytes) for process in gpu.processes] == [(55, 4096)]
    assert problems(health) == {"gpu_ecc": "fail", "gpu_xgmi": "fail"}


def test_gaudi(machine, agent):
    rows = (
        "HL-225, 0000:9b:00.0, u1, 1.18, 2, 36 C, 0 %, 98304 MiB, 768, 90, 3, 3",
        "HL-225, 0000:19:00.0, u0, 1.18, 5" + ", N/A" * 7,
    )
    machine.program("hl-smi", "".join(f"echo '{row}'\n" for row in rows))
    health = look(agent)
    lost, other = health.facts.gpus
    assert (lost.module_id, other.module_id, other.memory_total_bytes, other.temperature_c) == (5, 2, 96 << 30, 36)
    assert {check.id: check.gpus for check in health.failed} == {"gpu_count": (0,), "gpu_ecc": (1,)}


def test_telemetry_gives_rates_in_bytes_and_new_errors(machine, agent, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(telemetry, "time", clock)
    machine.add_nvidia().add_port("mlx5_0").add_port("rdmap16s0", layer="Unknown")
    efa, mlx = f"{PORTS}/rdmap16s0/ports/1/hw_counters", f"{PORTS}/mlx5_0/ports/1/counters"
    machine.write_all({f"{efa}/tx_bytes": "0", f"{mlx}/symbol_error": "7", f"{mlx}/port_rcv_data": "9"})
    sampler = telemetry.Sampler(agent)
    first = one_sample(*sampler.take())
    assert (first.cpu_pct, first.ib[0].tx_bytes_per_s, first.memory_used_bytes) == (None, None, 32 << 30)
    machine.write_all(
        {f"{efa}/tx_bytes": str(10**12), f"{mlx}/port_xmit_data": str(10**12), f"{mlx}/symbol_error": "10"}
    )
    machine.write_all({f"{mlx}/port_rcv_data": "0", "/proc/stat": "cpu  175 0 100 825 0 0 0 0 0 0\n"})
    clock.monotonic = lambda: 100 + telemetry.ERRORS_INTERVAL_S
    second = one_sample(*sampler.take())
    words, in_bytes = second.ib
    assert (second.cpu_pct, words.new_errors, words.rx_bytes_per_s, in_bytes.new_errors) == (75, 3, None, None)
    assert [port.tx_bytes_per_s * telemetry.ERRORS_INTERVAL_S for port in second.ib] == [4 * 10**12, 10**12]
    assert [port.link_layer for port in look(agent).facts.ib] == ["InfiniBand", "EFA"]


def test_no_readable_log_is_unknown_and_syslog_will_do(machine, agent):
    machine.add_nvidia().remove("/dev/kmsg")
    assert "gpu_xid" in unknowns(look(agent))
    before_boot, lately = (time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(time.time() - s)) for s in (10**6, 9))
    machine.write("/var/log/syslog", f"{before_boot} n1 kernel: {XID_79}\n{lately} n1 watcher[7]: saw {XID_79}\n")
    assert look(agent).facts.kernel_events == ()
    machine.append("/var/log/syslog", f"{lately} n1 kernel: [5.0] {XID_79}\n")
    assert result(look(agent), "gpu_xid").gpus == (0,)


def test_a_log_from_before_the_boot_is_no_log_and_a_rotated_one_still_counts(machine, agent):
    machine.add_nvidia().remove("/dev/kmsg")
    machine.write("/var/log/kern.log", "")
    os.utime(machine.path("/var/log/kern.log"), (0, time.time() - 10**6))
    assert "gpu_xid" in unknowns(look(agent))
    machine.write_all({"/var/log/kern.log": "", "/var/log/kern.log.1": f"{time.strftime('%b %e %T')} {XID_79}\n"})
    assert problems(look(agent)) == {"gpu_xid": "fail"}


@pytest.mark.parametrize(
    ("start", "address"),
    [
        ("NVRM: The NVIDIA GPU 0000:10:00.0\\x0aNVRM: (PCI ID: 10de:2330) installed in this system has\\x0a", True),
        ("", False),
    ],
)
def test_a_gpu_that_was_off_the_bus_when_the_driver_loaded(start, address):
    event = kernel_lines.parse_line(f"{start}NVRM: fallen off the bus and is not responding to commands.", 0, 1)
    assert (event["code"], event["pci_address"]) == (79, "0000:10:00.0" if address else None)
    assert "x0a" not in event["text"]


@pytest.mark.parametrize(
    ("journal", "source"), [("-- No entries --\n", "dmesg"), ("{now} n1 kernel: {xid}\n", "journalctl -k")]
)
def test_the_journal_or_dmesg_serves_a_user_who_cannot_read_the_ring(agent, journal, source):
    printed = {"journalctl": journal.format(now=f"{time.time():.6f}", xid=XID_79), "dmesg": f"[ 12.5] {XID_79}\n"}

    class Restricted(System):
        def scan_log(self, path, needles):
            return None

        def run(self, argv, deadline_s):
            return Ran(0, "" if "--since" in argv[-1] else printed[argv[0]]) if argv[0] in printed else None

    system = Restricted(agent)
    system.root = ""
    agent.provide(System, system)
    for facts in (look(agent).facts, look(agent).facts):
        assert (facts.log_source, [event.code for event in facts.kernel_events]) == (source, [79])


def test_a_flood_of_one_xid_does_not_push_out_another(machine, agent):
    machine.log(XID_79, ago_s=500)
    machine.log("NVRM: GPU 0000:10:00.0: GPU has fallen off the bus.", ago_s=499)
    machine.append(
        "/dev/kmsg", "".join(f"4,3,89999000000,-;NVRM: Xid (PCI:0000:10:00): 13, pid={n}\n" for n in range(3000))
    )
    machine.write("/var/log/kern.log", time.strftime("%b %e %H:%M:%S") + f" n1 kernel: {XID_79}\n")
    events = look(agent).facts.kernel_events
    assert [event.code for event in events] == [79] + [13] * kernel_lines.MAX_PIDS_PER_FAULT
    assert events[0].text == XID_79


def test_a_flood_of_oom_kills_does_not_push_out_an_xid(machine, agent):
    machine.add_nvidia().log(XID_79, ago_s=500)
    pids = range(1, 2 * kernel_lines.MAX_EVENTS)
    machine.append("/dev/kmsg", "".join(f"3,3,89999000000,-;Out of memory: Killed process {n} (a)\n" for n in pids))
    health = look(agent)
    assert problems(health) == {"gpu_xid": "fail", "oom_kills": "warn"}
    assert [event.pid for event in health.facts.kernel_events] == [None, *pids[-kernel_lines.MAX_EVENTS :]]


def test_an_xid_counts_although_another_log_has_the_same_one_from_before_the_boot():
    logs = [[f"1700000000.0 n1 kernel: {XID_79}"], [f"1700000900.0 n1 kernel: {XID_79}"]]
    events = kernel_lines.merged_events(logs, booted_at=1700000500, now=1700001000)
    assert [(event["code"], event["at"]) for event in events] == [(79, 1700000900)]


@pytest.mark.parametrize(
    ("prefix", "local_time"),
    [
        ("Dec 31 23:59:00 n1 kernel: [ 5.0] ", (2025, 12, 31, 23, 59, 0)),
        ("Jan  1 00:01:00 n1 kernel: ", (2026, 1, 1, 0, 1, 0)),
        ("[Sun Feb 23 16:24:18 2025] ", (2025, 2, 23, 16, 24, 18)),
        ("2025-03-04T05:06:07.123 n1 kernel: ", (2025, 3, 4, 5, 6, 7)),
    ],
)
def test_times_without_a_zone_or_a_year(prefix, local_time):
    now = time.mktime((2026, 1, 1, 0, 5, 0, 0, 0, -1))
    assert kernel_lines.parse_line(prefix + XID_79, 0, now)["at"] == time.mktime((*local_time, 0, 0, -1))


def test_times_with_a_zone():
    line = f"kern  :warn  : 1970-01-02T00:00:00,470068-05:30 {XID_79}"
    assert kernel_lines.parse_line(line, 0, time.time())["at"] == 86400 + 5.5 * 3600


def test_a_log_is_read_on_and_afresh_after_rotation(tmp_path):
    log, scanner = tmp_path / "log", LogScanner()
    log.write_text("a hit\nmiss\nanother h")
    assert scanner.scan(str(log), ["hit"]) == ["a hit"]
    with log.open("a") as file:
        file.write("it\n")
    assert scanner.scan(str(log), ["hit"]) == ["a hit", "another hit"]
    log.write_text("a new file, and a longer one, with a hit\n")
    assert scanner.scan(str(log), ["hit"]) == ["a new file, and a longer one, with a hit"]
