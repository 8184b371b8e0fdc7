"""A command's `--help`: its flags in sections, and examples."""

from __future__ import annotations

import click

from clusterconsole.backends.api.options import NodeOptions
from clusterconsole.backends.launch.spec.sections import LAUNCH_SECTIONS

_OTHER = "Options"
_NODES = ("hostfile", "nodeset", "include", "exclude", "num_nodes", "num_gpus", "exclusions")
# The parameters of each section, for the commands that have too many for one list.
_SECTIONS = {
    "launch": LAUNCH_SECTIONS,
    "deepspeed": LAUNCH_SECTIONS,
    "relaunch": {"The next attempt": "exclude_blamed force", **LAUNCH_SECTIONS},
}

# What each does, and what follows `clusterconsole COMMAND`.
EXAMPLES = {
    "hosts": {"Open the console": "hosts.txt", "Print two nodes once, for a script": "-w 'gpu[01-02]' --json"},
    "demo": {"See how 200 nodes look": "--nodes 200"},
    "nodes": {"Give DeepSpeed the nodes that are not excluded": "-H hosts --num-gpus 8"},
    "check": {
        "Find the bad nodes": "-H hosts",
        "Load an idle node's GPUs for five minutes": "-w gpu07 --burn-in 300",
    },
    "monitor": {"Serve Prometheus on loopback": "-H hosts --listen 9550"},
    "exclude": {
        "Keep a node out for a day": "gpu07 --reason 'Xid 79' --for 24h",
        "Keep two of its GPUs out": "gpu07:0,2 --reason 'ECC errors'",
    },
    "include": {"Use a repaired node again": "gpu07"},
    "exclusions": {"List a team's exclusions with your own": "--exclusions /shared/exclusions.yaml"},
    "history": {"Rank the nodes by their failures of the last week": "--since 7d", "Show one node's": "gpu07"},
    "exec": {"Compare the nodes' kernels": "-b -- uname -r"},
    "copy": {"Send this folder, less what git ignores": "--gitignore . work/"},
    "fetch": {"Collect each node's traces in ./traces/NODE/": "'run/*.trace' traces"},
    "launch": {
        "See what would run": "--dry-run --num-nodes 8 train.py",
        "Send this directory, and run in it": "--sync --setup 'uv sync --locked' --python .venv/bin/python train.py",
        "Train on 8 nodes, and restart on the rest": "--num-nodes 8 --max-restarts 3 train.py --lr 3e-4",
    },
    "deepspeed": {"Run an existing command line": "--hostfile hosts train.py --deepspeed_config ds.json"},
    "jobs": {"List the jobs on some nodes": "-w 'gpu[01-16]'", "See whose jobs use the GPUs": "--all"},
    "logs": {"Follow rank 0 of the latest job": "-f --rank 0", "Search a job": "train --grep 'nan|inf' --attempt all"},
    "attach": {"Pick a job up after the terminal closed": "train"},
    "stop": {"Stop a job by its name": "train"},
    "why": {"Explain the latest job": "", "Explain any launcher's log": "--file slurm-1234.out"},
    "report": {"See where the latest job's time went": "", "Make a page with charts": "train --output night.html"},
    "stacks": {"See where a job's ranks are": "train"},
    "relaunch": {
        "Resume without the nodes that were at fault": "train --exclude-blamed",
        "Resume with this directory's code, and other arguments": "train --sync -- --lr 1e-4",
    },
    "kill": {"End a process that still holds a GPU": "gpu07 41872"},
    "prune": {"See what would be deleted": "--older-than 30d --dry-run"},
    "doctor": {"Find out why a node cannot be reached": "-w gpu07"},
}


def sections(context: click.Context) -> dict[str, list[tuple[str, str]]]:
    """Give the command's flags and their help under titles: its own first, and those about nodes last."""
    own = _SECTIONS.get(context.command.name or "", {})
    titles = {name: title for title, names in own.items() for name in names.split()}
    for name in NodeOptions.__dataclass_fields__:
        titles[name] = "Which nodes" if name in _NODES else "Reaching the nodes"
    found: dict[str, list[tuple[str, str]]] = {
        title: [] for title in (*own, _OTHER, "Which nodes", "Reaching the nodes")
    }
    for parameter in context.command.get_params(context):
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            found[titles.get(parameter.name or "", _OTHER)].append(record)
    return {title: records for title, records in found.items() if records}


def example_lines(command: str) -> list[str]:
    """Give a command's examples as lines of a shell script."""
    lines = []
    for purpose, arguments in EXAMPLES[command].items():
        lines += [f"# {purpose}", f"clusterconsole {command} {arguments}".rstrip()]
    return lines


def help_text(context: click.Context) -> str:
    """Write the whole of a command's `--help`."""
    formatter = context.make_formatter()
    context.command.format_usage(context, formatter)
    context.command.format_help_text(context, formatter)
    with formatter.section("Examples"):
        for line in example_lines(context.command.name or ""):
            formatter.write(f"  {line}\n")
    for title, records in sections(context).items():
        with formatter.section(title):
            formatter.write_dl(records)
    return formatter.getvalue().rstrip("\n")
