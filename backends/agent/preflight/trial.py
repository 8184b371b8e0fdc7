"""Try the job's directory, interpreter and script, in the environment that its ranks will have."""

import contextlib
import json
import os
import shutil
from typing import Mapping, Sequence

from .. import protocol
from ..environ import from_path, to_path, to_text
from ..probes.programs import Programs
from ..request import Request, implements

PYTHON_LIMIT_S = 60.0
_MARKER = "clusterconsole-trial:"

# It runs in the job's Python, and imports no package: a parent package may import torch, which takes seconds.
_PROBE = r"""
import sys
first = sys.path.pop(0) if sys.path[0] == "" else None
import importlib.machinery, importlib.util, json, os, re
if first is not None and sys.argv[2]:
    sys.path.insert(0, os.getcwd())

def find(name):
    top, *rest = name.split(".")
    spec = importlib.util.find_spec(top)
    for part in rest:
        folders = list(spec and spec.submodule_search_locations or ())
        spec = importlib.machinery.PathFinder.find_spec(part, folders) or next(
            (importlib.machinery.ModuleSpec(part, None, is_package=True)
             for folder in folders if os.path.isdir(os.path.join(folder, part))), None)
    return spec

def exists(name):
    try:
        return find(name) is not None
    except (ImportError, ValueError):
        return False

def torch_version():
    try:
        with open(os.path.join(os.path.dirname(find("torch").origin), "version.py")) as file:
            return re.search(r"__version__ = .([^'\"]+)", file.read()).group(1)
    except (AttributeError, OSError, TypeError):
        return None

print("\n" + sys.argv[1] + json.dumps({
    "version": ".".join(map(str, sys.version_info[:3])), "has_module": exists(sys.argv[2]) if sys.argv[2] else None,
    "has_torch": exists("torch"), "torch_version": torch_version(), "has_deepspeed": exists("deepspeed")}))
"""


@implements(protocol.try_command)
def try_command(
    request: Request,
    cwd: str,
    env: "Mapping[str, str]",
    unset: "Sequence[str]",
    python: "str | None",
    kind: "protocol.TargetKind",
    target: str,
    script: "str | None",
    log_dir: "str | None",
) -> "protocol.CommandTrial":
    """Find what would keep the command from starting. Each error reads on from its subject.

    `script` is what the target, an interpreter or a launcher, is to run.
    """
    found: "protocol.CommandTrial" = {
        "cwd_error": None,
        "python": None,
        "python_error": None,
        "target_error": None,
        "target_is_missing": False,
        "script_error": None,
        "only_in_cwd": False,
        "has_ninja": False,
        "log_dir_error": None,
    }
    environ = {name: value for name, value in request.agent.environ.items() if name not in unset}
    environ.update(env)
    folder = to_path(cwd)
    if not os.path.isdir(folder) or not os.access(folder, os.X_OK):
        found["cwd_error"] = "cannot be entered" if os.path.exists(folder) else "does not exist"
        return found
    search = ":".join(os.path.join(folder, entry) for entry in to_path(environ.get("PATH", os.defpath)).split(":"))
    if python:
        path = _locate(to_path(python), folder, search)
        if path:
            module = target if kind == "module" else ""
            found["python"], found["python_error"] = _try_python(request.shared(Programs), environ, cwd, path, module)
        else:
            found["python_error"] = "does not exist" if "/" in python else "is not on the PATH"
    if found["python"] and found["python"]["has_deepspeed"]:
        # In the job's directory, since that decides what a version manager's shim runs.
        ninja = ["/bin/sh", "-c", 'cd -- "$0" && exec ninja --version', cwd]
        found["has_ninja"] = request.shared(Programs).works(ninja, environ)
    if kind == "script":
        path = os.path.join(folder, to_path(target))
        found["target_error"], found["target_is_missing"] = _why_no_script(path), not os.path.exists(path)
    elif kind == "program":
        _try_program(found, to_path(target), folder, search)
    if script:
        found["script_error"] = _why_no_script(os.path.join(folder, to_path(script)))
    if log_dir:
        found["log_dir_error"] = _why_unwritable(to_path(log_dir))
    return found


def _locate(program: str, folder: str, search: str) -> "str | None":
    if "/" not in program:
        return shutil.which(program, path=search)
    path = os.path.join(folder, program)
    return path if os.path.exists(path) else None


def _try_python(
    programs: Programs, environ: "dict[str, str]", cwd: str, path: str, module: str
) -> "tuple[protocol.Interpreter | None, str | None]":
    """Return what the interpreter says of itself, or else why it does not run."""
    probe = [from_path(path), "-c", _PROBE, _MARKER, module]
    ran = programs.run(["/bin/sh", "-c", 'cd -- "$0" && exec "$@"', cwd, *probe], PYTHON_LIMIT_S, environ)
    if ran.exit_code is None:
        return None, f"did not start within {PYTHON_LIMIT_S:g} s"
    with contextlib.suppress(ValueError):
        return json.loads(ran.stdout.partition(_MARKER)[2].partition("\n")[0]), None
    lines = ran.stderr.strip().splitlines() or [f"it ended with code {ran.exit_code}"]
    said = next((line for line in lines if line.startswith("Fatal Python error")), lines[-1])
    return None, f"does not run as Python 3: {said}"


def _why_no_script(path: str) -> "str | None":
    if not os.path.exists(path):
        return "does not exist"
    if os.path.isdir(path):
        return None if os.path.exists(os.path.join(path, "__main__.py")) else "is a folder"
    if not os.path.isfile(path):
        return "is not a file"
    try:
        with open(path, "rb") as file:
            file.read(1)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return None


def _try_program(found: "protocol.CommandTrial", program: str, folder: str, search: str) -> None:
    on_path = _locate(program, folder, search)
    path = on_path or _locate("./" + program, folder, search)
    if not path:
        found["target_error"] = "does not exist" if "/" in program else "is neither on the PATH nor in the directory"
        found["target_is_missing"] = True
    elif not os.path.isfile(path) or not os.access(path, os.X_OK):
        found["target_error"] = "is not executable"
    else:
        start = b"\x7fELF"
        # A binary may be executable without being readable.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            start = file.readline(256)
        found["target_error"], found["only_in_cwd"] = _why_kernel_refuses(start, folder), not on_path


def _why_kernel_refuses(first_line: bytes, folder: str) -> "str | None":
    if not first_line.startswith(b"#!"):
        return None if first_line.startswith(b"\x7fELF") else "does not start with a #! line"
    if first_line.endswith(b"\r\n"):
        return "has Windows line ends"
    interpreter = (first_line[2:].split() or [b""])[0]
    if not os.path.isfile(os.path.join(folder, os.fsdecode(interpreter))):
        return f"needs {to_text(interpreter)}, which does not exist"
    return None


def _why_unwritable(folder: str) -> "str | None":
    # On a node without HOME, `~/logs` stays relative, and the supervisor works in the root.
    folder = os.path.join("/", folder)
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    if not os.path.isdir(folder):
        return f"{folder} is not a folder"
    return None if os.access(folder, os.W_OK | os.X_OK) else f"{folder} is not writable"
