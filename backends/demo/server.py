"""The SSH server of some simulated nodes: it listens on loopback, and admits only the demo's throwaway key."""

from __future__ import annotations

import asyncio
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import asyncssh

from clusterconsole.backends.demo.agents import SeparateAgent, SharedAgent
from clusterconsole.backends.demo.faults import Fault, fault_file
from clusterconsole.backends.demo.hardware import Hardware
from clusterconsole.backends.demo.layout import DemoNode, Layout
from clusterconsole.backends.demo.shell import GREETING, run_command

# In the command that starts an agent, the size of its bundle stands before its label.
_AGENT_COMMAND = re.compile(r"(\d+) clusterconsole-agent\b")


@dataclass(frozen=True, slots=True)
class Credentials:
    host_key: asyncssh.SSHKey
    user_key: asyncssh.SSHKey


def serve(
    layout: Layout, listeners: Mapping[DemoNode, socket.socket], credentials: Credentials, own_processes: bool
) -> None:
    """Answer SSH for these nodes until stdin closes."""
    asyncio.run(_serve(layout, listeners, credentials, own_processes))


async def _serve(
    layout: Layout, listeners: Mapping[DemoNode, socket.socket], credentials: Credentials, own_processes: bool
) -> None:
    nodes = {node.address: Hardware(node, layout.hardware(node.name)) for node in listeners}
    authorized = asyncssh.import_authorized_keys(credentials.user_key.export_public_key().decode())
    for listener in listeners.values():
        # Listeners that share their options share one MaxStartups, and real nodes have one each.
        options = asyncssh.SSHServerConnectionOptions(
            config=None,
            server_factory=lambda: _Server(nodes, own_processes),
            server_host_keys=[credentials.host_key],
            authorized_client_keys=authorized,
            x509_trusted_certs=None,
            gss_host=None,
            agent_forwarding=False,
            encoding=None,
        )
        await asyncssh.listen(sock=listener, options=options)
    ended = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, ended.set)
    await ended.wait()


class _Server(asyncssh.SSHServer):
    def __init__(self, nodes: Mapping[str, Hardware], own_processes: bool) -> None:
        self._nodes = nodes
        self._own_processes = own_processes

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn
        self._hardware = self._nodes[conn.get_extra_info("sockname")[0]]
        if _is_unreachable(self._hardware):
            asyncio.get_running_loop().call_soon(conn.abort)

    def session_requested(self) -> _Session:
        return _Session(self._hardware, self._own_processes)


def _is_unreachable(hardware: Hardware) -> bool:
    return fault_file(hardware.folder, Fault.UNREACHABLE).exists()


class _Session(asyncssh.SSHServerSession[Any]):
    """An agent, one command of the simulated shell, or that shell's prompt."""

    def __init__(self, hardware: Hardware, own_process: bool) -> None:
        self._hardware = hardware
        self._own_process = own_process
        self._loop = asyncio.get_running_loop()
        self._agent: SharedAgent | SeparateAgent | None = None
        self._bundle_bytes = 0
        self._typed = ""

    def connection_made(self, chan: asyncssh.SSHServerChannel[Any]) -> None:
        self._channel = chan

    def shell_requested(self) -> bool:
        # With an encoding, asyncssh echoes and edits the line.
        self._channel.set_encoding("utf-8", "replace")
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def session_started(self) -> None:
        command = self._channel.get_command()
        if command is None:
            self._channel.write(GREETING + self._prompt())
        elif bundle := _AGENT_COMMAND.search(command):
            self._bundle_bytes = int(bundle[1])
            if self._own_process:
                self._agent = SeparateAgent(self._hardware, self._send, self._hang_up)
            else:
                self._agent = SharedAgent(self._hardware, self._send, self._hang_up, crowd=True)
        else:
            code, output, errors = run_command(self._hardware, command)
            self._channel.write(output.encode())
            self._channel.write_stderr(errors.encode())
            self._channel.exit(code or 0)

    def data_received(self, data: Any, datatype: asyncssh.DataType) -> None:
        if _is_unreachable(self._hardware):
            self._channel.get_connection().abort()
        elif self._agent:
            # The bundle is the installed agent's own code, which is loaded here already, with the simulation.
            skipped = min(self._bundle_bytes, len(data))
            self._bundle_bytes -= skipped
            self._agent.feed(data[skipped:])
        elif isinstance(data, str):
            self._answer(data)

    def eof_received(self) -> bool:
        self._channel.exit(0)
        return True

    def soft_eof_received(self) -> None:
        self._channel.exit(0)

    def break_received(self, msec: int) -> bool:
        self._channel.write("\n" + self._prompt())
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        if self._agent:
            self._agent.close()

    def _prompt(self) -> str:
        return f"demo@{self._hardware.node.name} (simulated) $ "

    def _answer(self, typed: str) -> None:
        *lines, self._typed = (self._typed + typed).split("\n")
        for line in lines:
            if line.strip() in ("exit", "logout"):
                self._channel.exit(0)
                return
            _, output, errors = run_command(self._hardware, line)
            self._channel.write(output + errors + self._prompt())

    def _send(self, data: bytes) -> None:
        """Write to the client, from any thread. An agent sends little, so nothing piles up without flow control."""
        self._loop.call_soon_threadsafe(self._write, data)

    def _write(self, data: bytes) -> None:
        if _is_unreachable(self._hardware):
            self._channel.get_connection().abort()
        elif not self._channel.is_closing():
            self._channel.write(data)

    def _hang_up(self) -> None:
        self._loop.call_soon_threadsafe(self._channel.exit, 0)
