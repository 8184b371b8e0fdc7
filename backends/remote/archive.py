"""A listing as a tar stream, which is made again for each node and so needs no space."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Collection, Iterator

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.remote.listing import CHUNK_BYTES, FILE, FOLDER, LINK, Entry, Listing

# The files lie under this folder. The mark comes last, and shows that nothing is missing.
FILES = "files"
END_MARK = "complete"

_ADVICE = ", so this node got nothing. --ignore can leave it out"
_TAR_TYPES = {FILE: tarfile.REGTYPE, FOLDER: tarfile.DIRTYPE, LINK: tarfile.SYMTYPE}


class Archive:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        entries = listing.entries
        # A folder must be writable while it is filled, so it gets such a mode last, the innermost first.
        self.late_modes = [
            (name, entry.mode)
            for name, entry in reversed(entries.items())
            if entry.kind == FOLDER and entry.mode & 0o700 != 0o700
        ]
        self._start = _header(FILES, Entry(FOLDER))
        self._headers = {name: _header(f"{FILES}/{name}", entry) for name, entry in entries.items()}
        self._end = _header(END_MARK, Entry(FILE, 0o644)) + bytes(tarfile.RECORDSIZE)
        self.size_bytes = len(self._start) + len(self._end)
        for name, entry in entries.items():
            self.size_bytes += len(self._headers[name]) + entry.size + _padding(entry.size)

    def chunks(self, without: Collection[str] = ()) -> Iterator[bytes]:
        """Give the tar stream piece by piece, less the entries named in `without`."""
        chunk = bytearray(self._start)
        for name, entry in self.listing.entries.items():
            if name in without:
                continue
            for piece in _pieces(self._headers[name], self.listing.path(name), entry):
                chunk += piece
                if len(chunk) >= CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
        yield bytes(chunk) + self._end


def _header(name: str, entry: Entry) -> bytes:
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime = _TAR_TYPES[entry.kind], entry.size, entry.modified
    info.mode = entry.mode | 0o700 if entry.kind == FOLDER else entry.mode
    info.linkname = entry.link_target
    return info.tobuf(tarfile.GNU_FORMAT)


def _padding(size: int) -> int:
    return -size % tarfile.BLOCKSIZE


def _pieces(header: bytes, path: str, entry: Entry) -> Iterator[bytes]:
    yield header
    if not entry.size:
        return
    try:
        with open(path, "rb") as file:
            left = entry.size
            while data := file.read(min(left, CHUNK_BYTES)):
                left -= len(data)
                yield data
            status = os.fstat(file.fileno())
    except FileNotFoundError as error:
        raise ClusterConsoleError(f"{path} was removed while it was being copied{_ADVICE}") from error
    except OSError as error:
        raise ClusterConsoleError(f"cannot read {path}: {error.strerror}") from error
    if left or (status.st_size, status.st_mtime_ns // 10**9) != (entry.size, entry.modified):
        raise ClusterConsoleError(f"{path} changed while it was being copied{_ADVICE}")
    yield bytes(_padding(entry.size))
