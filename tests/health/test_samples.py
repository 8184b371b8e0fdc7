"""Every recorded sample of a kind that the probes or profiles read gives the facts of expected.json."""

import json
import shlex
import time
from collections import Counter

from clusterconsole.backends.agent.probes import amd, gaudi, host, ib, kernel_lines, nvidia_smi, nvidia_xml, pci
from clusterconsole.backends.health.profiles import azure
from clusterconsole.backends.health.profiles.nhc import read_lines
from clusterconsole.backends.health.profiles.sources import load_profiles
from clusterconsole.backends.hosts.nodeset import expand
from tests.support.hardware import PORTS, Machine
from tests.support.tools import need_shared

MIB = 1024**2


def samples(kind):
    expected = json.loads(need_shared("samples/expected.json").read_text())
    paths = sorted(need_shared(f"samples/{kind}").iterdir())
    assert paths
    return [(path, expected[f"{kind}/{path.name}"]) for path in paths]


def test_nvidia_smi_xml():
    for path, expected in samples("nvidia-smi-xml"):
        reading = nvidia_xml.parse_xml(path.read_text())
        assert (reading["driver_version"], len(reading["gpus"])) == (expected["driver"], expected["gpu_count"])
        for index, gpu in enumerate(reading["gpus"]):
            facts = {key: values[index] for key, values in expected.items() if isinstance(values, list)}
            assert gpu["pci_address"] == facts["bus_ids"][-12:].lower()
            if facts["temp"] == "GPU is lost":
                assert gpu["error"] == "GPU is lost"
                continue
            flags = {"Yes": True, "No": False, None: None}
            assert gpu["name"] == expected["model"]
            assert f"{gpu['temperature_c']} C" == facts["temp"]
            assert f"{gpu['memory_total_bytes'] // MIB} MiB" == facts["memory_total"]
            assert gpu["ecc_uncorrected_aggregate"] == facts["aggregate_dram_uncorrectable"]
            assert gpu["ecc_corrected_dram"] == facts["aggregate_dram_correctable"]
            # Where there are no rows to remap, the same field tells of pages to retire.
            assert (gpu["remap_pending"] if gpu["remap_failed"] is not None else None) == flags[facts["remap_pending"]]
            assert gpu["remap_failed"] == flags[facts["remap_failure"]]
            assert ("route_unhealthy" in gpu["fabric_faults"]) == (facts["fabric_route_unhealthy"] == "True")
            assert f"{gpu['pcie_width']}x" == facts["pcie_width"]
            assert gpu.get("clock_reasons", []) == facts["active_clock_reasons"]


def test_inforom_warnings():
    for path, expected in samples("nvidia-smi-text"):
        assert nvidia_smi.corrupt_inforoms(path.read_text()) == expected["inforom_warnings"]


def test_nvlink_status():
    for path, expected in samples("nvlink"):
        links = {int(n): (gpu["active"], gpu["active"] + len(gpu["inactive"])) for n, gpu in expected["gpus"].items()}
        assert nvidia_smi.parse_nvlinks(path.read_text()) == links


def test_cpuinfo_and_meminfo():
    for path, expected in samples("cpuinfo"):
        found = host.parse_cpuinfo(path.read_text())
        assert all(found[f"cpu_{name}"] == expected[name] for name in ("sockets", "cores", "threads"))
    for path, expected in samples("meminfo"):
        for name in ("MemTotal", "SwapTotal"):
            assert host.memory_bytes(path.read_text(), name) == 1024 * expected[f"{name}_kB"]


def test_ib_sysfs(tmp_path):
    for path, expected in samples("ib-sysfs"):
        machine = Machine(tmp_path, path.stem)
        tree = json.loads(path.read_text())
        machine.write_all(
            {f"{PORTS}/{name.partition('/infiniband/')[2]}": tree[name] for name in tree if "/infiniband/" in name}
        )
        ports = {f"{port.device}:{port.number}": port for port in ib.ports(machine.system())}
        assert ports.keys() == expected["ports"].keys()
        for name, facts in expected["ports"].items():
            port, words = ports[name], facts["port_xmit_data_words"]
            assert (port.state(), port.state("phys_state")) == (facts["state"][3:], facts["phys_state"][3:])
            assert (port.rate_gbps(), port.link_layer) == (float(facts["rate"].split()[0]), facts["link_layer"])
            assert port.traffic_bytes()[1] == (words and 4 * words)
            assert (None if port.errors() is None else port.errors().get("link_downed", 0)) == facts["link_downed"]


def test_amd_sysfs(tmp_path):
    (card, of_card), (kfd, of_kfd) = samples("amdgpu-sysfs")
    machine = Machine(tmp_path, "card")
    machine.write_all(json.loads(card.read_text()))
    (gpu,) = amd.read(machine.system(), full=True)["gpus"]
    assert (gpu["utilization_pct"], gpu["pcie_width"]) == (of_card["gpu_busy_percent"], of_card["current_link_width"])
    assert gpu["memory_total_bytes"] == of_card["mem_info_vram_total"]
    assert gpu["memory_used_bytes"] == of_card["mem_info_vram_used"]
    machine = Machine(tmp_path, "partitioned")
    machine.write_all(json.loads(kfd.read_text()))
    gpus = amd.read(machine.system(), full=True)["gpus"]
    assert (len(gpus), sum(gpu["partitions"] for gpu in gpus)) == (
        of_kfd["distinct_gpu_unique_ids"],
        of_kfd["gpu_nodes"],
    )


def test_hl_smi():
    for path, expected in samples("hl-smi"):
        (gpu,) = gaudi.parse_table(path.read_text())
        fields = {"model": "name", "bus_id": "pci_address", "temp_C": "temperature_c", "power_W": "power_w"}
        assert all(gpu[field] == expected[key] for key, field in {**fields, "driver": "driver_version"}.items())
        assert gpu["memory_used_bytes"] == expected["memory_used_MiB"] * MIB
        assert gpu["memory_total_bytes"] == expected["memory_total_MiB"] * MIB


def test_kernel_logs():
    for path, expected in samples("kernel-log"):
        parsed = (kernel_lines.parse_line(line, 0, time.time()) for line in path.read_text().splitlines())
        events = [event for event in parsed if event]
        xids = [event for event in events if event["kind"] == "xid" and "Xid" in event["text"]]
        sxids = [event for event in events if event["kind"] == "sxid"]
        assert Counter(str(event["code"]) for event in xids) == expected["xid_lines"]
        assert sorted({event["pci_address"][:-2] for event in xids}) == expected["xid_devices"]
        assert Counter(str(event["code"]) for event in sxids) == expected["sxid_lines"]
        assert sum(", Fatal" in event["text"] for event in sxids) == expected["sxid_fatal_lines"]
        assert Counter(event["device"] for event in events if event["kind"] == "link") == expected["lost_carrier"]
        assert all(event["at"] for event in events)


def test_nhc_files():
    for path, expected in samples("nhc-conf"):
        rules = [shlex.split(line.text) for line in read_lines(path.read_text(), path.name)]
        assert (len(rules), len({rule[0] for rule in rules})) == (expected["check_lines"], expected["distinct_checks"])
        assert all([check, *arguments] in rules for check, arguments in expected["args"].items())
        profiles = load_profiles(str(path), expand)
        profile = profiles.for_node(["n1"])
        assert (profiles.notes, len(profile.ib_ports_gbps)) == ((), expected["ib_ports"])
        if path.stem in azure.size_names():
            built_in = load_profiles(path.stem, expand).for_node(["n1"])
            same = ("cpu_sockets", "cpu_threads", "memory", "gpu_count", "ib_ports_gbps", "topology", "nvme_count")
            assert all(getattr(profile, field) == getattr(built_in, field) for field in same)
            assert profile.deep.nccl_allreduce == built_in.deep.nccl_allreduce
            assert profile.deep.gpu_peer_gb_per_s == built_in.deep.gpu_peer_gb_per_s


def test_built_in_topologies_are_those_of_nccls_files():
    for path, expected in samples("nccl-topo-xml"):
        leaves = expected["numa_to_leaf_busids"]
        places = {pci.normal_address(address): int(node) for node in leaves for address in leaves[node]}
        assert azure.topology(path.name.partition("-")[0]) == places
