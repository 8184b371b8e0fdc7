"""All the hardware here is simulated."""

import json
from dataclasses import dataclass

import pytest

from clusterconsole.backends.health.result import CheckStatus
from clusterconsole.backends.hosts.host import Exclusion, Host
from clusterconsole.backends.launch.devices.assign import DeviceAssignment, DeviceRequest
from clusterconsole.backends.launch.devices.masks import ASCEND, CUDA, HABANA, HIP, NEURON, ROCR, ZE, Masks
from clusterconsole.backends.launch.devices.vendors import vendor_of
from clusterconsole.backends.launch.env.layers import Environment
from clusterconsole.backends.launch.preflight.inspection import ActiveJob
from clusterconsole.backends.launch.preview import DeviceState
from clusterconsole.backends.model.facts import GpuProcess
from tests.launch.rig import edits, gpus
from tests.support.tools import need_shared

AMD = gpus(8, "amd")
GAUDI = gpus(8, "gaudi", **{f"_{n}": {"module_id": module} for n, module in enumerate((6, 7, 2, 3, 0, 1, 4, 5))})
MIG = gpus(2, _0={"mig_enabled": True, "mig_uuids": ("MIG-a1", "MIG-a2")})


@dataclass
class Outcome:
    assignment: DeviceAssignment
    env: dict
    unset: tuple

    def said(self, status):
        return " | ".join(f"{f.message} {f.advice}" for f in self.assignment.findings if f.status is status)

    @property
    def refusal(self):
        return self.said(CheckStatus.FAIL)

    @property
    def warning(self):
        return self.said(CheckStatus.WARN)


def assign(found, *flags, slots=None, only=None, own=None, granted=None, vendor=None, order=(), **request):
    environment = Environment({**(granted or {}), **(own or {})})
    for edit in edits(*flags):
        environment.apply(edit)
    host = Host("n", "n", slots=slots, devices=only or (slots and tuple(range(slots))))
    assignment = DeviceAssignment(
        vendor_of(vendor, found, Masks(environment, granted or {}), order), DeviceRequest(host, **request)
    )
    if assignment.slots:
        assignment.vendor.export(assignment.devices, environment)
    return Outcome(assignment, {**environment.own, **environment.changes()}, environment.removals())


def excluded(index, uuid=None):
    return Exclusion("n", "runs hot", "me", 0.0, gpu_uuid=uuid, gpu_index=index)


def test_nvidia_gets_indices_in_pci_order():
    outcome = assign(gpus(8), "CUDA_DEVICE_ORDER=FASTEST_FIRST", slots=8, only=(1, 5))
    assert (outcome.env[CUDA], outcome.env["CUDA_DEVICE_ORDER"]) == ("1,5", "PCI_BUS_ID")
    assert "FASTEST_FIRST" in outcome.warning
    assert outcome.assignment.holds == ("GPU-1abc", "GPU-5abc")
    assert assign(gpus(4)).env[CUDA] == "0,1,2,3"


@pytest.mark.parametrize(
    ("mask", "options", "result"),
    [
        ("0,2", {"slots": 2}, "0,2"),
        ("7,4,5", {"slots": 8, "only": (0, 2)}, "7,5"),
        ("0-3", {}, "0,1,2,3"),
        (" 1, 02,", {}, "1,2"),
        ("4-7", {"count": 2}, "4,5"),
        ("GPU-3a,GPU-1abc", {}, "GPU-3abc,GPU-1abc"),
    ],
)
def test_slots_index_into_the_mask(mask, options, result):
    outcome = assign(gpus(8), f"{CUDA}={mask}", **options)
    assert (outcome.env[CUDA], outcome.refusal) == (result, "")


def test_a_shorter_mask_narrows_the_slots_and_says_so():
    outcome = assign(gpus(8), own={CUDA: "2,3"}, slots=8)
    assert (outcome.assignment.slots, outcome.refusal) == ([0, 1], "")
    assert outcome.assignment.notes == [f"{CUDA}='2,3' (from the node) narrows the slots from 8 to 2"]
    assert "Slots count from 0 within" in assign(gpus(8), f"{CUDA}=2,3", only=(2, 3)).refusal


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ("all", f"--unset {CUDA}"),
        ("0,0", "twice"),
        ("0-2,1", "twice"),
        ("GPU-1,GPU-1abc", "twice"),
        ("0,8", "not a device of this node"),
        ("GPU-ff", "not a device of this node"),
        ("0,GPU-1abc", "mixes indices and UUIDs"),
        ("3-1", "names no device"),
        ("0 1", "names no device"),
        ("0-999999999", "limit"),
    ],
)
def test_a_mask_that_would_give_other_gpus_is_refused(mask, cause):
    outcome = assign(gpus(8), f"{CUDA}={mask}", slots=2)
    assert cause in outcome.refusal and "(from --env)" in outcome.refusal
    assert not outcome.assignment.slots


def test_an_ambiguous_uuid_is_refused():
    assert "several" in assign(gpus(12), f"{CUDA}=GPU-1").refusal


def test_where_we_accept_a_mask_that_torch_reads_we_give_the_same_gpus():
    cases = json.loads(need_shared("cases/peer-answers.json").read_text())["torch_visible_cases"]
    named = gpus(8, _0={"uuid": "GPU-ab"}, _1={"uuid": "GPU-cd"})
    masks = {case["env"][CUDA]: case["expect"] for case in cases if case["build"] == "cuda"}
    outcomes = {mask: assign(named, f"{CUDA}={mask}") for mask in masks}
    accepted = {mask: [d.id for d in found.assignment.devices] for mask, found in outcomes.items() if not found.refusal}
    assert accepted.pop("0-3") == ["0", "1", "2", "3"]
    assert accepted == {
        mask: list(map(str, masks[mask])) for mask in ("", "-1", "2,1", "0, 1", "0,1,", "GPU-ab,GPU-cd")
    }


def test_a_mask_that_hides_every_gpu_means_cpu_ranks_with_a_warning():
    outcome = assign(gpus(8), f"{CUDA}=", slots=2)
    assert (outcome.assignment.slots, outcome.env[CUDA], outcome.assignment.holds) == ([0, 1], "", ())
    assert "run on CPUs" in outcome.warning
    assert assign(AMD, f"{HIP}=").env[CUDA] == "-1"


def test_mig_instances_are_the_slots():
    outcome = assign(MIG)
    assert outcome.env[CUDA] == "MIG-a1,MIG-a2,GPU-1abc" and "MIG" in outcome.warning
    assert outcome.assignment.holds == ("MIG-a1", "MIG-a2", "GPU-1abc")
    assert assign(MIG, f"{CUDA}=MIG-a2").env[CUDA] == "MIG-a2"
    assert assign(MIG, f"{CUDA}=MIG-GPU-0abc/1/0").env[CUDA] == "MIG-GPU-0abc/1/0"
    assert "not a device" in assign(MIG, f"{CUDA}=MIG-zz").refusal


def test_beside_a_lost_gpu_the_others_are_named_by_uuid():
    outcome = assign(gpus(3, _1={"error": "GPU is lost"}), exclusions=[excluded(1, "GPU-1abc")])
    assert outcome.env[CUDA] == "GPU-0abc,GPU-2abc"


def test_more_slots_than_gpus_are_refused():
    assert "8 slots are asked for, and the node has 7 GPUs" in assign(gpus(7), slots=8).refusal
    assert "asks for 4 slots, and the node has only 2" in assign(gpus(8), slots=2, count=4).refusal
    assert assign(gpus(7), slots=8).assignment.cells()[7].state is DeviceState.FAILED
    assert assign(gpus(4), slots=8, count=2).refusal == ""


def test_an_exclusion_follows_the_uuid_when_indices_shift():
    shifted = gpus(3, _1={"uuid": "GPU-2abc"}, _2={"uuid": "GPU-3abc"})
    assert assign(shifted, exclusions=[excluded(3, "GPU-3abc")]).env[CUDA] == "0,1"
    gone = assign(shifted, slots=4, exclusions=[excluded(1, "GPU-1abc")])
    assert (gone.env[CUDA], gone.refusal) == ("0,1,2", "")
    assert assign(gpus(8), f"{CUDA}=4-7", count=2, exclusions=[excluded(4)]).env[CUDA] == "5,6"


def test_a_process_on_every_gpu_is_said_in_short():
    found = gpus(8, **{f"_{index}": {"processes": (GpuProcess(70 + index),)} for index in range(8)})
    said = "GPU 0 is in use by process 70; GPU 1 is in use by process 71; GPU 2,3,4,5,6,7 is in use by 6 others"
    assert said in assign(found).refusal


def test_busy_gpus_stop_a_launch_only_if_chosen():
    found = gpus(4, _2={"processes": (GpuProcess(77, "ops", "python x.py --token t"),)})
    jobs = [ActiveJob("j1", "llama", ("GPU-3abc",))]
    assert assign(found, count=2, jobs=jobs).refusal == ""
    outcome = assign(found, jobs=jobs)
    assert "GPU 2 is in use by process 77 (ops, python); GPU 3 is in use by job j1 (llama)" in outcome.refusal
    assert [cell.state for cell in outcome.assignment.cells()] == ["used", "used", "busy", "busy"]
    assert "cannot tell" in assign(gpus(1, _0={"processes": None})).said(CheckStatus.UNKNOWN)


def test_the_consoles_choice_replaces_the_hosts_slots_and_the_count():
    outcome = assign(gpus(4), slots=2, count=1, picked=(1, 3))
    assert outcome.env[CUDA] == "1,3"
    assert [cell.state for cell in outcome.assignment.cells()] == ["off", "used", "off", "used"]


def test_a_schedulers_mask_is_only_narrowed():
    granted = {CUDA: "4,5"}
    assert assign(gpus(8), granted=granted, slots=8).env[CUDA] == "4,5"
    assert assign(gpus(8), CUDA, granted=granted).env[CUDA] == "4,5"
    assert assign(gpus(8), f"{CUDA}=GPU-5abc", granted=granted).env[CUDA] == "GPU-5abc"
    for found in (gpus(8), ()):
        assert "outside" in assign(found, f"{CUDA}=0,4", granted=granted).refusal
    assert "outside" in assign(AMD, f"{ROCR}=0-7", granted={ROCR: "4,5"}).refusal
    assert "outside" in assign(AMD, f"{HIP}=0", granted=granted).refusal
    assert "outside" in assign(gpus(8), f"{CUDA}=0", granted={CUDA: "NoDevFiles"}).refusal
    assert assign(gpus(8), f"{CUDA}=0", own={CUDA: "4,5"}).env[CUDA] == "0"


@pytest.mark.parametrize(
    ("flags", "options", "hip", "rocr", "indices"),
    [
        ((), {"only": (2, 3)}, "2,3", None, [2, 3]),
        ((f"{CUDA}=6,7",), {}, "6,7", None, [6, 7]),
        ((f"{HIP}=0-1", f"{CUDA}=0,1"), {}, "0,1", None, [0, 1]),
        ((f"{HIP}=GPU-3abc",), {}, "3", None, [3]),
        ((), {"own": {ROCR: "4,5"}}, "0,1", "4,5", [4, 5]),
        ((f"{ROCR}=4-7",), {"only": (1, 3)}, "1,3", "4,5,6,7", [5, 7]),
        ((f"{CUDA}=1",), {"own": {ROCR: "4,5"}}, "1", "4,5", [5]),
        ((), {"granted": {ROCR: "4,5", CUDA: "4,5"}, "slots": 8}, "0,1", "4,5", [4, 5]),
        ((), {"own": {ROCR: "4,5", HIP: "4,5", CUDA: "4,5"}}, "0,1", "4,5", [4, 5]),
        ((f"{HIP}=1",), {"granted": {ROCR: "4,5", CUDA: "4,5"}}, "1", "4,5", [5]),
        ((ROCR,), {"granted": {ROCR: "4,5"}}, "0,1", "4,5", [4, 5]),
    ],
)
def test_amd_gets_equal_hip_and_cuda_masks_within_rocr(flags, options, hip, rocr, indices):
    outcome = assign(AMD, *flags, **options)
    assert outcome.refusal == ""
    assert (outcome.env[HIP], outcome.env[CUDA], outcome.env.get(ROCR), outcome.unset) == (hip, hip, rocr, ())
    assert [device.gpu.index for device in outcome.assignment.devices] == indices


@pytest.mark.parametrize("found", [AMD, ()])
def test_amd_masks_that_clash_are_refused_with_what_to_change(found):
    differing = assign(found, f"{HIP}=0,1", own={CUDA: "2,3"}).refusal
    assert "(from --env) differs from" in differing and f"--unset {CUDA}" in differing
    assert "counts from 0 within" in assign(found, f"{HIP}=4,5", own={ROCR: "4,5"}).refusal


def test_amd_indices_follow_the_drivers_order_and_count_partitions():
    outcome = assign(gpus(2, "amd"), order=("0000:02:00", "0000:01:00"), exclusions=[excluded(0, "GPU-0abc")])
    assert (outcome.env[HIP], outcome.assignment.holds) == ("0", ("GPU-1abc",))
    split = assign(gpus(2, "amd", _0={"partitions": 2}, _1={"partitions": 2}), own={"GPU_DEVICE_ORDINAL": "0"})
    assert (split.env[HIP], len(set(split.assignment.holds)), split.unset) == ("0,1,2,3", 4, ("GPU_DEVICE_ORDINAL",))


def test_gaudi_is_chosen_by_module_id():
    outcome = assign(GAUDI, only=(0, 1), own={"HABANA_VISIBLE_DEVICES": "all", "HLS_MODULE_ID": "0"})
    assert (outcome.env[HABANA], outcome.env["HABANA_VISIBLE_DEVICES"]) == ("6,7", "all")
    assert (outcome.unset, outcome.warning, CUDA in outcome.env) == (("HLS_MODULE_ID",), "", False)
    assert [device.gpu.index for device in assign(GAUDI, f"{HABANA}=0-1").assignment.devices] == [4, 5]
    assert "not a set" in assign(GAUDI, only=(1, 2)).warning
    assert "not a device" in assign(GAUDI, f"{HABANA}=9").refusal
    assert "module id" in assign(gpus(2, "gaudi")).refusal


@pytest.mark.parametrize(("vendor", "variable"), [("intel", ZE), ("neuron", NEURON), ("ascend", ASCEND)])
def test_vendors_whose_devices_cannot_be_listed(vendor, variable):
    outcome = assign((), vendor=vendor, slots=4, only=(2, 3))
    assert (outcome.env[variable], outcome.assignment.holds) == ("2,3", (f"{vendor}:2", f"{vendor}:3"))
    assert CUDA not in outcome.env
    assert "cannot tell" in outcome.said(CheckStatus.UNKNOWN)
    assert assign((), f"{variable}=4-7", count=2).env[variable] == "4,5"
    assert "slots=N" in assign((), vendor=vendor).refusal


def test_the_rules_of_those_vendors():
    selected = assign((), "ONEAPI_DEVICE_SELECTOR=level_zero:2,3", vendor="intel")
    assert (selected.env[ZE], selected.unset) == ("2,3", ("ONEAPI_DEVICE_SELECTOR",))
    assert "both" in assign((), "ONEAPI_DEVICE_SELECTOR=level_zero:0", f"{ZE}=1").refusal
    assert "tiles" in assign((), f"{ZE}=0.0,0.1").warning
    assert "ascending" in assign((), f"{ASCEND}=3,1").refusal
    neuron = assign((), "NEURON_RT_NUM_CORES=2", vendor="neuron", only=(0, 2))
    assert "consecutive" in neuron.warning and neuron.unset == ("NEURON_RT_NUM_CORES",)


def test_a_node_without_gpus_runs_cpu_ranks_and_holds_nothing():
    assert assign(()).assignment.slots == [0]
    outcome = assign((), count=3)
    assert (outcome.assignment.slots, outcome.assignment.holds, outcome.assignment.findings) == ([0, 1, 2], (), [])


def test_another_vendors_mask_is_not_taken_for_this_ones():
    assert "does nothing on NVIDIA" in assign(gpus(2), f"{HIP}=1").warning
    assert assign(gpus(2), granted={CUDA: "1", ROCR: "1"}).warning == ""
