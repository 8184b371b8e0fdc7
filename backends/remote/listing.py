"""The local files, folders and links that are to be sent, by the names that they get in the destination."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import math
import os
import re
import stat
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.remote.ignoring import IgnoreRules

CHUNK_BYTES = 256 * 1024
FILE, FOLDER, LINK = "f", "d", "l"
# Where a copy unpacks on a node. On a shared file system it shows here too.
TEMPORARY_FOLDER = re.compile(r"\.clusterconsole-\w{8}")


class Entry(NamedTuple):
    """What is known of a name without reading its content, here or on a node."""

    # As find's %y.
    kind: str
    mode: int = 0
    size: int = 0
    modified: int = 0
    link_target: str = ""


class TooManyEntries(InputError):
    """A listing has passed its limit. `names` are those that it had found by then."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(f"there are more than {len(names) - 1:,} files and folders")
        self.names = names


class Listing:
    def __init__(self, sources: Sequence[str], rules: IgnoreRules | None = None, limit: float = math.inf) -> None:
        """A link that is named is followed. Links inside a folder stay links. As for cp, `src/.` is what src holds."""
        # A folder comes before what it holds.
        self.entries: dict[str, Entry] = {}
        # Each file's inode, and when that last changed. No edit leaves both as they were.
        self.stamps: dict[str, tuple[int, int]] = {}
        # The local path of each name at the top.
        self.sources: dict[str, str] = {}
        # The name and the real path of each folder that was named. The name of `src/.` is "".
        self.folders: list[tuple[str, str]] = []
        # If there is one source and it is a folder's contents, that folder's mode.
        self.contents_mode: int | None = None
        # Sockets, pipes and devices.
        self.skipped: list[str] = []
        # Sources that were named, and that the rules leave out.
        self.ignored_sources: list[str] = []
        self._rules = rules or IgnoreRules()
        self._limit = limit
        self._digests: dict[str, str] = {}
        self._digesting = threading.Lock()
        try:
            for source in sources:
                self._add_source(source, is_alone=len(sources) == 1)
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror}", source=str(error.filename) or "''") from error
        if sources and len(self.ignored_sources) == len(sources):
            raise InputError("every source is ignored, so there is nothing to copy")
        self.files = sum(entry.kind == FILE for entry in self.entries.values())
        # The one source that may take the destination's name.
        self.only_name = next(iter(self.sources), None) if len(sources) == 1 and self.contents_mode is None else None

    def path(self, name: str) -> str:
        """Give an entry's local path."""
        top, slash, rest = name.partition("/")
        return self.sources[top] + slash + rest

    def digest(self, name: str) -> str:
        """Give a file's SHA-256. It is read once, however many nodes' threads ask. Raises OSError."""
        with self._digesting:
            if name not in self._digests:
                digest = hashlib.sha256()
                with open(self.path(name), "rb") as file:
                    while data := file.read(CHUNK_BYTES):
                        digest.update(data)
                self._digests[name] = digest.hexdigest()
            return self._digests[name]

    def spares(self, name: str, is_folder: bool) -> bool:
        """Say whether a name that is not listed must stay on a node: it is ignored, or it exists here after all."""
        for folder_name, folder in self.folders:
            prefix = os.path.join(folder_name, "")
            if name.startswith(prefix):
                inner = name[len(prefix) :]
                if self._rules.ignores(folder, inner, is_folder) or os.path.lexists(os.path.join(folder, inner)):
                    return True
        return False

    def _add_source(self, source: str, is_alone: bool) -> None:
        status = os.stat(source)
        is_folder = stat.S_ISDIR(status.st_mode)
        parent, name = os.path.split(source.rstrip("/"))
        if name in (".", ".."):
            name = ""
            self.contents_mode = stat.S_IMODE(status.st_mode) | 0o700 if is_alone else None
        elif not name or not (is_folder or stat.S_ISREG(status.st_mode)):
            raise InputError("only files, and folders other than /, can be copied", source=source)
        elif self._rules.ignores(os.path.realpath(parent), name, is_folder):
            self.ignored_sources.append(source)
            return
        else:
            self._add(source.rstrip("/"), name, status)
        if is_folder:
            self._add_contents(source, name)

    def _add_contents(self, source: str, name: str) -> None:
        top = os.path.realpath(source)
        self.folders.append((name, top))
        waiting = [""]
        while waiting:
            folder = waiting.pop()
            # Each ends in a slash, or is empty.
            within, here, there = (os.path.join(start, folder, "") for start in ("", source, name))
            for child, status in _children(here, is_source=not folder):
                inner, path = within + child, here + child
                if self._rules.ignores(top, inner, stat.S_ISDIR(status.st_mode)):
                    continue
                self._add(path, there + child, status)
                if stat.S_ISDIR(status.st_mode):
                    waiting.append(inner)

    def _add(self, path: str, name: str, status: os.stat_result) -> None:
        if name in self.sources:
            raise InputError(f"two sources are called {name}, and one would replace the other", source=path)
        if "/" not in name:
            self.sources[name] = path
        mode, modified = stat.S_IMODE(status.st_mode), status.st_mtime_ns // 10**9
        if stat.S_ISDIR(status.st_mode):
            self.entries[name] = Entry(FOLDER, mode, 0, modified)
        elif stat.S_ISLNK(status.st_mode):
            self.entries[name] = Entry(LINK, mode, 0, modified, os.readlink(path))
        elif stat.S_ISREG(status.st_mode):
            if not os.access(path, os.R_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
            self.stamps[name] = status.st_ino, status.st_ctime_ns
            # The copy belongs to whoever logs in, so setuid would mean another user.
            self.entries[name] = Entry(FILE, mode & 0o777, status.st_size, modified)
        else:
            self.skipped.append(path)
        if len(self.entries) > self._limit:
            raise TooManyEntries(list(self.entries))


def _children(folder: str, *, is_source: bool) -> Iterator[tuple[str, os.stat_result]]:
    """What an editor or a running job removes meanwhile is left out, as it would be a moment later."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        # A source that seemed empty would have --delete clear its copies.
        if is_source:
            raise
        return
    for name in sorted(names):
        if not TEMPORARY_FOLDER.fullmatch(name):
            with contextlib.suppress(FileNotFoundError):
                yield name, os.lstat(folder + name)
