"""A pipe through a local process: a shell on this machine, the system's ssh, or srun."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

STDERR_KEPT_BYTES = 8192
EXIT_LIMIT_S = 6.0


class ProcessPipe:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._stdin, self._stdout = process.stdin, process.stdout
        self._stderr = b""
        self._draining = asyncio.create_task(self._drain(process.stderr))

    @classmethod
    async def start(cls, argv: Sequence[str], env: Mapping[str, str] | None = None) -> ProcessPipe:
        pipe = asyncio.subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches us and not the pipe that we need for stopping the job.
        return cls(
            await asyncio.create_subprocess_exec(
                *argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True, limit=1 << 20
            )
        )

    async def read(self) -> bytes:
        return await self._stdout.read(1 << 20)

    def write(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    async def ending(self) -> tuple[int | None, str]:
        await asyncio.wait([self._draining], timeout=1)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._process.wait(), 1)
        return self._process.returncode, self._stderr.decode(errors="replace")

    async def close(self) -> None:
        self._stdin.close()
        try:
            await asyncio.wait_for(self._discard_output(), EXIT_LIMIT_S)
        except asyncio.TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
        self._draining.cancel()

    async def _discard_output(self) -> None:
        while await self.read():
            pass
        await self._process.wait()

    async def _drain(self, stderr: asyncio.StreamReader) -> None:
        while data := await stderr.read(65536):
            self._stderr = (self._stderr + data)[-STDERR_KEPT_BYTES:]
