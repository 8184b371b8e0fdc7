"""`clusterconsole kill`."""

from __future__ import annotations

import asyncio
import dataclasses
import sys

import click

from clusterconsole.backends.api import processes
from clusterconsole.backends.api.options import NodeOptions
from clusterconsole.backends.core.codec import encode
from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.core.text import one_line
from clusterconsole.backends.model.named_process import NamedProcess
from clusterconsole.console.cli.asking import TerminalAsker
from clusterconsole.console.cli.options import connect, json_option, node_options
from clusterconsole.console.cli.output import note, show, show_json
from clusterconsole.widgets.base import units


@click.command("kill")
@click.argument("node")
@click.argument("pids", nargs=-1, required=True, type=click.IntRange(1, processes.MAX_PID), metavar="PID...")
@click.option("--force", is_flag=True, help="Send SIGKILL, and not SIGTERM.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@node_options
@json_option
def kill_command(nodes: NodeOptions, node: str, pids: tuple[int, ...], force: bool, yes: bool, as_json: bool) -> int:
    """Signal stray processes on a node's GPUs, after saying whose and what they are.

    Exits 1 if you decline, or if one still runs 5 s later, and 2 if one is not there or holds no GPU.
    To end a job of clusterconsole's, use stop.
    """
    if not yes and not sys.stdin.isatty():
        raise InputError("there is no terminal to ask on", "Add --yes to signal the processes without a question.")
    selection = nodes.selection()
    if not selection.listed:
        selection = dataclasses.replace(nodes, nodeset=(node,)).selection()

    async def kill() -> list[processes.KilledProcess] | None:
        async with connect(nodes, selection) as backend:
            named = await processes.describe(backend, node, pids)
            for process in named:
                note(_description(node, process))
            for job in dict.fromkeys(process.job for process in named if process.job):
                note(
                    one_line(f"If job {job} still runs, this makes it fail. `clusterconsole stop {job}` ends it."),
                    "warn",
                )
            if not yes and not await _agrees(force):
                return None
            return await processes.kill(backend, node, named, force=force)

    results = asyncio.run(kill())
    if results is None:
        note("Nothing was signalled.")
        return 1
    if as_json:
        show_json({"processes": encode(results)})
    else:
        still = "it may be stuck in the driver" if force else "--force sends SIGKILL"
        for result in results:
            show(f"{result.pid} has ended." if result.ended else f"{result.pid} still runs; {still}.")
    return 0 if all(result.ended for result in results) else 1


def _description(node: str, process: NamedProcess) -> str:
    job = f", of job {process.job}" if process.job else ""
    age = units.duration(process.age_s)
    return one_line(f"{node} pid {process.pid}: {process.user}'s, started {age} ago{job}: {process.command}")


async def _agrees(force: bool) -> bool:
    answer = await TerminalAsker().secret(f"Send {'SIGKILL' if force else 'SIGTERM'} (yes/no)? ", echo=True)
    return (answer or "").strip().lower() in ("y", "yes")
