"""Unpack an archive on one node, beside its destination, and then move each file into place."""

from __future__ import annotations

import asyncio
import os
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.core.tasks import within
from clusterconsole.backends.remote.archive import END_MARK, FILES, Archive
from clusterconsole.backends.remote.comparison import FUNCTIONS, Comparison
from clusterconsole.backends.remote.dialogue import PREAMBLE, SAYS, STALL_LIMIT_S, Dialogue, from_home
from clusterconsole.backends.remote.exec import start_script
from clusterconsole.backends.remote.listing import FILE, FOLDER, TEMPORARY_FOLDER
from clusterconsole.backends.transport.connector import Connector
from clusterconsole.backends.transport.target import NodeError, Target

PLACING_LIMIT_S = 1800.0

# Nodes may share the file system, so another one can make any of these folders or files at the same moment.
# Every name appears by a rename inside its own folder: from another mount, `mv` would write the file in place.
_SCRIPT = rf"""
case $dest in /*) ;; *) dest=$HOME/$dest ;; esac
[ -d "$dest" ] && rename= kind=folder || kind=other
[ -e "$dest" ] && [ ! -d "$dest" ] && [ ! -f "$dest" ] && fail "$dest is neither a file nor a folder"
if [ -n "$rename" ]; then into=${{dest%/*}}/; else into=${{dest%/}}/; fi
echo {SAYS} $kind
read -r go || exit 1
mkdir -p ${{mode:+-m $mode}} -- "$into" || exit 1

merge() (
  near=$(mktemp -d "$2/.clusterconsole-XXXXXXXX") || exit 1
  trap 'rm -rf -- "$near"' EXIT
  trap 'exit 1' HUP INT TERM PIPE
  if [ -n "$1" ]; then
    mv -- "$1" "$near/{FILES}" || exit 1
  else
    echo {SAYS} "${{near##*/}}"
    answer_requests "$2/" "$near" || exit 1
    (cd -P "$near" && TAR_OPTIONS= tar -xpof -) && [ -e "$near/{END_MARK}" ] || fail "the transfer was cut short"
    if [ -n "$rename" ] && [ "$rename" != "${{dest##*/}}" ] && [ -e "$near/{FILES}/$rename" ]; then
      mv -- "$near/{FILES}/$rename" "$near/{FILES}/${{dest##*/}}" || exit 1
    fi
  fi
  find "$near/{FILES}" -mindepth 1 -maxdepth 1 ! -type d -exec mv -f -t "$2/" {{}} + || exit 1
  for folder in "$near/{FILES}"/* "$near/{FILES}"/.[!.]* "$near/{FILES}"/..?*; do
    [ -d "$folder" ] || continue
    place=$2/${{folder##*/}}
    if [ -d "$place" ] || ! mv -T -- "$folder" "$place" 2>/dev/null; then
      [ -d "$place" ] || fail "$place is not a folder"
      merge "$folder" "$place" || exit 1
    fi
  done
  delete_noted "$2/" "$near"
)

# A folder that an earlier copy made read-only must take files again.
unlock() {{ [ ! -d "$1" ] || [ -w "$1" ] || chmod u+rwx "$1"; }}
trap : HUP PIPE
"""


class Delivery:
    """One archive's way to one node. Its methods raise NodeError."""

    def __init__(
        self, connector: Connector, target: Target, archive: Archive, destination: str, delete: bool = False
    ) -> None:
        # None until the node has said.
        self.finds_folder: bool | None = None
        # Counts of files, once they are in place.
        self.unchanged = self.deleted = 0
        self._connector = connector
        self._target = target
        self._archive = archive
        self._listing = archive.listing
        self._destination = from_home(destination)
        self._deletes = delete
        self._dialogue: Dialogue | None = None

    @property
    def may_rename(self) -> bool:
        """Whether the one source takes the destination's name, as for scp, unless that proves to be a folder."""
        return bool(self._listing.only_name) and os.path.basename(self._destination) not in ("", ".", "..")

    async def prepare(self) -> Dialogue:
        """Have the node decide what the destination means, for `finds_folder`. It writes nothing yet."""
        if not self._dialogue:
            pipe = await start_script(self._connector, self._target, self._script())
            self._dialogue = Dialogue(self._target.name, pipe)
            self.finds_folder = await self._dialogue.answer() == "folder"
        return self._dialogue

    async def send(self, on_sent: Callable[[int], None]) -> None:
        """Send what the node lacks, and wait until it is in place. `on_sent` gets the size of each piece."""
        dialogue, entries = await self.prepare(), self._listing.entries
        dialogue.pipe.write(b"go\n")
        hidden_folder = await dialogue.answer()
        in_place = await asyncio.to_thread(self._in_place, hidden_folder)
        comparison = Comparison(dialogue, self._listing, self._renamed())
        await comparison.begin()
        stale = {}
        if self._deletes:
            await asyncio.to_thread(self._refuse_to_delete_a_source, hidden_folder)
            stale = await comparison.stale()
        if stale:
            await comparison.note_for_deletion(stale)
        equal = {name for name in entries if name.partition("/")[0] in in_place}
        equal |= await comparison.equal([name for name in entries if name not in equal])
        comparison.end()
        await self._transfer(dialogue, equal, on_sent)
        self.unchanged = sum(entries[name].kind == FILE for name in equal)
        self.deleted = sum(entry.kind != FOLDER for entry in stale.values())

    async def close(self) -> None:
        """End the transfer. One that is cut short leaves nothing on the node."""
        if dialogue := self._dialogue:
            self._dialogue = None
            await dialogue.pipe.close()

    async def _transfer(self, dialogue: Dialogue, without: Collection[str], on_sent: Callable[[int], None]) -> None:
        pipe, chunks = dialogue.pipe, self._archive.chunks(without)
        ending = asyncio.create_task(pipe.skip_to_end())
        try:
            while not ending.done():
                chunk = await asyncio.to_thread(next, chunks, b"")
                if not chunk:
                    break
                pipe.write(chunk)
                await within(pipe.drain(), STALL_LIMIT_S)
                on_sent(len(chunk))
            pipe.write_eof()
            await within(ending, PLACING_LIMIT_S)
        except asyncio.TimeoutError:
            raise self._error("the node stopped taking the files") from None
        except ClusterConsoleError as error:
            raise self._error(error.message) from error
        finally:
            ending.cancel()
        if pipe.exit_code != 0:
            raise dialogue.failure()

    def _renamed(self) -> dict[str, str]:
        name, new_name = str(self._listing.only_name), os.path.basename(self._destination)
        return {name: new_name} if self.may_rename and not self.finds_folder and name != new_name else {}

    def _refuse_to_delete_a_source(self, hidden_folder: str) -> None:
        """On a shared file system, a source may lie inside a folder that is to be cleared."""
        listing, renamed = self._listing, self._renamed()
        sources = {Path(path).resolve() for path in (*listing.sources.values(), *(path for _, path in listing.folders))}
        shared = [above for above in {p for path in sources for p in path.parents} if (above / hidden_folder).is_dir()]
        for destination in shared:
            for name, folder in listing.folders:
                cleared = (destination / renamed.get(name, name)).resolve()
                if cleared != Path(folder) and any(cleared in source.parents for source in sources):
                    raise self._error(f"--delete would remove a source, which lies in {cleared}, so nothing was copied")

    def _in_place(self, hidden_folder: str) -> set[str]:
        """The sources that are their own destination, as in a shared home: the node's new folder shows beside them.

        Replacing one would cut off a job that is writing to it, and undo an edit that was made meanwhile.
        """
        if not TEMPORARY_FOLDER.fullmatch(hidden_folder):
            raise self._error("the node gave no proper name for its temporary folder")
        if self._renamed():
            return set()
        return {
            name
            for name, source in self._listing.sources.items()
            for folder, found in (os.path.split(source), os.path.split(os.path.realpath(source)))
            if found == name and os.path.isdir(os.path.join(folder, hidden_folder))
        }

    def _script(self) -> str:
        listing = self._listing
        rename = str(listing.only_name) if self.may_rename else ""
        mode = f"{listing.contents_mode:o}" if listing.contents_mode else ""
        before, after = [], []
        for path, late_mode in self._archive.late_modes:
            renamed, kept = f'"$dest"{shlex.quote(path[len(rename) :])}', f'"$into"{shlex.quote(path)}'
            find = f'if [ -n "$rename" ]; then path={renamed}; else path={kept}; fi'
            before.append(f'{find}; unlock "$path"')
            after.append(f'{find}; chmod {late_mode:o} "$path" || exit 1')
        settings = f"dest={shlex.quote(self._destination)} rename={shlex.quote(rename)} mode={mode}"
        placing = [*reversed(before), 'merge "" "${into%/}" || exit 1', *after]
        return "\n".join([settings, PREAMBLE, FUNCTIONS, _SCRIPT, *placing])

    def _error(self, reason: str) -> NodeError:
        return NodeError(self._target.name, reason)
