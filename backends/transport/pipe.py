"""A transport is only a byte pipe to a command on a node."""

from __future__ import annotations

import abc
import asyncio
from collections.abc import Callable
from typing import Protocol

STDERR_KEPT_BYTES = 8192
UNREAD_LIMIT_BYTES = 2 * 1024 * 1024

# Gets the bytes, and whether they are from stderr.
OnOutput = Callable[[bytes, bool], None]


class Pipe(Protocol):
    async def read(self) -> bytes:
        """The next bytes of the command's stdout, or b"" at its end."""

    def write(self, data: bytes) -> None: ...

    async def ending(self) -> tuple[int | None, str]:
        """After the end of stdout: the command's exit code, if known, and the last of its stderr."""

    async def close(self) -> None: ...


class CommandPipe(abc.ABC):
    """What an SSH channel and a local process have in common."""

    def __init__(self) -> None:
        # 128+n after a signal, and None while it runs or if the connection was lost.
        self.exit_code: int | None = None
        self.has_printed = False
        # Set by the first output on stdout, or by the end.
        self.started = asyncio.Event()
        self.ended = asyncio.Event()
        self._unread = bytearray()
        self._stderr = b""
        self._on_output: OnOutput | None = None
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()

    @abc.abstractmethod
    def write(self, data: bytes) -> None: ...

    @abc.abstractmethod
    def write_eof(self) -> None: ...

    @abc.abstractmethod
    async def close(self) -> None: ...

    @abc.abstractmethod
    def _set_reading(self, reading: bool) -> None: ...

    @property
    def stderr(self) -> str:
        """The last of it."""
        return self._stderr.decode(errors="replace")

    async def read(self) -> bytes:
        while not self._unread and not self.ended.is_set():
            self._readable.clear()
            await self._readable.wait()
        return self._take_unread()

    def divert(self, on_output: OnOutput) -> None:
        """Pass on all output as it arrives, which is several times cheaper than reading it."""
        self._on_output = on_output
        if self._stderr:
            on_output(self._stderr, True)
        if self._unread:
            on_output(bytes(self._unread), False)
            self._take_unread()

    async def drain(self) -> None:
        await self._writable.wait()

    async def ending(self) -> tuple[int | None, str]:
        await self.ended.wait()
        return self.exit_code, self.stderr

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def _take_unread(self) -> bytes:
        data = bytes(self._unread)
        self._unread.clear()
        if len(data) >= UNREAD_LIMIT_BYTES:
            self._set_reading(True)
        return data

    def _received(self, data: bytes, is_stderr: bool) -> None:
        if is_stderr:
            self._stderr = (self._stderr + data)[-STDERR_KEPT_BYTES:]
        elif not self.has_printed:
            self.has_printed = True
            self.started.set()
        if self._on_output:
            self._on_output(data, is_stderr)
        elif not is_stderr:
            self._unread += data
            self._readable.set()
            if len(self._unread) >= UNREAD_LIMIT_BYTES:
                self._set_reading(False)

    def _end(self, return_code: int | None) -> None:
        self.exit_code = 128 - return_code if return_code is not None and return_code < 0 else return_code
        for event in (self.started, self.ended, self._readable, self._writable):
            event.set()
