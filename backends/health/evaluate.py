"""Run the checks on one node's facts, and sum them up."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from clusterconsole.backends.health.catalog import CHECKS
from clusterconsole.backends.health.checks.base import CheckFinding, CheckInput
from clusterconsole.backends.health.checks.own import own_check
from clusterconsole.backends.health.result import CheckResult, CheckStatus, NodeStatus
from clusterconsole.backends.model.facts import NodeFacts

_TURNED_OFF = CheckFinding(CheckStatus.SKIPPED, "turned off in the profile")


def run_checks(node: CheckInput) -> list[CheckResult]:
    """Judge one node by every passive check, then by the user's own. It asks the node nothing."""
    turned_off = node.profile.skip
    results = []
    for check in CHECKS:
        if check.judge:
            finding = _TURNED_OFF if check.id in turned_off else check.judge(node)
            results.append(_result(check.id, finding, check.source))
    outcomes = {outcome.id: outcome for outcome in node.facts.commands}
    for own in node.profile.commands:
        finding = _TURNED_OFF if own.id in turned_off else own_check(own, outcomes.get(own.id))
        results.append(_result(own.id, finding))
    return results


def node_status(facts: NodeFacts, checks: Sequence[CheckResult]) -> NodeStatus:
    """Sum a node's checks up. An unknown check makes the node unknown only if its hardware went unread."""
    statuses = {check.status for check in checks}
    if CheckStatus.FAIL in statuses:
        return NodeStatus.FAIL
    unread = facts.gpu_error or facts.ib_error or facts.is_blank or any(port.state is None for port in facts.ib)
    # Without its fabric manager, CUDA does not start at all.
    unseen_manager = any(check.id == "fabric_manager" and check.status is CheckStatus.UNKNOWN for check in checks)
    if CheckStatus.UNKNOWN in statuses and (unread or unseen_manager):
        return NodeStatus.UNKNOWN
    return NodeStatus.WARN if CheckStatus.WARN in statuses else NodeStatus.PASS


# Most findings are the same on every node and at every check, so they can be one object.
@functools.lru_cache(maxsize=1024)
def _result(check_id: str, finding: CheckFinding, source: str | None = None) -> CheckResult:
    status, summary, expected, found, advice, own_source, gpus = finding
    return CheckResult(check_id, status, summary, expected, found, own_source or source, advice, gpus)
