"""The process that calls NVML, through the pynvml.py that the console sends. It ends with the agent's pipe."""

import contextlib
import ctypes
import os
import queue
import sys
import threading
import types
from typing import Any

from ..wire import FrameReader, pack
from .nvml_device import Device


def main() -> None:
    # What the library prints must not land between frames.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: "queue.Queue[tuple[dict[str, Any], bytes]]" = queue.Queue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    library = _Library(_load(requests.get()[1]))
    while True:
        answers.write(pack(library.answer(**requests.get()[0])))
        answers.flush()


def _read_requests(requests: "queue.Queue[tuple[dict[str, Any], bytes]]") -> None:
    """In a thread, so that the process can end while its main thread is stuck in the library."""
    reader = FrameReader()
    stdin: Any = sys.stdin.buffer
    try:
        for data in iter(lambda: stdin.read1(65536), b""):
            for frame in reader.feed(data):
                requests.put(frame)
    finally:
        os._exit(0)


def _load(source: bytes) -> Any:
    module = sys.modules["pynvml"] = types.ModuleType("pynvml")
    exec(compile(source, "pynvml.py", "exec"), vars(module))
    # Compiling leaves 10 MB of freed memory with the allocator. Only glibc has this call.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    return module


class _Library:
    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        self._open = False
        self._inforom_corrupt: "dict[str, bool | None]" = {}

    def answer(self, full: bool, release: bool) -> "dict[str, Any]":
        nvml = self._nvml
        try:
            if not self._open:
                nvml.nvmlInit()
                self._open = True
            devices = [Device(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
            gpus = [device.read(self._inforom_corrupt) if full else device.sample() for device in devices]
            release = release or any("error" in gpu for gpu in gpus)
            return {"driver_version": nvml.nvmlSystemGetDriverVersion(), "gpus": gpus}
        except nvml.NVMLError as error:
            release = True
            if error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_FUNCTION_NOT_FOUND):
                return {"unusable": True}
            return {"error": str(error), "code": error.value}
        finally:
            if release and self._open:
                self._open = False
                with contextlib.suppress(nvml.NVMLError):
                    nvml.nvmlShutdown()
