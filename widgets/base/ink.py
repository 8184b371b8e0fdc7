"""Lines of (text, role) spans, and the ink that paints them in the theme's colours.

Text is never markup, and is made plain here. A role is one or more words: a colour of the palette (`dim`, `accent`,
`fail`, `ramp3`, `series0`, ...), `bold`, `underline`, `reverse`, a background (`cursor`, `card`, `match`,
`shade2`, `heat4`) or `label` (dim; a wrapped line that starts with a label hangs after it).
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.strip import Strip

from clusterconsole.backends.core.text import plain
from clusterconsole.themes.palettes import RAMP_STEPS, Palette
from clusterconsole.widgets.base.glyphs import TO_ASCII

T = TypeVar("T")

Span = tuple[str, str]
# A bare string is a span in the normal colour.
Line = Sequence[Span | str]

_SHADES = frozenset(f"{name}{step}" for name in ("shade", "heat") for step in range(RAMP_STEPS))
_WORDS = re.compile(r"\s+|\S+")
_ONE_CELL_EACH = re.compile(f"[ -~{re.escape(''.join(map(chr, TO_ASCII)))}]*")


class Ink:
    """Turns roles into the styles of one palette, within what the terminal can show."""

    def __init__(self, palette: Palette, *, colour: bool = True, unicode: bool = True) -> None:
        self._unicode = unicode
        self._words = {role: Style(color=Color.parse(value).rich_color) for role, value in palette.roles().items()}
        self._words |= {word: Style.parse(word) for word in ("bold", "underline", "reverse")}
        tinted = colour and not palette.ansi
        self._words["cursor"] = Style(bgcolor=Color.parse(palette.cursor).rich_color) if tinted else Style(bold=True)
        self._words["card"] = Style(bgcolor=Color.parse(palette.raised).rich_color) if tinted else Style()
        # A warning's colour is dark on a light theme, and too heavy as a background.
        self._words["match"] = (
            self._words["text"] + Style(bgcolor=Color.parse(palette.warn).lighten(0.45).rich_color, bold=True)
            if tinted and not palette.dark
            else self._words["warn"] + self._words["reverse"]
        )
        self._words |= dict.fromkeys(_SHADES, Style())
        if colour:
            self._words |= {
                role: Style(bgcolor=Color.parse(value).rich_color) for role, value in palette.shades().items()
            }
        if palette.ansi:
            self._words["dim"] = self._words["excluded"] = Style(dim=True)
        self._words["label"] = self._words["dim"]
        # By the widget's style, and then by role: a style is slow to hash, so that is done once for a line.
        self._styles: dict[Style, dict[str, Style]] = {}

    def strip(self, line: Line, width: int, base: Style) -> Strip:
        """Render a line as exactly `width` cells: padded, or cut with an ellipsis."""
        styles, segments = self._styles.setdefault(base, {}), []
        for text, role in merged(fit(line, width)):
            if role not in styles:
                # A shade or a match says something, so it shows through the cursor's row.
                words = sorted(role.split(), key=lambda word: word in _SHADES or word == "match")
                styles[role] = Style.chain(base, *(self._words[word] for word in words))
            segments.append(Segment(text if self._unicode else text.translate(TO_ASCII), styles[role]))
        return Strip(segments, width)


def spans(line: Line) -> list[Span]:
    """Give each piece of a line a role, and make its control characters harmless."""
    whole = [(span, "") if isinstance(span, str) else span for span in line]
    return [span if span[0].isprintable() else (_safe(span[0]), span[1]) for span in whole]


def merged(line: Line) -> list[Span]:
    """Join neighbouring spans that look the same, since painting costs by the span."""
    result: list[Span] = []
    for text, role in spans(line):
        if result:
            last_text, last_role = result[-1]
            # A space has no colour to lose.
            if role == last_role or (not role and text.isspace() and _is_only_colour(last_role)):
                result[-1] = (last_text + text, last_role)
                continue
        if text:
            result.append((text, role))
    return result


def text_of(line: Line) -> str:
    """A line's text, without its roles."""
    return "".join(text for text, _ in spans(line))


def width_of(line: Line) -> int:
    """How many terminal cells a line takes."""
    return _cells(text_of(line))


def part_at(x: int, parts: Iterable[tuple[T, Line]]) -> T | None:
    """Find whose line covers the cell `x`, where the lines stand side by side from 0."""
    if x < 0:
        return None
    for owner, line in parts:
        x -= width_of(line)
        if x < 0:
            return owner
    return None


def restyled(line: Line, role: str) -> list[Span]:
    """Lay `role` over each span's own."""
    return [(text, f"{own} {role}") for text, own in spans(line)]


def joined(parts: Iterable[Line], separator: Span | str = (" · ", "dim")) -> list[Span | str]:
    """Join the parts that are not empty into one line."""
    line: list[Span | str] = []
    for part in parts:
        if part and line:
            line.append(separator)
        line += part
    return line


def spread(left: Line, right: Line, width: int) -> list[Span]:
    """Put `left` and `right` at the two edges. `right` is left out if there is no room for both."""
    spare = width - width_of(left) - width_of(right)
    return spans([*left, " " * spare, *right]) if spare > 0 else fit(left, width)


def labelled(rows: Iterable[tuple[str, Line | str | None]]) -> list[Line]:
    """A line for each label that has a value, with the values in one column."""
    kept = [(label, [value] if isinstance(value, str) else value) for label, value in rows if value]
    width = max((len(label) for label, _ in kept), default=0) + 2
    return [[(label.ljust(width), "label"), *value] for label, value in kept]


def fit(line: Line, width: int, *, right: bool = False) -> list[Span]:
    """Pad a line to `width` cells, or cut it with an ellipsis. With `right`, the padding comes first."""
    whole = spans(line)
    spare = width - _cells("".join([text for text, _ in whole]))
    if not spare:
        return whole
    if spare > 0:
        return [(" " * spare, ""), *whole] if right else [*whole, (" " * spare, "")]
    if width <= 0:
        return []
    kept = []
    room = width - len("…")
    for text, role in whole:
        if cell_len(text) > room:
            kept.append((set_cell_size(text, room) + "…", role))
            break
        kept.append((text, role))
        room -= cell_len(text)
    return kept


def wrap(line: Line, width: int) -> list[list[Span]]:
    """Break a line between words into rows of `width` cells. Later rows hang after a leading label."""
    whole = spans(line)
    if width < 2 or width_of(whole) <= width:
        return [whole]
    first_text, first_role = whole[0]
    indent = 0
    if "label" in first_role and cell_len(first_text) < width // 2:
        indent = cell_len(first_text)
    label, body = (whole[:1], whole[1:]) if indent else ([], whole)
    rows = [label]
    used = indent
    for text, role in body:
        for word in _WORDS.findall(text):
            for piece in chop_cells(word, width - indent):
                if used + cell_len(piece) > width:
                    if piece.isspace():
                        used = width
                        continue
                    rows.append([(" " * indent, "")])
                    used = indent
                rows[-1].append((piece, role))
                used += cell_len(piece)
    return rows


def _cells(text: str) -> int:
    return len(text) if text.isascii() or _ONE_CELL_EACH.fullmatch(text) else cell_len(text)


@functools.cache
def _is_only_colour(role: str) -> bool:
    return {"underline", "reverse", "cursor", "card", "match", "label", *_SHADES}.isdisjoint(role.split())


def _safe(text: str) -> str:
    return plain(text).replace("\n", " ").replace("\t", "    ")
