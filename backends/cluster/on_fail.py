"""Give a failed job's verdict to the user's own command, for a chat or pager message."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal

from clusterconsole.backends.jobs.diagnosis.verdict import Verdict
from clusterconsole.backends.jobs.record import JobRecord
from clusterconsole.backends.plaintext import one_line, plain

LIMIT_S = 120.0


async def report_failure(
    command: str, record: JobRecord, verdict: Verdict, outcome: str, *, restarted: bool
) -> str | None:
    """The verdict travels in variables and on stdin, never in the command. Returns what went wrong, if anything."""
    variables = {
        "JOB_ID": record.id,
        "JOB_NAME": record.name,
        "NODE": verdict.node,
        "RANK": verdict.rank,
        "CAUSE": verdict.cause,
        "CLASS": verdict.cause_class,
        "REASON": verdict.summary,
        "VERDICT": "\n".join([*verdict.lines(), outcome]).rstrip(),
        "RESTARTED": int(restarted),
    }
    environ = {
        f"CLUSTERCONSOLE_{name}": "" if value is None else plain(str(value)) for name, value in variables.items()
    }
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_shell(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.STDOUT,
            env={**os.environ, **environ},
            start_new_session=True,
        )
    except OSError as error:
        return f"The --on-fail command did not start: {error.strerror}"
    try:
        output, _ = await asyncio.wait_for(process.communicate(json.dumps(verdict.to_json()).encode() + b"\n"), LIMIT_S)
    except asyncio.TimeoutError:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return f"The --on-fail command was ended after {LIMIT_S:g} s."
    said = one_line(output.decode(errors="replace"))[-500:]
    return f"The --on-fail command exited with {process.returncode}. {said}".rstrip() if process.returncode else None
