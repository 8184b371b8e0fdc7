"""Under `--sync`, a path inside the directory that is sent means the working directory's copy."""

from __future__ import annotations

import os
from dataclasses import replace

from clusterconsole.backends.launch.env.layers import Environment
from clusterconsole.backends.launch.spec.model import LaunchSpec, NodeOverride
from clusterconsole.backends.launch.workspace import synced_name, working_directory
from clusterconsole.backends.rpc.session import NodeSession


async def in_working_directory(
    session: NodeSession, spec: LaunchSpec, settings: NodeOverride, job_id: str
) -> tuple[LaunchSpec, NodeOverride, dict[str, str]]:
    """Give the spec and the settings with the paths that they have on this node, and each script's that differs.

    What git ignores, as it does a virtual environment, has a copy only if --setup made one. Else its path stands.
    """
    directory = working_directory(spec, job_id)
    scripts = [command[0] for command in spec.commands]
    paths = (*scripts, spec.python, settings.python, settings.venv_script, spec.log_dir)
    names = {path: name for path in paths if path and (name := synced_name(spec, path))}
    copies = {path: os.path.normpath(os.path.join(directory, name)) for path, name in names.items()}
    existing = await session.find_paths(list(copies.values())) if copies else ()

    def found(path: str) -> str:
        return copies[path] if copies.get(path) in existing else path

    log_dir = spec.log_dir and copies.get(spec.log_dir, spec.log_dir)
    python, venv_script = settings.python, settings.venv_script
    return (
        replace(spec, cwd=directory, python=found(spec.python), log_dir=log_dir),
        replace(settings, python=python and found(python), venv_script=venv_script and found(venv_script)),
        {script: f"./{names[script]}" for script in scripts if found(script) != script},
    )


def redirect_python_path(environment: Environment, spec: LaunchSpec, directory: str) -> None:
    """Move PYTHONPATH's entries too. On a shared file system the ranks would import the files that are being edited."""
    entries = (environment.get("PYTHONPATH") or "").split(":")
    moved = [_copy_of(entry, spec, directory) or entry for entry in entries]
    if moved != entries:
        environment.set("PYTHONPATH", ":".join(moved), "--sync")


def lead_path_with_copies(environment: Environment, spec: LaunchSpec, directory: str) -> None:
    """For --setup, so that once it has made `.venv`, its `pip` is not that of the `.venv` that is being worked in."""
    entries = (environment.get("PATH") or "").split(":")
    led = []
    for entry in entries:
        if copy := _copy_of(entry, spec, directory):
            led.append(copy)
        led.append(entry)
    if led != entries:
        environment.set("PATH", ":".join(led), "--sync")


def _copy_of(path: str, spec: LaunchSpec, directory: str) -> str | None:
    name = None if f"{path}/".startswith(f"{directory}/") else synced_name(spec, path)
    return os.path.normpath(os.path.join(directory, name)) if name else None
