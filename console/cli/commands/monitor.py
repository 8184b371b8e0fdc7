"""`clusterconsole monitor`."""

from __future__ import annotations

import contextlib
import time

import click

from clusterconsole.backends.api.monitoring import monitor
from clusterconsole.backends.api.options import NodeOptions
from clusterconsole.console.cli.options import connect, node_options
from clusterconsole.console.cli.signals import Watching


@click.command("monitor")
@click.option("--listen", metavar="[ADDRESS:]PORT", help="Serve Prometheus's /metrics. A bare port means loopback.")
@click.option("--notify", metavar="URL", help="POST each node's failure and recovery there, as Slack accepts it.")
@click.option("--on-event", metavar="CMD", help="Run this here for each of those events.")
@node_options
def monitor_command(nodes: NodeOptions, listen: str | None, notify: str | None, on_event: str | None) -> int:
    """Check the nodes and keep their history as the console does, with no screen, until it is interrupted."""

    async def watch(watching: Watching) -> int:
        async with connect(nodes) as backend:
            notices = monitor(backend, listen=listen, notify=notify, on_event=on_event)
            async with contextlib.aclosing(notices):
                async for notice in notices:
                    watching.printer.message(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {notice.text}")
        return 0

    return Watching.main(watch, as_json=False, paced=True)
