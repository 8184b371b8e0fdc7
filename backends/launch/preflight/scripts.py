"""Read the digests of a job's scripts, to tell whether they are alike on every node, and as an earlier attempt had."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from clusterconsole.backends.launch.findings import Finding, on_nodes, warning
from clusterconsole.backends.launch.preflight.candidate import Candidate
from clusterconsole.backends.launch.preflight.readiness import COPY_ADVICE, minorities
from clusterconsole.backends.launch.spec.model import LaunchSpec
from clusterconsole.backends.launch.workspace import synced_name
from clusterconsole.backends.rpc.pool import SessionPool

MOST_SCRIPTS = 8
_SCRIPT_ENDINGS = (".py", ".sh")

# By node and then by path. A node that did not answer is left out.
Digests = Mapping[str, Mapping[str, str]]


async def read_scripts(spec: LaunchSpec, nodes: Sequence[Candidate], pool: SessionPool) -> Digests:
    """Ask the nodes for a digest of each script in the command. Those of a snapshot need no such watch."""
    paths = _script_paths(spec)
    if spec.sync:
        paths = [path for path in paths if path.startswith("/") and path.endswith(_SCRIPT_ENDINGS)]
        paths = [path for path in paths if not synced_name(spec, path)]
    if not paths:
        return {}
    directories = {node.name: node.visit.cwd for node in nodes}
    answers = await pool.each(directories, lambda session: session.digest_files(directories[session.name], paths))
    return {node: digests for node, digests in answers.items() if isinstance(digests, dict)}


def by_script(found: Digests) -> dict[str, dict[str, list[str]]]:
    """Give the nodes that have each digest of each script."""
    scripts: dict[str, dict[str, list[str]]] = {}
    for node, digests in found.items():
        for path, digest in digests.items():
            scripts.setdefault(path, {}).setdefault(digest, []).append(node)
    return scripts


def script_findings(role: LaunchSpec, nodes: Sequence[Candidate], found: Digests) -> Iterator[Finding]:
    """Name the nodes whose copy of one of a role's scripts is not that of most."""
    digests = {node.name: found.get(node.name, {}) for node in nodes if not node.visit.is_unprepared}
    for path in _script_paths(role):
        for _, _, names in minorities({name: own.get(path) for name, own in digests.items()}):
            yield on_nodes(warning("script", f"{path} differs from the other nodes' copy", COPY_ADVICE), names)


def _script_paths(spec: LaunchSpec) -> list[str]:
    paths = []
    for first, *words in spec.commands:
        module = first.replace(".", "/")
        paths += [f"{module}.py", f"{module}/__main__.py"] if spec.module else [first]
        paths += [word for word in words if word.endswith(_SCRIPT_ENDINGS)]
    return list(dict.fromkeys(paths))[:MOST_SCRIPTS]
