"""Unpack an archive on one node, beside its destination, and then move each file into place."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Callable

from clusterconsole.backends.errors import ClusterConsoleError
from clusterconsole.backends.plaintext import one_line
from clusterconsole.backends.transport.archive import END_MARK, FILES, Archive
from clusterconsole.backends.transport.connector import Connector
from clusterconsole.backends.transport.deadline import within
from clusterconsole.backends.transport.pipe import CommandPipe
from clusterconsole.backends.transport.scripts import start_script
from clusterconsole.backends.transport.target import NodeError, Target

STALL_LIMIT_S = 120.0
PLACING_LIMIT_S = 1800.0

_READY = "clusterconsole-ready"

# Nodes may share the file system, so another one can make any of these folders or files at the same moment.
# Every name appears by a rename inside its own folder: from another mount, `mv` would write the file in place.
_SCRIPT = rf"""
fail() {{ printf '%s\n' "$*" >&2; exit 1; }}
command -v tar >/dev/null || fail "tar is not installed"
case $dest in /*) ;; *) dest=$HOME/$dest ;; esac
[ -d "$dest" ] && rename=
[ -e "$dest" ] && [ ! -d "$dest" ] && [ ! -f "$dest" ] && fail "$dest is neither a file nor a folder"
if [ -n "$rename" ]; then into=${{dest%/*}}/; else into=${{dest%/}}/; fi
echo {_READY}
read -r go || exit 1
mkdir -p -- "$into" || exit 1

merge() (
  cd "$2" && near=$(mktemp -d "$PWD/.clusterconsole-XXXXXXXX") || exit 1
  trap 'rm -rf -- "$near"' EXIT
  trap 'exit 1' HUP INT TERM PIPE
  if [ -n "$1" ]; then
    mv -- "$1" "$near/{FILES}" || exit 1
  else
    (cd "$near" && tar -x -p -o -f -) && [ -e "$near/{END_MARK}" ] || fail "the transfer was cut short"
    if [ -n "$rename" ] && [ "$rename" != "${{dest##*/}}" ]; then
      mv -- "$near/{FILES}/$rename" "$near/{FILES}/${{dest##*/}}" || exit 1
    fi
  fi
  find "$near/{FILES}" -mindepth 1 -maxdepth 1 ! -type d -exec mv -f -t . {{}} + || exit 1
  for folder in "$near/{FILES}"/* "$near/{FILES}"/.[!.]* "$near/{FILES}"/..?*; do
    [ -d "$folder" ] || continue
    place=./${{folder##*/}}
    if [ -d "$place" ] || ! mv -T -- "$folder" "$place" 2>/dev/null; then
      [ -d "$place" ] || fail "$PWD/${{folder##*/}} is not a folder"
      merge "$folder" "$place" || exit 1
    fi
  done
)

trap : HUP PIPE
merge "" "$into" || exit 1
"""


class Delivery:
    def __init__(self, connector: Connector, target: Target, archive: Archive) -> None:
        self._connector = connector
        self._target = target
        self._archive = archive
        self._pipe: CommandPipe | None = None

    async def prepare(self, destination: str) -> None:
        """The node decides what `destination` means, and writes nothing yet. Raises NodeError."""
        pipe = self._pipe = await start_script(self._connector, self._target, _script(self._archive, destination))
        seen = b""
        while _READY.encode() not in seen:
            try:
                data = await within(pipe.read(), STALL_LIMIT_S)
            except asyncio.TimeoutError:
                raise self._error(f"no answer for {STALL_LIMIT_S:g} s") from None
            if not data:
                raise self._failure(pipe)
            seen = seen[-len(_READY) :] + data

    async def send(self, on_sent: Callable[[int], None]) -> None:
        """Raises NodeError."""
        pipe = self._pipe
        assert pipe
        ending = asyncio.create_task(_ending(pipe))
        chunks = self._archive.chunks()
        try:
            pipe.write(b"go\n")
            while not ending.done() and (chunk := await asyncio.to_thread(next, chunks, b"")):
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
            raise self._failure(pipe)

    async def close(self) -> None:
        """A transfer that is cut short leaves nothing on the node."""
        if pipe := self._pipe:
            self._pipe = None
            await pipe.close()

    def _failure(self, pipe: CommandPipe) -> NodeError:
        lines = [one_line(line) for line in pipe.stderr.splitlines()]
        causes = [line for line in lines if line.startswith(("tar:", "mv:", "mkdir:", "mktemp:", "chmod:"))]
        said = next((line for line in causes if "time stamp" not in line), lines[-1] if lines else "")
        lost = "the connection was lost" if pipe.exit_code is None else f"exit code {pipe.exit_code}"
        return self._error(said or lost)

    def _error(self, reason: str) -> NodeError:
        return NodeError(self._target.name, reason)


async def _ending(pipe: CommandPipe) -> None:
    while await pipe.read():
        pass


def _script(archive: Archive, destination: str) -> str:
    """As for scp, one source takes the destination's name, unless that is a folder or ends in a slash."""
    if destination == "~" or destination.startswith("~/"):
        destination = f".{destination[1:]}"
    rename = archive.names[0] if len(archive.names) == 1 and not destination.endswith("/") else ""
    lines = [f"dest={shlex.quote(destination)} rename={shlex.quote(rename)}", _SCRIPT]
    for path, mode in archive.late_modes:
        renamed, kept = f'"$dest"{shlex.quote(path[len(rename) :])}', f'"$into"{shlex.quote(path)}'
        lines.append(f'if [ -n "$rename" ]; then path={renamed}; else path={kept}; fi')
        lines.append(f'chmod {mode:o} "$path" || exit 1')
    return "\n".join(lines)
