"""Give a failed job's verdict to the user's own command, for a chat or pager message."""

from __future__ import annotations

import json

from clusterconsole.backends.cluster.sitecommand import run_hook
from clusterconsole.backends.jobs.diagnosis.verdict import Verdict
from clusterconsole.backends.jobs.record import JobRecord
from clusterconsole.backends.plaintext import one_line, plain


async def report_failure(
    command: str, record: JobRecord, verdict: Verdict, outcome: str, *, restarted: bool
) -> str | None:
    """The verdict travels in variables and on stdin, never in the command. Returns what there is to tell the user."""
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
    stdin = json.dumps(verdict.to_json()).encode() + b"\n"
    run = await run_hook(command, f"job {record.id}", environ, stdin)
    if run.ok:
        return run.output or None
    return f"{run.text}. {one_line(run.output)[-500:]}".rstrip()
