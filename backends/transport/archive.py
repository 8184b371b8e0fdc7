"""Local files and folders as a tar stream, which is made again for each node and so needs no space."""

from __future__ import annotations

import os
import stat
import tarfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clusterconsole.backends.errors import ClusterConsoleError, InputError

CHUNK_BYTES = 256 * 1024
# The files lie under this folder. The mark comes last, and shows that nothing is missing.
FILES = "files"
END_MARK = "complete"


class _Member(NamedTuple):
    header: bytes
    path: str = ""
    size: int = 0
    modified: int = 0


class Archive:
    def __init__(self, sources: Sequence[str]) -> None:
        """A link that is named is followed. Links inside a folder stay links."""
        self.names: list[str] = []
        self.is_one_folder = len(sources) == 1 and os.path.isdir(sources[0])
        self.files = 0
        # Sockets, pipes and devices.
        self.skipped: list[str] = []
        # A folder must be writable while it is filled, so it gets such a mode last. Paths start with one of `names`.
        self.late_modes: list[tuple[str, int]] = []
        self._members: list[_Member] = []
        try:
            for source in sources:
                self._add_source(source)
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror}", source=str(error.filename) or "''") from error
        self._members.append(_Member(_header(tarfile.TarInfo(END_MARK)) + bytes(tarfile.RECORDSIZE)))
        self.size_bytes = sum(len(member.header) + member.size + _padding(member.size) for member in self._members)

    def chunks(self) -> Iterator[bytes]:
        chunk = bytearray()
        for member in self._members:
            for piece in _pieces(member):
                chunk += piece
                if len(chunk) >= CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
        yield bytes(chunk)

    def _add_source(self, source: str) -> None:
        status, name = os.stat(source), os.path.basename(os.path.abspath(source))
        if not name or not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise InputError("only files, and folders other than /, can be copied", source=source)
        if name in self.names:
            raise InputError(f"two sources are called {name}, and one would replace the other", source=source)
        self.names.append(name)
        waiting = [(source, name, status)]
        while waiting:
            path, name, status = waiting.pop()
            self._add(path, name, status)
            if stat.S_ISDIR(status.st_mode):
                for child in sorted(os.listdir(path), reverse=True):
                    waiting.append((inner := os.path.join(path, child), f"{name}/{child}", os.lstat(inner)))

    def _add(self, path: str, name: str, status: os.stat_result) -> None:
        info = tarfile.TarInfo(f"{FILES}/{name}")
        info.mode, info.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            if info.mode & 0o700 != 0o700:
                self.late_modes.insert(0, (name, info.mode))
            info.type, info.mode = tarfile.DIRTYPE, info.mode | 0o700
        elif stat.S_ISLNK(status.st_mode):
            info.type, info.linkname = tarfile.SYMTYPE, os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            os.close(os.open(path, os.O_RDONLY))
            # The copy belongs to whoever logs in, so setuid would mean another user.
            info.size, info.mode = status.st_size, info.mode & 0o777
            self.files += 1
        else:
            self.skipped.append(path)
            return
        self._members.append(_Member(_header(info), path, info.size, int(status.st_mtime)))


def _header(info: tarfile.TarInfo) -> bytes:
    return info.tobuf(tarfile.GNU_FORMAT)


def _padding(size: int) -> int:
    return -size % tarfile.BLOCKSIZE


def _pieces(member: _Member) -> Iterator[bytes]:
    yield member.header
    if not member.size:
        return
    try:
        with open(member.path, "rb") as file:
            left = member.size
            while data := file.read(min(left, CHUNK_BYTES)):
                left -= len(data)
                yield data
            status = os.fstat(file.fileno())
    except OSError as error:
        raise ClusterConsoleError(f"cannot read {member.path}: {error.strerror}") from error
    if left or (status.st_size, int(status.st_mtime)) != (member.size, member.modified):
        raise ClusterConsoleError(f"{member.path} changed while it was being copied")
    yield bytes(_padding(member.size))
