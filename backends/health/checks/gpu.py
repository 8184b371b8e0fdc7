"""The state of each GPU, and of their driver."""

from __future__ import annotations

from collections.abc import Iterator

from clusterconsole.backends.agent.probes.gpu_timing import SLOW_OPENING_S
from clusterconsole.backends.core.text import counted, size_text
from clusterconsole.backends.health.checks.base import (
    FAIL,
    GIB,
    PASS,
    UNKNOWN,
    WARN,
    CheckFault,
    CheckFinding,
    CheckInput,
    combined,
    gpu_names,
    judge_each_gpu,
)
from clusterconsole.backends.health.xids import REBOOT, RESET, SERVICE
from clusterconsole.backends.model.facts import Gpu

MAX_RETIRED_PAGES = 62
MAX_REMAPPED_ROWS = 512
NEAR_SLOWDOWN_C = 5
# Too hot whatever the GPU's own limit is, except for AMD's junction sensors, which run hotter.
HOT_C = 90
# HBM is rated up to here.
HOT_MEMORY_C = 95
# A desktop's graphics, which are no compute process, can hold this much.
UNOWNED_MEMORY_BYTES = 2 * GIB

_COOLING = "Have the node's fans, air flow or coolant looked at."
_PERSISTENCE = "Have nvidia-persistenced started: without it, each program waits for the GPUs to start."
_FIND_HOLDER = (
    "Look for its holder with `sudo fuser -v /dev/nvidia*` on the host. If there is none, have the GPU reset."
)

_SLOWDOWNS = {
    "hw_power_brake_slowdown": CheckFault(
        FAIL, "is held back by the power brake", "Have its power supplies looked at."
    ),
    "hw_thermal_slowdown": CheckFault(FAIL, "is in hardware thermal slowdown", _COOLING),
    "hw_slowdown": CheckFault(FAIL, "is in hardware slowdown", "Have the node's power and cooling looked at."),
    "sw_thermal_slowdown": CheckFault(WARN, "is in thermal slowdown", _COOLING),
}


def nvsmi_healthmon(node: CheckInput) -> CheckFinding:
    """Check that the GPU driver answers, and reports no fault that needs a reset or repair.

    Fails if the driver hangs or will not open, an InfoROM is corrupt, or a GPU asks for a reset or reboot. Warns if
    NVIDIA's software is there without any GPU.

    Source: Driver
    """
    facts, expected = node.facts, "the driver answers, and reports no fault"
    faults = []
    if facts.gpu_hung:
        faults.append(CheckFault(FAIL, f"the GPU driver hangs: {facts.gpu_error}", REBOOT))
    if facts.gpu_driver_unused:
        advice = "If the node should have GPUs, have it rebooted. If not, add nvsmi_healthmon to a profile's `skip`."
        faults.append(CheckFault(WARN, "NVIDIA's software is installed, but no GPU is on the PCI bus", advice))
    if corrupt := tuple(gpu.index for gpu in facts.gpus if gpu.inforom_corrupt):
        faults.append(CheckFault(FAIL, f"{gpu_names(corrupt)} has a corrupt InfoROM", SERVICE, corrupt))
    for gpu in facts.gpus:
        if action := gpu.recovery_action:
            advice = REBOOT if "Reboot" in action else RESET
            faults.append(CheckFault(FAIL, f"GPU {gpu.index} needs recovery: {action}", advice, (gpu.index,)))
    if facts.gpu_driver_fault:
        blamed = corrupt or tuple(gpu.index for gpu in facts.gpus if gpu.error)
        upgraded = "mismatch" in facts.gpu_driver_fault
        advice = "The driver was upgraded without a reboot. Have the node rebooted." if upgraded else REBOOT
        faults.append(CheckFault(FAIL, facts.gpu_driver_fault, advice, blamed))
    if faults:
        return combined(faults, expected, facts.gpu_source)
    finding = judge_each_gpu(node, lambda _: (), ("index",), expected, "no GPU")
    is_persistent = all(gpu.persistence_mode for gpu in facts.gpus)
    if finding.status is PASS and not is_persistent and (facts.gpu_open_s or 0) > SLOW_OPENING_S:
        found = f"the driver answers, but takes {facts.gpu_open_s:.0f} s to open without persistence mode"
        return finding._replace(summary=found, found=found, advice=_PERSISTENCE)
    return finding


def gpu_ecc(node: CheckInput) -> CheckFinding:
    """Check each GPU's memory errors, remapped rows and retired pages.

    Fails on an uncorrected error since the last reset, a pending or failed remap, the SRAM threshold flag, over 512
    remapped rows, 62 retired pages, or over 20,000,000 corrected DRAM or 10,000 corrected SRAM errors. Also on memory
    that cannot be repaired. Warns on a pending channel or unit repair, a bank with no spare row, and older uncorrected
    errors that were not remapped.

    Source: Driver
    """
    profile = node.profile

    def rule(gpu: Gpu) -> Iterator[CheckFault]:
        reset = RESET if gpu.vendor == "nvidia" else REBOOT
        if gpu.remap_failed:
            yield CheckFault(FAIL, "failed to remap bad memory", SERVICE)
        if gpu.sram_threshold_exceeded:
            yield CheckFault(FAIL, "has passed its limit of SRAM errors", SERVICE)
        if gpu.ecc_uncorrected_volatile:
            yield CheckFault(FAIL, f"has {counted(gpu.ecc_uncorrected_volatile, 'uncorrected memory error')}", reset)
        if gpu.remap_pending:
            yield CheckFault(FAIL, "awaits a reset to remap bad memory", reset)
        if gpu.unrepairable_memory:
            yield CheckFault(FAIL, "has memory that cannot be repaired", SERVICE)
        if gpu.repair_pending:
            advice = "It can be used, but may fail again. Have the GPU reset (`nvidia-smi -r`) when it is idle."
            yield CheckFault(WARN, "awaits a reset to swap in a spare memory channel or compute unit", advice)
        if gpu.banks_without_spare_rows:
            text = f"has {counted(gpu.banks_without_spare_rows, 'memory bank')} with no spare row left"
            yield CheckFault(WARN, text, "The next error there cannot be repaired. Have it serviced.")
        for count, limit, noun in (
            (gpu.remapped_uncorrectable, MAX_REMAPPED_ROWS, "remapped row"),
            (gpu.retired_pages, MAX_RETIRED_PAGES - 1, "retired page"),
            (gpu.ecc_corrected_sram, profile.ecc_corrected_sram_max, "corrected SRAM error"),
            (gpu.ecc_corrected_dram, profile.ecc_corrected_dram_max, "corrected DRAM error"),
        ):
            if count and count > limit:
                yield CheckFault(FAIL, f"has {counted(count, noun)}, over the limit of {limit:,}", SERVICE)
        is_repaired = gpu.remapped_uncorrectable or gpu.retired_pages
        if gpu.ecc_uncorrected_aggregate and not gpu.ecc_uncorrected_volatile and not is_repaired:
            errors = counted(gpu.ecc_uncorrected_aggregate, "uncorrected memory error")
            yield CheckFault(
                WARN, f"had {errors} before its last reset", "It can be used. Report it if the count grows."
            )

    fields = ("ecc_uncorrected_volatile", "ecc_uncorrected_aggregate")
    return judge_each_gpu(node, rule, fields, "no uncorrected error, no remap pending", "these GPUs report no ECC")


def gpu_clock_throttling(node: CheckInput) -> CheckFinding:
    """Check that neither heat nor a power fault slows a GPU down.

    Fails on hardware slowdown, hardware thermal slowdown or the power brake. Warns on software thermal slowdown. The
    power cap is normal.

    Source: Driver
    """

    def rule(gpu: Gpu) -> list[CheckFault]:
        # The general flag is set together with the one that names the cause.
        return [fault for reason, fault in _SLOWDOWNS.items() if reason in (gpu.clock_reasons or ())][:1]

    return judge_each_gpu(node, rule, ("clock_reasons",), "no slowdown", "these GPUs report no clock reasons")


def gpu_temperature(node: CheckInput) -> CheckFinding:
    """Check that no GPU is near the temperature at which it slows down.

    Fails at the GPU's own slowdown temperature, and warns within 5 C of it. Also warns at 90 C, except below an AMD
    GPU's own limit, and at 95 C in memory.

    Source: Driver
    """

    def rule(gpu: Gpu) -> Iterator[CheckFault]:
        found, limit = gpu.temperature_c, gpu.slowdown_temperature_c
        if found is not None and limit and found > limit - NEAR_SLOWDOWN_C:
            yield CheckFault(
                FAIL if found >= limit else WARN, f"is at {found:.0f} C, and slows at {limit:.0f} C", _COOLING
            )
        elif found is not None and found >= HOT_C and not (limit and gpu.vendor == "amd"):
            yield CheckFault(WARN, f"is at {found:.0f} C", _COOLING)
        elif (gpu.memory_temperature_c or 0) >= HOT_MEMORY_C:
            yield CheckFault(WARN, f"has its memory at {gpu.memory_temperature_c:.0f} C", _COOLING)

    expected = f"{NEAR_SLOWDOWN_C} C or more below slowdown"
    return judge_each_gpu(node, rule, ("temperature_c",), expected, "these GPUs report no temperature")


def gpu_processes(node: CheckInput) -> CheckFinding:
    """Warn of idle GPUs that a left-over process, or nothing that can be seen, still holds.

    Warns if an idle GPU is held by a process whose parent has gone, or has over 2 GiB in use by no process. A holder
    that `/proc` does not show is `unknown`. Nothing is ever ended.

    Source: Driver, `/proc`
    """

    def rule(gpu: Gpu) -> Iterator[CheckFault]:
        if not _is_idle(gpu):
            return
        for process in gpu.processes or ():
            if process.orphaned:
                program = (process.command or "?").split(" ")[0].rpartition("/")[2]
                text = f"is idle, and held by a left-over {program} (pid {process.pid}, {process.user})"
                yield CheckFault(WARN, text, "Ask its owner to end it. clusterconsole never ends another's process.")
        used = gpu.memory_used_bytes or 0
        if gpu.processes == () and used > UNOWNED_MEMORY_BYTES and not node.facts.confined:
            yield CheckFault(WARN, f"has {size_text(used)} in use by no process", _FIND_HOLDER)

    finding = judge_each_gpu(node, rule, ("processes",), "no stray process", "these GPUs list no processes")
    held = [gpu for gpu in node.facts.gpus if gpu.processes]
    if finding.status is not PASS or not held:
        return finding
    unseen = [gpu.index for gpu in held if _is_idle(gpu) and any(one.orphaned is None for one in gpu.processes or ())]
    if unseen:
        summary = f"{gpu_names(unseen)} is idle, and held by a process that this session cannot see"
        return finding._replace(status=UNKNOWN, summary=summary, found=None, advice=_FIND_HOLDER)
    return finding._replace(found=f"{gpu_names(gpu.index for gpu in held)} in use")


def _is_idle(gpu: Gpu) -> bool:
    """A job under nohup is an orphan too, but its GPU is at work. Under MIG, that cannot be seen."""
    return gpu.utilization_pct == 0 and not gpu.recently_busy
