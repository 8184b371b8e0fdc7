"""The map of a large fleet: a cell for each node, or for a few."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from clusterconsole.widgets.base.ink import Line, Span, merged, restyled
from clusterconsole.widgets.fleet.map_data import BOTH_FROM_WIDTH, MapData, short_name

BLOCK_CELLS = 10
MAX_LABEL = 12

# Nodes in a cell, and the cell's width.
_DENSITIES = ((1, 3), (1, 2), *((count, 1) for count in (1, 2, 3, 4, 5, 8, 10, 20, 50, 100, 200, 500, 1000)))
_LARGE_CELLS = ((1, 18), (1, 14), (1, 10), (1, 7), (1, 5))
MOST_ROW_HEIGHT = 3
_LAST_NUMBER = re.compile(r"[0-9]+(?=[^0-9]*$)")


class Spot(NamedTuple):
    """Where a cell or a card stands in its row, and which nodes it shows."""

    x: int
    width: int
    names: tuple[str, ...]


class Cells:
    """The places of the nodes' cells, at the lowest density that fits.

    By rack, each block holds the nodes whose names differ only in the last number.
    """

    def __init__(self, names: Sequence[str], width: int, height: int, *, by_rack: bool, fills: bool = False) -> None:
        """A map that `fills` its room takes cells large enough for figures, and spaces its rows."""
        label_width = min(MAX_LABEL, max(len(short_name(name)) for name in names))
        self._map_data = MapData()
        self._drawn: dict[int, list[Span]] = {}
        racks = _racks(names) if by_rack else [names]
        for nodes_per_cell, cell_width in (*_LARGE_CELLS, *_DENSITIES) if fills else _DENSITIES:
            is_too_large = len(names) * cell_width > nodes_per_cell * width * height
            if is_too_large and nodes_per_cell < _DENSITIES[-1][0]:
                continue
            self.nodes_per_cell = nodes_per_cell
            # Cells that bear their nodes' names need no label before their row.
            self._indent = 1 if cell_width > BOTH_FROM_WIDTH else label_width + 1
            self.rows = self._arrange(racks, cell_width, max(BLOCK_CELLS, width - self._indent))
            if len(self.rows) <= height:
                break
            if all(len(rack) <= self.nodes_per_cell for rack in racks) and cell_width == 1:
                racks = [names]
        self._has_gaps = cell_width > 1
        self.row_height = max(1, min(MOST_ROW_HEIGHT, height // len(self.rows))) if fills else 1
        self.height = len(self.rows) * self.row_height

    def draw(self, map_data: MapData, cursor: tuple[int, int] | None, focused: bool) -> list[Line]:
        """Give the lines of the map, reusing those that cannot have changed. `cursor` is a row and a place in it."""
        if not map_data.looks_like(self._map_data):
            self._drawn = {}
        self._map_data = map_data
        lines: list[Line] = []
        for y in range(len(self.rows)):
            if cursor and cursor[0] == y:
                lines.append(self._line(map_data, y, cursor[1], focused))
            else:
                if y not in self._drawn:
                    self._drawn[y] = self._line(map_data, y, None, focused)
                lines.append(self._drawn[y])
            lines += [[]] * (self.row_height - 1)
        return lines

    def _line(self, map_data: MapData, y: int, cursor: int | None, focused: bool) -> list[Span]:
        label = short_name(self.rows[y][0].names[0])[1 - self._indent :] if self._indent > 1 else ""
        if cursor is None:
            label_role = "dim"
        elif focused:
            label_role = "accent"
        else:
            label_role = ""
        line = [(label, label_role)]
        x = len(label)
        previous: Span | None = None
        for index, spot in enumerate(self.rows[y]):
            cell, left = map_data.cell(spot.names, spot.width), spot.x
            first = cell[0]
            # A job's letter stands once, at the start of each run of its nodes.
            if first[0].isalpha() and first == previous:
                cell[0] = ("▪", first[1])
            previous = first
            # Reversing the colours would turn an empty bar into a full one.
            if index == cursor and self._has_gaps:
                role = "accent bold" if focused else "bold"
                cell, left = [("[", role), *cell, ("]", role)], left - 1
            elif index == cursor:
                cell = restyled(cell, "cursor underline")
            if left > x:
                line.append((" " * (left - x), ""))
            line += cell
            x = left + sum(len(text) for text, _ in cell)
        return merged(line)

    def _arrange(self, racks: Sequence[Sequence[str]], cell_width: int, width: int) -> list[list[Spot]]:
        step = self.nodes_per_cell
        longest = BLOCK_CELLS if len(racks) == 1 else math.ceil(max(map(len, racks)) / step)
        block_cells = max(1, min(longest, width // cell_width))
        gap = 1 if cell_width == 1 else 2
        block_width = block_cells * cell_width + gap
        across = max(1, (width + gap) // block_width)
        block_nodes = block_cells * step
        blocks = [rack[at : at + block_nodes] for rack in racks for at in range(0, len(rack), block_nodes)]
        glyph_width = max(1, cell_width - 1)
        rows = []
        for first in range(0, len(blocks), across):
            row = []
            for place, block in enumerate(blocks[first : first + across]):
                left = self._indent + place * block_width
                for at in range(0, len(block), step):
                    row.append(Spot(left + at // step * cell_width, glyph_width, tuple(block[at : at + step])))
            rows.append(row)
        return rows


def _racks(names: Sequence[str]) -> list[Sequence[str]]:
    racks = defaultdict(list)
    for name in names:
        racks[_LAST_NUMBER.sub("", short_name(name))].append(name)
    return list(racks.values())
