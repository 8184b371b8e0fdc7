"""Text that is fit to show. What nodes and files say must never act on a terminal."""

from __future__ import annotations

import math
import re

MAX_SHOWN_BYTES = 64 * 1024

_ESCAPE = re.compile(
    r"(?P<colour>\x1b\[[0-9;:]{0,64}m)"
    r"|\x1b\[[0-?]*[ -/]*[@-~]"
    r"|\x1b[\]PX^_][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)"
    r"|\x1b[()][0-~]"
)
# C0 and C1 controls, surrogates from undecodable bytes, and the marks that reorder or break a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Make text safe to show: escape sequences go, and control characters but tab and newline become visible."""
    return _CONTROL.sub(_picture, _ESCAPE.sub("", text))


def one_line(text: str) -> str:
    """Make text safe to show, with each run of white space as one space."""
    return " ".join(plain(text.replace("\r", " ")).split())


def with_colour(text: str) -> str:
    """Make text safe to show, as `plain` does, but keep its colour codes."""
    pieces, start = [], 0
    for match in _ESCAPE.finditer(text):
        pieces += [_CONTROL.sub(_picture, text[start : match.start()]), match["colour"] or ""]
        start = match.end()
    return "".join([*pieces, _CONTROL.sub(_picture, text[start:])])


def _picture(match: re.Match[str]) -> str:
    code = ord(match[0])
    return chr(0x2400 + code) if code < 0x20 else "\ufffd"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Put a number before its noun, as in "1 node" and "1,024 nodes"."""
    if number == 1:
        return f"{number:,} {noun}"
    ending = "es" if noun.endswith("s") else "s"
    return f"{number:,} {plural or noun + ending}"


def size_text(size_bytes: float) -> str:
    """Write a size for a sentence, as `12 B`, `9.8 KiB` or `640 GiB`."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= scale:
            decimals = 0 if size_bytes >= 100 * scale else 1
            return f"{size_bytes / scale:,.{decimals}f}".removesuffix(".0") + f" {unit}"
    return f"{size_bytes:.0f} B"


def length_of_time(seconds: float) -> str:
    """Write a length of time in its two largest units, as `4.2s`, `3m05s` or `2d7h`."""
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest_s = divmod(int(seconds + 0.05), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h" if hours else f"{days}d"
    if hours:
        return f"{hours}h{minutes:02d}m"
    return f"{minutes}m{rest_s:02d}s" if minutes else f"{rest_s}s"


def amount(value: float) -> str:
    """Format a loss or a throughput in a few digits, with k, M or G from 10,000 up."""
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if math.isfinite(value) and 1e3 * scale > abs(value) >= max(scale, 1e4):
            return f"{value / scale:.3g}{suffix}"
    return f"{value:.4g}"
