"""`clusterconsole doctor`."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from clusterconsole.console.commands.options import NodeOptions, json_option, node_options
from clusterconsole.console.output import show, show_json, show_table

if TYPE_CHECKING:
    from clusterconsole.backends.transport.doctor import Examination


@click.command("doctor")
@node_options
@json_option
def doctor_command(nodes: NodeOptions, as_json: bool) -> int:
    """Reach every node, and say which step fails and what to do.

    The steps are config, name, route, host key, login, python and agent.
    """
    import asyncio

    from clusterconsole.backends.transport.doctor import examine

    async def run() -> list[Examination]:
        async with nodes.cluster() as cluster:
            return await examine(cluster.pool, cluster.names)

    examinations = asyncio.run(run())
    if as_json:
        show_json({"nodes": [dataclasses.asdict(examination) for examination in examinations]})
    else:
        _show(examinations)
    return int(any(examination.step for examination in examinations))


def _show(examinations: Sequence[Examination]) -> None:
    from clusterconsole.backends.hosts.nodeset import fold

    rows = [(e.name, e.status, e.step, e.transport, e.address, e.via, e.python_version) for e in examinations]
    show_table(("NODE", "STATUS", "FAILED STEP", "TRANSPORT", "ADDRESS", "VIA", "PYTHON"), rows)
    slower: dict[str, list[str]] = defaultdict(list)
    failed: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for examination in examinations:
        if examination.needs_ssh_for:
            slower[examination.needs_ssh_for].append(examination.name)
        if examination.step:
            failed[f"{examination.step}: {examination.error}", examination.advice].append(examination.name)
    for feature, names in slower.items():
        show(f"\n{fold(names)}: through the system's ssh, for {feature}")
    for (problem, advice), names in failed.items():
        show(f"\n{fold(names)}: {problem}", "fail")
        show(f"  {advice or 'For the whole story, run this again with -o LogLevel=DEBUG2.'}")
    show(f"\n{len(examinations) - sum(map(len, failed.values()))} of {len(examinations)} nodes can be used.")
