"""What a check is given, what it answers, and the wording that checks share."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from clusterconsole.backends.health.baseline import Counters
from clusterconsole.backends.health.log_table import LogTable, built_in_table
from clusterconsole.backends.health.peers import NO_NORM, Norm, Usual
from clusterconsole.backends.health.profile import NO_PROFILE, Profile
from clusterconsole.backends.health.result import CheckStatus
from clusterconsole.backends.model.facts import Gpu, KernelEvent, NodeFacts

PASS, WARN, FAIL = CheckStatus.PASS, CheckStatus.WARN, CheckStatus.FAIL
UNKNOWN, SKIPPED = CheckStatus.UNKNOWN, CheckStatus.SKIPPED

MIB = 1024**2
GIB = 1024**3
FULL_BOARD_GPUS = 8
MAX_IN_SUMMARY = 2
MAX_IN_DETAIL = 16
MAX_QUOTED_LINES = 4

NOTHING_TO_COMPARE = "any, as there is no profile and too few like nodes"
LOGS = "/dev/kmsg, journalctl -k, dmesg, /var/log"
FIRST_READING = "first reading of the counters; the next check will show their growth"
NO_LOG = "the kernel log could not be read"
LOG_ADVICE = "Let this user read the kernel log: add it to the group adm, or set kernel.dmesg_restrict=0."


class CheckInput(NamedTuple):
    """All that a check may know of one node."""

    facts: NodeFacts
    profile: Profile = NO_PROFILE
    peers: Norm = NO_NORM
    # The error counters at an earlier check in the same boot.
    earlier: Counters | None = None
    # The node's clock minus this machine's, and how far that may be out. None if it was not measured.
    clock_offset_s: float | None = None
    clock_error_s: float = 0.0
    fleet_clock_offset_s: float | None = None
    # The table of kernel messages with the user's own entries. None for the built-in one.
    own_log_table: LogTable | None = None

    @property
    def log_table(self) -> LogTable:
        return self.own_log_table or built_in_table()


class CheckFinding(NamedTuple):
    """A `CheckResult` without what the catalog knows."""

    status: CheckStatus
    summary: str
    expected: str | None = None
    found: str | None = None
    advice: str | None = None
    source: str | None = None
    gpus: tuple[int, ...] = ()


class CheckFault(NamedTuple):
    """One of several things that a check may find wrong."""

    status: CheckStatus
    text: str
    advice: str
    gpus: tuple[int, ...] = ()


def combined(faults: Sequence[CheckFault], expected: str | None, source: str | None = None) -> CheckFinding:
    """Make one finding of several faults. The worst make the summary, and all of them the detail."""
    status = FAIL if any(fault.status is FAIL for fault in faults) else WARN
    worst = [fault for fault in faults if fault.status is status]
    texts = [fault.text for fault in sorted(faults, key=lambda fault: fault.status is not status)]
    only_gpus = all(fault.gpus for fault in worst)
    gpus = tuple(sorted({index for fault in worst for index in fault.gpus})) if only_gpus else ()
    summary = listed([fault.text for fault in worst], MAX_IN_SUMMARY, "; ")
    return CheckFinding(status, summary, expected, listed(texts, MAX_IN_DETAIL, "; "), worst[0].advice, source, gpus)


def with_detail(found: str, finding: CheckFinding) -> str:
    """Add to `found` the faults that the finding's summary had no room for."""
    return found if finding.found == finding.summary else f"{found}: {finding.found}"


def judge_each_gpu(
    node: CheckInput, rule: Callable[[Gpu], Iterable[CheckFault]], fields: Sequence[str], expected: str, lacking: str
) -> CheckFinding:
    """Apply `rule` to each GPU. It reads `fields`, and `lacking` says why no GPU might have any of them."""
    facts = node.facts
    if unseen := no_gpus(facts):
        return unseen
    gpus_by_fault: dict[CheckFault, list[int]] = defaultdict(list)
    for gpu in facts.gpus:
        if not gpu.error:
            for fault in rule(gpu):
                gpus_by_fault[fault].append(gpu.index)
    if gpus_by_fault:
        faults = [
            fault._replace(text=f"{gpu_names(indices)} {fault.text}", gpus=tuple(indices))
            for fault, indices in gpus_by_fault.items()
        ]
        return combined(faults, expected, facts.gpu_source)
    passed = CheckFinding(PASS, expected, expected, expected, source=facts.gpu_source)
    if not any(gpu.error or gpu.unreadable or getattr(gpu, fields[0]) is None for gpu in facts.gpus):
        return passed
    readable = [gpu for gpu in facts.gpus if not gpu.error]
    answered = {gpu.index: gpu.name for gpu in readable if any(getattr(gpu, field) is not None for field in fields)}
    unread = [
        gpu.index
        for gpu in readable
        if any(field in gpu.unreadable for field in fields)
        # What another GPU of its model reports, it should report too.
        or (gpu.index not in answered and gpu.name in answered.values() and not gpu.mig_enabled)
    ]
    if readable and not answered and not unread:
        return CheckFinding(SKIPPED, lacking)
    unread += [gpu.index for gpu in facts.gpus if gpu.error]
    if unread:
        advice = "Run `nvidia-smi -q`, or your vendor's tool, on the node to see why."
        return CheckFinding(UNKNOWN, f"{gpu_names(unread)} could not be read", expected, None, advice, facts.gpu_source)
    return passed


def no_gpus(facts: NodeFacts) -> CheckFinding | None:
    """Give a GPU check's answer for a node that shows no GPU, or None if it shows some."""
    if facts.gpus:
        return None
    if facts.gpu_error:
        advice = "Run the vendor's tool (nvidia-smi, rocm-smi or hl-smi) on the node, as this user, to see why."
        summary = f"the GPUs could not be read: {facts.gpu_error}"
        return CheckFinding(UNKNOWN, summary, None, facts.gpu_error, advice, facts.gpu_source)
    return unreadable("/proc and /sys") if facts.is_blank else CheckFinding(SKIPPED, "no GPU")


def unreadable(what: str) -> CheckFinding:
    """Answer `unknown` because `what` could not be read."""
    advice = "Check that this user can read it, and that CLUSTERCONSOLE_ROOT is right if it is set."
    return CheckFinding(UNKNOWN, f"{what} could not be read", advice=advice)


def recent_events(facts: NodeFacts, hours: float, *kinds: str) -> list[KernelEvent]:
    """Pick the kernel events of these kinds from the last `hours`. One whose time is unknown counts."""
    since = facts.at - 3600 * hours
    return [event for event in facts.kernel_events or () if event.kind in kinds and (event.at or since) >= since]


def excess_growth(
    node: CheckInput,
    key: str,
    counts: Mapping[str, int],
    tolerated_per_hour: Mapping[str, int],
    from_boot: bool = False,
) -> Iterator[tuple[str, int, float]]:
    """Find a device's counters that grew more than is tolerated, each with its growth and the seconds that it took.

    `key` names the device in `Counters`. With `from_boot`, a first reading is compared with zero at the boot.
    """
    facts, earlier = node.facts, node.earlier
    if earlier and key in earlier.ports:
        before, span_s = earlier.ports[key], facts.at - earlier.at
    elif from_boot and facts.uptime_s:
        before, span_s = {}, facts.uptime_s
    else:
        return
    for counter, count in counts.items():
        growth = count - before.get(counter, 0)
        if growth > tolerated_per_hour.get(counter, 0) * max(1, span_s / 3600):
            yield counter, growth, span_s


def from_profile(value: object) -> str:
    """Word an expected value that the profile sets."""
    return f"{value} (from the profile)"


def from_peers(value: object) -> str:
    """Word an expected value that like nodes set."""
    return f"{value} (as its peers have)"


def peers_have(usual: Usual, value: object = None) -> str:
    """Say how many like nodes have the usual value. `value` is that value as it should be shown."""
    return f"{usual.nodes} peers have {usual.value if value is None else value}"


def gpu_names(indices: Iterable[int]) -> str:
    """Name GPUs briefly, as in "GPU 0-3,6"."""
    runs = itertools.groupby(enumerate(sorted(set(indices))), lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    return "GPU " + ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def listed(texts: Sequence[str], most: int = MAX_IN_DETAIL, separator: str = ", ") -> str:
    """Join the first `most` texts, and say how many more there are."""
    shown = list(texts[:most])
    if len(texts) > most:
        shown.append(f"and {len(texts) - most} more")
    return separator.join(shown)


def span_text(seconds: float) -> str:
    """Write a duration in whole seconds, minutes or hours, whichever suits it."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
