"""Turn a line from a node into spans. Only its colours have any effect; other control codes show as text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rich.ansi import AnsiDecoder
from rich.cells import cell_len, chop_cells
from rich.color import Color, ColorSystem
from rich.style import Style

from clusterconsole.backends.core.text import plain
from clusterconsole.widgets.base.ink import Span
from clusterconsole.widgets.logs.patterns import LogPattern

_OTHER_ESCAPE = re.compile(r"\x1b(?!\[[0-9;:]{0,64}m)")
_COLOUR = re.compile(r"(\x1b\[[0-9;:]*m)")
# Black, red, green, yellow, blue, magenta, cyan and white in the theme's own shades, so that none is unreadable.
_ROLES = ("dim", "fail", "ok", "warn", "busy", "unknown", "accent", "")


def log_spans(line: bytes, role: str = "") -> list[Span]:
    """Turn a line's colour codes into spans. `role` is for the text that has no colour of its own."""
    pieces = _COLOUR.split(_OTHER_ESCAPE.sub("^[", line.decode(errors="replace")))
    pieces[::2] = (plain(piece).expandtabs() for piece in pieces[::2])
    if len(pieces) == 1:
        return [(pieces[0], role)]
    decoder, spans = AnsiDecoder(), [(pieces[0], role)]
    for code, text in zip(pieces[1::2], pieces[2::2], strict=True):
        decoder.decode_line(code)
        if text:
            spans.append((text, _role_of(decoder.style) or role))
    return spans


def highlighted(spans: Sequence[Span], pattern: LogPattern | None) -> Sequence[Span]:
    """Mark each place that matches."""
    if not pattern:
        return spans
    cuts = [cut for place in pattern.places("".join(text for text, _ in spans)) for cut in place]
    pieces = _divided(spans, cuts)
    return [(text, "match" if index % 2 else role) for index, piece in enumerate(pieces) for text, role in piece]


def chopped(spans: Sequence[Span], width: int) -> list[list[Span]]:
    """Break a line at the edge, as a terminal does, so that columns and paths stay as they were."""
    cuts, length = [], 0
    for piece in chop_cells("".join(text for text, _ in spans), max(2, width))[:-1]:
        length += len(piece)
        cuts.append(length)
    return _divided(spans, cuts)


def window(spans: Sequence[Span], start: int, width: int) -> list[Span]:
    """Cut out the text from the character `start` on, a little more than fits in `width`."""
    return _divided(spans, [start, start + 2 * width])[1]


def length_of(spans: Sequence[Span]) -> int:
    """How many terminal cells the spans take."""
    return sum(cell_len(text) for text, _ in spans)


def _divided(spans: Sequence[Span], cuts: Sequence[int]) -> list[list[Span]]:
    """Cut spans at these ascending character offsets, into one piece more than there are cuts."""
    pieces: list[list[Span]] = [[] for _ in range(len(cuts) + 1)]
    index = place = 0
    for text, role in spans:
        start = 0
        while index < len(cuts) and cuts[index] < place + len(text):
            end = cuts[index] - place
            pieces[index].append((text[start:end], role))
            start = end
            index += 1
        pieces[index].append((text[start:], role))
        place += len(text)
    return pieces


def _role_of(style: Style) -> str:
    """The role nearest to a terminal style. Blinking and concealing are left out."""
    words = []
    if background := _colour_role(style.bgcolor):
        words += [background, "reverse"]
    elif colour := _colour_role(style.color):
        words.append(colour)
    elif style.dim:
        words.append("dim")
    if style.bold:
        words.append("bold")
    if style.underline:
        words.append("underline")
    return " ".join(words)


def _colour_role(colour: Color | None) -> str:
    number = colour.downgrade(ColorSystem.STANDARD).number if colour else None
    return "" if number is None else _ROLES[number % 8]
