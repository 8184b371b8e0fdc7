"""A transport is only a byte pipe to a command on a node."""

from typing import Protocol


class Pipe(Protocol):
    async def read(self) -> bytes:
        """The next bytes of the command's stdout, or b"" at its end."""

    def write(self, data: bytes) -> None: ...

    async def ending(self) -> tuple[int | None, str]:
        """After the end of stdout: the command's exit code, if known, and the last of its stderr."""

    async def close(self) -> None: ...
