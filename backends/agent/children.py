"""Run another entry point of the bundle in a Python of its own."""

import subprocess
import sys
from typing import Any

from .environ import environment_bytes
from .loader import STUB, child_payload


def start_python(entry: str, label: str, environ: "dict[str, str]", **options: Any) -> "subprocess.Popen[bytes]":
    """Start "module:function". It reads on from `sys.stdin.buffer`; `label` only tells `ps` readers what it is."""
    code = child_payload(entry)
    argv = [sys.executable, "-I", "-S", "-c", STUB, str(len(code)), label]
    child: "subprocess.Popen[bytes]" = subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment_bytes(environ), **options
    )
    assert child.stdin is not None
    child.stdin.write(code)
    child.stdin.flush()
    return child
