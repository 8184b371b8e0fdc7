"""The agent's end of the NVML child. NVML can block beyond SIGKILL, so the agent never calls it itself."""

import contextlib
import os
import selectors
import subprocess
import threading
import time
from typing import TYPE_CHECKING, Any

from ..children import start_python
from ..wire import FrameReader, WireError, pack
from .programs import end_group

if TYPE_CHECKING:
    from ..serve import Agent

LIBRARY = "libnvidia-ml.so.1"

_LIBRARY_FOLDERS = ("/usr/lib64", "/usr/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu")
_RETRY_S = 60.0


class NvmlClient:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._child: "subprocess.Popen[bytes] | None" = None
        self._reader = FrameReader()
        self._unanswered = False
        self._retry_at = 0.0
        self._closed = False

    def ask(self, full: bool, release: bool, deadline_s: float) -> "dict[str, Any] | None":
        """See `System.nvml`. A hung child is kept: no second one joins it, and its answer shows a recovery."""
        if not self._lock.acquire(timeout=deadline_s):
            return {"hung": True}
        try:
            if not self._child and not self._start():
                return None
            if self._unanswered and self._receive(0) is None:
                return {"hung": True}
            self._send({"full": full, "release": release})
            answer = self._receive(deadline_s)
            if answer and answer.get("unusable"):
                self._give_up()
                return None
            return answer or {"hung": True}
        except (OSError, EOFError, WireError):
            # The library crashed the child. nvidia-smi serves for a while, and its exit status tells more.
            self._give_up()
            return None
        finally:
            self._lock.release()

    def close(self) -> None:
        self._closed = True
        child = self._child
        if child:
            end_group(child)

    def _start(self) -> bool:
        if self._closed or time.monotonic() < self._retry_at:
            return False
        if not _library_is_installed(self._agent.environ):
            self._retry_at = time.monotonic() + _RETRY_S
            return False
        source = self._agent.fetch("pynvml.py")
        self._reader = FrameReader()
        self._child = start_python(
            "probes.nvml_child:main",
            "clusterconsole-nvml",
            self._agent.environ,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._send({}, source)
        self._unanswered = False
        return True

    def _send(self, message: "dict[str, Any]", blob: bytes = b"") -> None:
        assert self._child and self._child.stdin
        self._child.stdin.write(pack(message, blob))
        self._child.stdin.flush()
        self._unanswered = True

    def _receive(self, wait_s: float) -> "dict[str, Any] | None":
        assert self._child and self._child.stdout
        deadline = time.monotonic() + wait_s
        with selectors.PollSelector() as selector:
            selector.register(self._child.stdout, selectors.EVENT_READ)
            while selector.select(max(0, deadline - time.monotonic())):
                data = os.read(self._child.stdout.fileno(), 65536)
                if not data:
                    raise EOFError
                for answer, _ in self._reader.feed(data):
                    self._unanswered = False
                    return answer
        return None

    def _give_up(self) -> None:
        child, self._child = self._child, None
        self._retry_at = time.monotonic() + _RETRY_S
        if child:
            end_group(child)
            for pipe in filter(None, (child.stdin, child.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()


def _library_is_installed(environ: "dict[str, str]") -> bool:
    """Looks where the dynamic loader would, so that other nodes pay for no child and no download."""
    folders = [*filter(None, environ.get("LD_LIBRARY_PATH", "").split(":")), *_LIBRARY_FOLDERS]
    if any(os.path.exists(os.path.join(folder, LIBRARY)) for folder in folders):
        return True
    try:
        with open("/etc/ld.so.cache", "rb") as cache:
            return LIBRARY.encode() in cache.read()
    except OSError:
        return False
