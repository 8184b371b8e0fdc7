"""Compare a listing with a folder on a node: what is equal there, and what is there alone. It needs no Python."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from clusterconsole.backends.remote.dialogue import SAYS, STALL_LIMIT_S, Dialogue
from clusterconsole.backends.remote.listing import FILE, FOLDER, LINK, TEMPORARY_FOLDER, Entry, Listing
from clusterconsole.backends.transport.target import NodeError

# sha256sum prints nothing while it reads, so the time that it is given grows with the files.
SLOWEST_READ_BYTES_PER_S = 2 * 1024 * 1024
TOOLS = "GNU find, xargs, head and sha256sum"

# `answer_requests FOLDER WORK` serves a Comparison, and `delete_noted FOLDER WORK` removes what that told it to.
# A request is a line with its name and size, and then paths that end in NUL. What cannot be read is not in the answer.
FUNCTIONS = rf"""
each() {{ head -c "$size" | {{ xargs -0 -r sh -c "$1" sh 2>/dev/null; cat >/dev/null; }}; }}
answer_requests() (
  cd -P "$1" || exit 1
  export fields='%p\0%y %m %s %T@ %l\0'
  if [ "$(find /dev/null -printf x | head -c 1 | xargs -0 -r echo)" = x ] && sha256sum </dev/null >/dev/null
  then echo {SAYS} compares; else echo {SAYS} cannot; fi 2>/dev/null
  while read -r request size; do
    case $request in
      describe) each 'find "$@" -maxdepth 0 -printf "$fields"' ;;
      list) each 'find "$@" -mindepth 1 -maxdepth 1 -printf "$fields"' ;;
      digest) each 'sha256sum "$@"' ;;
      above-home) each 'home=$(cd -P && pwd)/; for path; do
        real=$(cd -P "$path" && pwd) && case $home in "${{real%/}}"/*) echo "$real" ;; esac; done' ;;
      stale-files|stale-folders) head -c "$size" >"$2/$request" || exit 1 ;;
      *) exit 0 ;;
    esac
    printf '\0/end\0\n'
  done
  exit 1
)
delete_noted() (
  [ -e "$2/stale-files" ] || exit 0
  cd -P "$1" && xargs -0 -r rm -f <"$2/stale-files" || exit 1
  xargs -0 -r rmdir <"$2/stale-folders" 2>/dev/null ||
    xargs -0 -r sh -c 'for path; do rmdir "$path" || [ ! -d "$path" ] || exit 1; done' sh <"$2/stale-folders"
)
"""

# No field of an answer starts with a slash. srun passes output on only at the end of a line.
_END = b"\0/end\0\n"
_ENTRY = re.compile(r"(\./[^\0]*)\0(\w) ([0-7]{1,6}) ([0-9]{1,20}) (-?[0-9]{1,20})\S* ([^\0]*)")
_DIGEST = re.compile(r"^\\?([0-9a-f]{64}) [ *](.*)$", re.MULTILINE)


class Comparison:
    """Our end of `answer_requests`. Names are the listing's. Its methods raise NodeError."""

    def __init__(self, dialogue: Dialogue, listing: Listing, renamed: Mapping[str, str]) -> None:
        """`renamed` has the sources that go by another name on the node."""
        # Whether the node has the tools.
        self.is_possible = False
        self._dialogue = dialogue
        self._listing = listing
        self._renamed = renamed

    async def begin(self) -> None:
        """Learn `is_possible`."""
        self.is_possible = await self._dialogue.answer() == "compares"

    def end(self) -> None:
        """Let the node's script go on."""
        self._dialogue.pipe.write(b"end\n")

    async def equal(self, names: Sequence[str]) -> set[str]:
        """Find the entries that need not be sent. A folder is one if it exists and all that it holds is equal."""
        if not self.is_possible:
            return set()
        ours = self._listing.entries
        theirs = _entries(await self._ask("describe", map(self._path, names)))
        alike = [name for name in names if _look_alike(ours[name], theirs.get(self._path(name)))]
        equal = {name for name in alike if not ours[name].size}
        equal |= await self._with_equal_content([name for name in alike if ours[name].size])
        for name in reversed(names):
            if name not in equal:
                equal.discard(os.path.dirname(name))
        return equal

    async def stale(self) -> dict[str, Entry]:
        """Find what the copied folders hold on the node alone, a folder before its contents. No link is followed.

        What is ignored is never among them, and neither is a folder that holds some.
        """
        folders = list(dict.fromkeys(name for name, _ in self._listing.folders))
        await self._check_deletable(folders)
        stale: dict[str, Entry] = {}
        kept: list[str] = []
        while folders:
            found = await self._contents(folders)
            folders = []
            spared = await asyncio.to_thread(self._spared, found)
            kept += spared
            for name, entry in found.items():
                if name in spared:
                    continue
                ours = self._listing.entries.get(name)
                if not ours:
                    stale[name] = entry
                if entry.kind == FOLDER and (not ours or ours.kind == FOLDER):
                    folders.append(name)
        for name in kept:
            while stale.pop(os.path.dirname(name), None):
                name = os.path.dirname(name)
        return stale

    async def note_for_deletion(self, stale: Mapping[str, Entry]) -> None:
        """Tell the node what `delete_noted` is to remove."""
        innermost_first = sorted(stale, reverse=True)
        await self._ask("stale-folders", (self._path(name) for name in innermost_first if stale[name].kind == FOLDER))
        await self._ask("stale-files", (self._path(name) for name in stale if stale[name].kind != FOLDER))

    def _spared(self, found: Mapping[str, Entry]) -> set[str]:
        """A temporary folder may be another node's, at work in the same file system."""
        return {
            name
            for name in found.keys() - self._listing.entries.keys()
            if TEMPORARY_FOLDER.fullmatch(os.path.basename(name))
            or self._listing.spares(name, found[name].kind == FOLDER)
        }

    async def _check_deletable(self, folders: Sequence[str]) -> None:
        if not folders:
            return
        if not self.is_possible:
            raise NodeError(self._dialogue.node, f"--delete needs {TOOLS} on the node, so nothing was copied")
        if found := (await self._ask("above-home", map(self._path, folders))).strip():
            reason = f"--delete would act on the whole home folder, in {found}, so nothing was copied"
            raise NodeError(self._dialogue.node, reason, "Copy into a folder of its own.")

    async def _contents(self, folders: Sequence[str]) -> dict[str, Entry]:
        by_path = {self._path(name).rstrip("/"): name for name in folders}
        contents = {}
        for path, entry in _entries(await self._ask("list", (f"{path}/" for path in by_path))).items():
            parent, child = os.path.split(path)
            if parent in by_path and child not in ("", ".", ".."):
                contents[os.path.join(by_path[parent], child)] = entry
        return contents

    async def _with_equal_content(self, names: Sequence[str]) -> set[str]:
        size = sum(self._listing.entries[name].size for name in names)
        answer = await self._ask("digest", map(self._path, names), STALL_LIMIT_S + size // SLOWEST_READ_BYTES_PER_S)
        theirs = {path: digest for digest, path in _DIGEST.findall(answer)}

        def is_equal(name: str) -> bool:
            escaped = self._path(name).replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
            try:
                return theirs.get(escaped) == self._listing.digest(name)
            except OSError:
                # Sending it will name the error.
                return False

        return await asyncio.to_thread(lambda: set(filter(is_equal, names)))

    async def _ask(self, request: str, paths: Iterable[str], limit_s: float = STALL_LIMIT_S) -> str:
        data = os.fsencode("".join(f"{path}\0" for path in paths))
        self._dialogue.pipe.write(b"%s %d\n%s" % (request.encode(), len(data), data))
        return os.fsdecode(await self._dialogue.read_until(_END, limit_s))

    def _path(self, name: str) -> str:
        top, slash, rest = name.partition("/")
        return f"./{self._renamed.get(top, top)}{slash}{rest}"


def _entries(answer: str) -> dict[str, Entry]:
    return {
        path: Entry(kind, int(mode, 8), int(size), int(modified), link_target)
        for path, kind, mode, size, modified, link_target in _ENTRY.findall(answer)
    }


def _look_alike(ours: Entry, theirs: Entry | None) -> bool:
    if not theirs or theirs.kind != ours.kind:
        return False
    if ours.kind == LINK:
        return ours.link_target == theirs.link_target
    return ours.kind != FILE or ours == theirs
