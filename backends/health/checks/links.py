"""The links inside a node: NVLink and its fabric, and XGMI."""

from __future__ import annotations

import re
from collections.abc import Iterator

from clusterconsole.backends.health.baseline import gpu_key
from clusterconsole.backends.health.checks.base import (
    FAIL,
    FIRST_READING,
    FULL_BOARD_GPUS,
    PASS,
    SKIPPED,
    UNKNOWN,
    WARN,
    CheckFault,
    CheckFinding,
    CheckInput,
    combined,
    excess_growth,
    judge_each_gpu,
    span_text,
)
from clusterconsole.backends.health.devices import training_gpus
from clusterconsole.backends.health.xids import REBOOT
from clusterconsole.backends.model.fabric import switch_management_ports
from clusterconsole.backends.model.facts import Gpu

# On a whole board. A cloud may hand out a part of one, whose links to the rest are down.
_BOARD_LINKS = ((r"V100-SXM", 6), (r"A100-SXM", 12), (r"H100 \d+GB HBM|H200$|H20$|B[23]00", 18))
# Cards in slots, whose NVLinks run over bridges that can be left off.
_BRIDGED = re.compile(r"PCIE|PCIe|\bNVL\b|RTX|Quadro|TITAN|\bA[34]0\b")
# Growth that sound links show in an hour. They should not need to recover at all.
NVLINK_TOLERATED_PER_HOUR = {"nvlink_crc": 1000, "nvlink_replay": 100}
_FIT_BRIDGE = "It works, but more slowly. Have its NVLink bridges fitted or reseated."
_START_IMEX = "NCCL cannot use NVLink between nodes without it. Set IMEX up, or set NCCL_MNNVL_ENABLE=0."
_START_MANAGER = "Start it with `sudo systemctl restart nvidia-fabricmanager`. Its version must match the driver's."


def nvlink_status(node: CheckInput) -> CheckFinding:
    """Check that each GPU has as many NVLinks up as the profile, its board, its peers or its neighbours say.

    Fails if a GPU has fewer active links than the profile, a full board of its model, its peers or the node's other
    GPUs. A PCIe card that lacks a bridge only warns, and so does a part of a board with nothing to compare.

    Source: NVML, or `nvidia-smi nvlink --status`
    """
    gpus = training_gpus(node.facts)
    indices = {gpu.index for gpu in gpus}
    counts = tuple(sorted(gpu.nvlinks_active for gpu in gpus if gpu.nvlinks_active is not None))
    usual = node.peers.values.get("nvlinks", ())
    # A driver that has NVLink turned off reports no links at all, as if the GPUs had none.
    turned_off = not counts and bool(node.profile.nvlinks or any(usual))

    def rule(gpu: Gpu) -> Iterator[CheckFault]:
        active, board = gpu.nvlinks_active, _board_links(gpu)
        if turned_off and gpu.vendor == "nvidia" and "nvlinks_active" not in gpu.unreadable:
            active = 0
        # MIG turns NVLink off.
        if active is None or gpu.mig_enabled or gpu.index not in indices:
            return
        if node.profile.nvlinks is not None:
            wanted, status = node.profile.nvlinks, FAIL
        elif board and len(gpus) >= FULL_BOARD_GPUS:
            wanted, status = board, FAIL
        elif usual:
            wanted, status = usual[0] if counts >= usual else usual[-1], FAIL
        elif active < counts[-1]:
            # A card without a bridge may stand beside a bridged pair.
            wanted, status = counts[-1], FAIL if active or board else WARN
        else:
            wanted, status = board if active or len(gpus) > 1 else 0, WARN
        is_optional = node.profile.nvlinks is None and not board and _BRIDGED.search(gpu.name or "")
        if active < wanted:
            text = f"has {active} of {wanted} NVLinks up"
            yield CheckFault(WARN, text, _FIT_BRIDGE) if is_optional else CheckFault(status, text, REBOOT)

    finding = judge_each_gpu(node, rule, ("nvlinks_active",), "all NVLinks up", "these GPUs have no NVLink")
    if finding.status is SKIPPED and len(gpus) > 1 and any(_board_links(gpu) and not gpu.mig_enabled for gpu in gpus):
        summary, advice = "these GPUs have NVLink, but the driver lists no link", "Run `nvidia-smi nvlink --status`."
        return CheckFinding(UNKNOWN, summary, "all NVLinks up", None, advice, node.facts.gpu_source)
    if finding.status is not PASS:
        return finding
    if not any(counts):
        return CheckFinding(SKIPPED, "NVLink is not connected")
    span = str(counts[0]) if counts[0] == counts[-1] else f"{counts[0]} to {counts[-1]}"
    return finding._replace(found=f"{span} up on each GPU")


def _board_links(gpu: Gpu) -> int:
    return next((links for pattern, links in _BOARD_LINKS if re.search(pattern, gpu.name or "")), 0)


def nvlink_errors(node: CheckInput) -> CheckFinding:
    """Warn of GPUs whose NVLink error counters have grown since an earlier check.

    Warns on growth: any link recovery, or over 100 replays or 1,000 CRC errors an hour.

    Source: NVML, or `nvidia-smi nvlink -e`
    """
    expected = "no NVLink error counter grows"
    counts = {
        gpu.index: {name: count for name, count in (gpu.link_errors or {}).items() if name.startswith("nvlink_")}
        for gpu in node.facts.gpus
    }
    if not any(counts.values()):
        return CheckFinding(SKIPPED, "no NVLink error counters are reported")
    if not node.earlier and any(any(counters.values()) for counters in counts.values()):
        return CheckFinding(SKIPPED, FIRST_READING, expected)

    def rule(gpu: Gpu) -> Iterator[CheckFault]:
        for counter, growth, span_s in excess_growth(node, gpu_key(gpu), counts[gpu.index], NVLINK_TOLERATED_PER_HOUR):
            advice = "Collectives will be slow, and may fail. Have the GPU reset, and serviced if it goes on."
            yield CheckFault(WARN, f"has {growth:,} new {counter} errors in {span_text(span_s)}", advice)

    return judge_each_gpu(node, rule, ("link_errors",), expected, "no GPU")


def fabric_manager(node: CheckInput) -> CheckFinding:
    """Check that the GPUs have joined the NVLink fabric, and that its service runs where there are NVSwitches.

    Fails if a GPU has not joined the NVLink fabric or has an unhealthy route or a wrong configuration. With NVSwitches,
    a stopped `nv-fabricmanager` fails, or warns if the fabric is already set up. On GB200 and GB300, warns if IMEX has
    no channel, or does not run although it is configured or runs on peers.

    Source: Driver, `/proc`
    """
    facts, expected = node.facts, "the NVLink fabric is set up"

    def rule(gpu: Gpu) -> Iterator[CheckFault]:
        if gpu.fabric_state not in (None, "Completed"):
            yield CheckFault(FAIL, f"has not joined the NVLink fabric: {gpu.fabric_state}", _START_MANAGER)
        elif gpu.fabric_state and gpu.fabric_status not in (None, "Success"):
            yield CheckFault(FAIL, f"failed to join the NVLink fabric: {gpu.fabric_status}", _START_MANAGER)
        for flag in gpu.fabric_faults:
            if flag != "partition_assigned":
                status = FAIL if flag in ("route_unhealthy", "incorrect_configuration") else WARN
                yield CheckFault(status, f"reports a fabric fault: {flag.replace('_', ' ')}", REBOOT)

    finding = judge_each_gpu(node, rule, ("fabric_state",), expected, "no NVSwitch")
    if finding.status is PASS and facts.imex_running is not None:
        faults = list(_imex_faults(node))
        return combined(faults, "IMEX runs, and has a channel", "/proc, /dev") if faults else finding
    on_bus = any(device.kind == "nvswitch" for device in facts.pci or ())
    has_switches = on_bus or switch_management_ports(facts) or node.peers.values.get("fabric_manager")
    if not has_switches or finding.status not in (PASS, SKIPPED):
        return finding
    # Before Hopper the GPUs report nothing, and the service is all there is to see.
    if facts.fabric_manager_running:
        return CheckFinding(PASS, expected, expected, "nv-fabricmanager runs", source="/proc")
    if facts.fabric_manager_running is False and not facts.confined:
        stopped = CheckFault(
            WARN if finding.status is PASS else FAIL, "the fabric manager is not running", _START_MANAGER
        )
        return combined([stopped], "nv-fabricmanager runs, as the node has NVSwitches", "/proc")
    if finding.status is SKIPPED and any(gpu.processes or gpu.utilization_pct for gpu in facts.gpus):
        return CheckFinding(PASS, expected, expected, "CUDA programs run, which need it", source=facts.gpu_source)
    advice = "Run `systemctl status nvidia-fabricmanager` on the host."
    unseen = CheckFinding(
        UNKNOWN, "this session cannot see whether the fabric manager runs", expected, None, advice, "/proc"
    )
    return finding if finding.status is PASS else unseen


def _imex_faults(node: CheckInput) -> Iterator[CheckFault]:
    """Under Kubernetes the daemon runs only while a job needs it, so something must show that it should run now."""
    facts, usual = node.facts, node.peers.values
    if not facts.imex_running and not facts.confined and (facts.imex_configured or usual.get("imex_running")):
        yield CheckFault(WARN, "nvidia-imex is not running", _START_IMEX)
    if not facts.imex_channels and (facts.imex_channels == 0 or facts.imex_running or usual.get("imex_channel")):
        yield CheckFault(WARN, "/dev/nvidia-caps-imex-channels has no channel", _START_IMEX)


def gpu_xgmi(node: CheckInput) -> CheckFinding:
    """Check that the links between AMD GPUs have no uncorrected errors.

    Fails on an uncorrected error.

    Source: AMD's `ras/xgmi_wafl_err_count`, or `ras/aca_xgmi_wafl` on MI300
    """

    def rule(gpu: Gpu) -> Iterator[CheckFault]:
        if gpu.xgmi_errors:
            yield CheckFault(FAIL, f"has {gpu.xgmi_errors} uncorrected XGMI errors", REBOOT)

    return judge_each_gpu(node, rule, ("xgmi_errors",), "no XGMI error", "these GPUs have no XGMI")
