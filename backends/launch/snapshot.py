"""The directory of a launch with `--sync`, as git sees it."""

from __future__ import annotations

import heapq
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator, Mapping

from clusterconsole.backends.agent.environ import from_path
from clusterconsole.backends.agent.workspace import objects
from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.core.text import counted, one_line, size_text
from clusterconsole.backends.launch.launchers.command import script_behind
from clusterconsole.backends.launch.signature_cache import SignatureCache
from clusterconsole.backends.launch.spec.model import DEFAULT_SYNC_TO, LaunchSpec
from clusterconsole.backends.launch.workspace import Snapshot, synced_name
from clusterconsole.backends.remote.ignoring import IgnoreRules
from clusterconsole.backends.remote.listing import FOLDER, LINK, Entry, Listing, TooManyEntries

MAX_BYTES = 256 * 1024 * 1024
MAX_ENTRIES = 100_000
NAMED_FILES = 5

_LEAVE_OUT = "Leave them out with .gitignore or --sync-ignore. `clusterconsole copy` sends data of any size."


class _Contents(Mapping[str, bytes]):
    """A file whose signature was known is read only if some node lacks it."""

    def __init__(self) -> None:
        self._read: dict[str, bytes] = {}
        # The path and the offset of each other piece.
        self._places: dict[str, tuple[str, int]] = {}

    def add(self, content: bytes) -> str:
        name = objects.name_of(content)
        self._read[name] = content
        return name

    def add_unread(self, path: str, signature: str) -> None:
        for number, name in enumerate(objects.piece_names(signature)):
            self._places[name] = path, number * objects.PIECE_BYTES

    def __getitem__(self, name: str) -> bytes:
        if name in self._read:
            return self._read[name]
        path, offset = self._places[name]
        content = _read(path, offset, objects.PIECE_BYTES)
        if objects.name_of(content) != name:
            raise InputError(f"{path} changed while it was being sent")
        return content

    def __contains__(self, name: object) -> bool:
        return name in self._read or name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._read.keys() | self._places.keys())

    def __len__(self) -> int:
        return len(self._read.keys() | self._places.keys())


def list_files(spec: LaunchSpec) -> dict[str, Entry]:
    """List the files and links to send, by name. Raises InputError if they are too many, or lack the script."""
    return _list(spec)[0]


def _list(spec: LaunchSpec) -> tuple[dict[str, Entry], dict[str, tuple[int, int]]]:
    source = os.path.expanduser(spec.cwd)
    if not os.path.isdir(source):
        advice = "With --sync, --cwd names the directory to send, and --sync-to says where it goes."
        raise InputError(f"there is no directory {spec.cwd} on this machine", advice)
    globs = list(spec.sync_ignore)
    # On a shared file system, the working directories of earlier jobs may lie inside.
    if (inside := synced_name(spec, spec.sync_to or DEFAULT_SYNC_TO)) == ".":
        raise InputError("--sync-to is the directory that is sent", "Name a folder of its own.")
    if inside:
        globs.append("/" + re.sub(r"([^\w/])", r"\\\1", inside))
    try:
        listing = Listing([os.path.join(source, ".")], IgnoreRules(globs, gitignore=True), MAX_ENTRIES)
    except TooManyEntries as error:
        counts = Counter(name.partition("/")[0] for name in error.names).most_common(NAMED_FILES)
        rows = "".join(f"\n  {count:>9,}  {one_line(name)}" for name, count in counts)
        message = f"--sync sends at most {MAX_ENTRIES:,} files and folders, and {spec.cwd} has more. So far:{rows}"
        raise InputError(message, _LEAVE_OUT) from None
    files = {name: entry for name, entry in listing.entries.items() if entry.kind != FOLDER}
    # A home has no .gitignore to keep the user's keys on this machine.
    if (keys := synced_name(spec, "~/.ssh")) and any(name.startswith(f"{keys}/") for name in files):
        advice = "Launch from your project's own folder, or add --sync-ignore .ssh."
        raise InputError(f"--sync would send ~/.ssh, which lies in {spec.cwd}", advice)
    if (size := sum(entry.size for entry in files.values())) > MAX_BYTES:
        largest = heapq.nlargest(NAMED_FILES, files, key=lambda name: files[name].size)
        rows = "".join(f"\n  {size_text(files[name].size):>10}  {one_line(name)}" for name in largest)
        message = (
            f"--sync sends at most {MAX_BYTES >> 20} MiB, and {spec.cwd} has {size_text(size)}. The largest files:"
        )
        raise InputError(message + rows, _LEAVE_OUT)
    for role in spec.roles or (None,):
        for script in _scripts(spec.of_role(role)):
            _refuse_without_script(spec, script, listing)
    return files, listing.stamps


def describe(spec: LaunchSpec) -> str:
    """Say what would be sent. Raises as `list_files` does."""
    files = list_files(spec)
    return f"{counted(len(files), 'file')} ({size_text(sum(entry.size for entry in files.values()))}) of {spec.cwd}"


def take_snapshot(spec: LaunchSpec) -> Snapshot:
    """Take the files as they are now. Raises as `list_files` does."""
    source, contents, files = os.path.expanduser(spec.cwd), _Contents(), {}
    known = SignatureCache(source)
    entries, stamps = _list(spec)
    for name, entry in entries.items():
        path = f"{source}/{name}"
        signature: str | None
        if entry.kind == LINK:
            signature = objects.signature(objects.LINK, os.fsencode(entry.link_target), contents.add)
        elif signature := known.get(name, stamps[name]):
            contents.add_unread(path, signature)
        else:
            kind = objects.EXECUTABLE if entry.mode & stat.S_IXUSR else objects.FILE
            if not entry.mode & (stat.S_IRGRP | stat.S_IROTH):
                kind = kind.upper()
            signature = objects.signature(kind, _read(path), contents.add)
            known.put(name, stamps[name], signature)
        files[name if name.isascii() else from_path(name)] = signature
    known.save(entries)
    return Snapshot(objects.add_index(files, contents.add), contents)


def _read(path: str, offset: int = 0, size: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", source=path) from error


def _scripts(spec: LaunchSpec) -> Iterator[str]:
    if spec.command and not spec.module and (spec.runs_python or "/" in spec.command[0]):
        yield spec.command[0]
    if script := script_behind(spec.command, spec.module):
        yield script


def _refuse_without_script(spec: LaunchSpec, script: str, listing: Listing) -> None:
    """A setup command may make the script, and a link may lead to it."""
    name = synced_name(spec, script) or os.path.normpath(script)
    if spec.setup or os.path.isabs(name):
        return
    parts = name.split("/")
    ways = [listing.entries.get("/".join(parts[:count])) for count in range(1, len(parts) + 1)]
    if name == "." or ways[-1] or any(entry and entry.kind == LINK for entry in ways):
        return
    if parts[0] == "..":
        raise InputError(f"{script} lies outside {spec.cwd}, which --sync sends", "Launch from a folder above it.")
    if not os.path.lexists(os.path.join(os.path.expanduser(spec.cwd), name)):
        raise InputError(f"there is no {script} in {spec.cwd}, which --sync sends")
    # Such as a virtual environment's program, which the nodes may have at that very path.
    if not os.path.isabs(script):
        advice = f"See {'--sync-ignore, and ' if spec.sync_ignore else ''}`git check-ignore -v {script}`."
        raise InputError(f"{script} is ignored, so --sync would not send it", advice)
