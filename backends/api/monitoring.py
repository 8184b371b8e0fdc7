"""Watch the fleet with no screen: check it, keep its history, tell of its faults, and serve its metrics."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import re
from collections.abc import AsyncGenerator

from clusterconsole.backends.api.backend import Backend
from clusterconsole.backends.api.streams import Events
from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.core.text import counted, one_line
from clusterconsole.backends.core.urls import check_webhook_url
from clusterconsole.backends.fleet.changes import NodeChange, NodeChanges
from clusterconsole.backends.hosts.names import quoted
from clusterconsole.backends.hosts.nodeset import fold
from clusterconsole.backends.model.notice import Notice
from clusterconsole.backends.recovery.events import Event, EventKind, slack_block
from clusterconsole.backends.recovery.notifier import Ledger, Notifier

LOOK_INTERVAL_S = 1.0


def monitor(
    backend: Backend, *, listen: str | None = None, notify: str | None = None, on_event: str | None = None
) -> AsyncGenerator[Notice, None]:
    """Watch until the stream is closed, and give what happens. `listen` is `PORT` or `ADDRESS:PORT`."""
    address = None if listen is None else _parse_address(listen)
    if notify is not None:
        try:
            check_webhook_url(notify)
        except InputError as error:
            raise error.at("--notify") from None
    notices: Events[Notice] = Events()
    notifier = Notifier(notify or backend.settings.notify, on_event, Ledger(), lambda text: notices.put(Notice(text)))

    async def watch() -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(notifier.close)
            backend.monitor.start(for_screens=False)
            if address:
                from clusterconsole.backends.fleet.metrics_server import serving

                host = address[0]
                port = stack.enter_context(serving(lambda: backend.monitor.fleet, *address))
                notices.put(Notice(f"Serving http://{f'[{host}]' if ':' in host else host}:{port}/metrics"))
            notices.put(Notice(f"Watching {counted(len(backend.names), 'node')}."))
            changes, troubles, list_change = NodeChanges(), set[str](), None
            while True:
                await asyncio.sleep(LOOK_INTERVAL_S)
                fleet = backend.monitor.fleet
                for trouble in set(fleet.troubles) - troubles:
                    notices.put(Notice(trouble, "warn"))
                troubles = set(fleet.troubles)
                if fleet.list_change and fleet.list_change is not list_change:
                    list_change = fleet.list_change
                    notices.put(Notice(list_change.text))
                for change in changes.find(fleet):
                    notices.put(Notice(_headline(change), "fail" if change.has_failed else None))
                    notifier.send(_event(change))

    return notices.of(watch, backend, None)


def _parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:(?:\[(?P<v6>[^]]+)\]|(?P<host>[^:]+)):)?(?P<port>[0-9]{1,5})", text)
    if not found or int(found["port"]) > 65_535:
        advice = "A bare port listens on loopback. For every address, write 0.0.0.0:PORT or [::]:PORT."
        raise InputError(f"--listen {quoted(text)} is neither PORT nor ADDRESS:PORT", advice)
    return found["v6"] or found["host"] or "127.0.0.1", int(found["port"])


def _headline(change: NodeChange) -> str:
    what = "failed" if change.has_failed else "recovered from"
    return one_line(f"{fold(change.nodes)} {what}: {change.problem}")


def _event(change: NodeChange) -> Event:
    kind = EventKind.NODE_FAILED if change.has_failed else EventKind.NODE_RECOVERED
    nodes = fold(change.nodes)
    digest = hashlib.sha256(f"{nodes} {int(change.since)}".encode()).hexdigest()[:12]
    lines = [_headline(change), *filter(None, [change.advice])]
    title = "Nodes have failed." if change.has_failed else "Nodes are well again."
    variables = {"NODE": nodes, "REASON": one_line(change.problem)}
    return Event(f"{digest}.{kind}", kind, f"{title}\n{slack_block(lines)}", name=nodes, variables=variables)
