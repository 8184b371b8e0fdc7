"""How one second of telemetry travels: the ports' device names in the event, and rows of numbers in its blob.

The rows are the host's, then one for each GPU, then one for each port. A console reads a thousand samples a second,
and numbers of a fixed size need neither parsing nor checking.
"""

import struct
from typing import TYPE_CHECKING, Callable, Optional, Sequence

if TYPE_CHECKING:
    from .protocol import Samples

# CPU percent, memory used, memory total.
HOST_WIDTH = 3
# Percent busy, memory used, temperature, watts, whether it is lost, its cores' clock in MHz.
GPU_WIDTH = 6
# Its number, whether it is active, bytes a second received and sent, new errors, all bytes received and sent.
PORT_WIDTH = 7

Row = Sequence[Optional[int]]

_UNKNOWN = -1
_NUMBER_BYTES = 8
# Places in a GPU's row, and in a port's.
_LOST, _ACTIVE = 4, 1


def pack_rows(rows: "Sequence[Row]") -> bytes:
    """A value that no gauge can show, such as a driver's 2**64 - 1, becomes unknown."""
    numbers = [value if value is not None and 0 <= value < 2**63 else _UNKNOWN for row in rows for value in row]
    return struct.pack(f"<{len(numbers)}q", *numbers)


def unpack_raw(blob: bytes) -> "tuple[int, ...]":
    """Read all the rows as one flat tuple, in which what is unknown is negative."""
    return struct.unpack(f"<{len(blob) // _NUMBER_BYTES}q", blob)


def unpack_numbers(blob: bytes) -> "list[int | None]":
    """Read all the rows as one flat list, with None for what is unknown."""
    return [value if value >= 0 else None for value in unpack_raw(blob)]


class Batch:
    """Samples that are sent together, since a packet costs the console several times what a sample does."""

    def __init__(self, size: int, emit: "Callable[[Samples, bytes], None]") -> None:
        self._size = size
        self._emit = emit
        self._held: "list[bytes]" = []
        self._shape: "tuple[list[str], int] | None" = None
        self._states: "tuple[int, ...]" = ()

    def add(self, devices: "list[str]", blob: bytes) -> None:
        """Take a sample. The first is sent at once, and so is one in which a device came, went or changed its state."""
        shape, states = (devices, len(blob)), _states(blob, len(devices))
        is_news = (shape, states) != (self._shape, self._states)
        if shape != self._shape:
            self._send()
        self._shape, self._states = shape, states
        self._held.append(blob)
        if is_news or len(self._held) >= self._size:
            self._send()

    def _send(self) -> None:
        if self._shape and self._held:
            self._emit({"devices": self._shape[0], "count": len(self._held)}, b"".join(self._held))
            self._held = []


def _states(blob: bytes, port_count: int) -> "tuple[int, ...]":
    numbers = unpack_raw(blob)
    ports_at = len(numbers) - PORT_WIDTH * port_count
    return numbers[HOST_WIDTH + _LOST : ports_at : GPU_WIDTH] + numbers[ports_at + _ACTIVE :: PORT_WIDTH]


def count_gpus(blob: bytes, port_count: int) -> "int | None":
    """None if the blob does not hold whole rows."""
    count, rest = divmod(len(blob) - _NUMBER_BYTES * (HOST_WIDTH + PORT_WIDTH * port_count), _NUMBER_BYTES * GPU_WIDTH)
    return None if rest or count < 0 else count
