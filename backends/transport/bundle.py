"""The command that starts an agent, and the bytes that it is sent."""

from __future__ import annotations

import functools
import importlib.util
import shlex
from pathlib import Path

from clusterconsole.backends.agent.loader import STUB, payload
from clusterconsole.backends.transport.target import Target

NO_PYTHON_EXIT_CODE = 127

_PYTHONS = ("python3", "/usr/libexec/platform-python", "python")
_RESOURCES = {"pynvml.py": "pynvml"}


@functools.cache
def agent_payload() -> bytes:
    return payload("serve:main")


def agent_argv(target: Target) -> list[str]:
    """The script for `sh` has no `'`, backslash, `!` or newline, so bash, zsh, fish and tcsh all pass it on alike.

    Its first line of output tells the connector that the login is over.
    """
    script = (
        'echo; for p; do command -v "$p" >/dev/null 2>&1 && '
        f'exec "$p" -I -S -c "{STUB}" {len(agent_payload())} clusterconsole-agent; done; exit {NO_PYTHON_EXIT_CODE}'
    )
    return [*target.wrapper, "sh", "-c", script, "sh", *([target.python] if target.python else _PYTHONS)]


def agent_command(target: Target) -> str:
    return shlex.join(agent_argv(target))


@functools.cache
def resource(name: str) -> bytes:
    """A file that an agent may ask for. Any other name gets nothing."""
    spec = importlib.util.find_spec(_RESOURCES[name]) if name in _RESOURCES else None
    return Path(spec.origin).read_bytes() if spec and spec.origin else b""
