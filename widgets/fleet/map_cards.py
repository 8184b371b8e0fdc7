"""The map of a small fleet: a card for each node, with a bar for each GPU."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from clusterconsole.backends.fleet.state import Condition, NodeState
from clusterconsole.backends.model.fabric import fabric_ports
from clusterconsole.backends.telemetry.samples import NodeTelemetry, percent_of
from clusterconsole.widgets.base import glyphs, units
from clusterconsole.widgets.base.ink import Line, Span, fit, joined, restyled, spread, width_of
from clusterconsole.widgets.fleet.map_cells import Spot
from clusterconsole.widgets.fleet.map_data import MapData
from clusterconsole.widgets.fleet.metrics import heat
from clusterconsole.widgets.node.text import device_fault, doing, ports_up, staleness

MAX_CARDS = 32
MAX_CARDS_ZOOMED = 256
# Beside the name of a card that has no footer.
FIGURE_WIDTH = 4
MAX_WIDTH = 64
MOST_UPRIGHT_LINES = 6
DETAIL_FROM_WIDTH = 38
# Wide enough that a figure belongs to the bar before it, and not to the label after it.
BETWEEN_BARS = "    "


class Gauge(NamedTuple):
    """One bar of a card."""

    label: str
    share: float | None
    text: str
    fault: Span | None = None
    # For a wide card.
    detail: str = ""
    # The role of a value that is too hot.
    heat: str = ""


class CardShape(NamedTuple):
    # The bars stand in this many columns, or with 0 upright, side by side.
    columns: int
    least_width: int
    footer: bool = True
    # The height of upright bars.
    lines: int = 1


_SHAPES = (
    CardShape(1, DETAIL_FROM_WIDTH),
    CardShape(1, 22),
    CardShape(2, 28),
    CardShape(0, 18),
    CardShape(0, 0, footer=False),
)


class Cards:
    """The places of the nodes' cards, in one shape."""

    nodes_per_cell = 1

    def __init__(self, names: Sequence[str], width: int, devices: int, shape: CardShape) -> None:
        self._columns = shape.columns
        self._has_footer = shape.footer
        self._map_data = MapData()
        self._drawn: dict[int, list[Line]] = {}
        self._bar_lines = math.ceil(devices / shape.columns) if shape.columns else shape.lines
        longest_name = min(24, max(map(len, names)))
        title_width = longest_name + 4 + (0 if shape.footer else FIGURE_WIDTH)
        least_width = max(title_width, shape.least_width, 0 if shape.columns else devices + 3)
        most_across = max(1, (width + 1) // (least_width + 1))
        row_count = math.ceil(len(names) / most_across)
        across = math.ceil(len(names) / row_count)
        row_width = min(across * (MAX_WIDTH + 1), width + 1)
        edges = [place * row_width // across for place in range(across + 1)]
        # The title, the bars, the footer and a blank line.
        self.row_height = 1 + self._bar_lines + (1 if shape.footer else 0) + 1
        self.height = row_count * self.row_height - 1
        self.rows: list[list[Spot]] = []
        for first in range(0, len(names), across):
            in_row = enumerate(names[first : first + across])
            self.rows.append([Spot(edges[x], edges[x + 1] - edges[x] - 1, (name,)) for x, name in in_row])

    def draw(self, map_data: MapData, cursor: tuple[int, int] | None, focused: bool) -> list[Line]:
        """Give the lines of all cards. `cursor` is a row and a place in it."""
        if map_data is not self._map_data:
            self._map_data, self._drawn = map_data, {}
        lines: list[Line] = []
        for y, row in enumerate(self.rows):
            has_cursor = bool(cursor and cursor[0] == y)
            if has_cursor or y not in self._drawn:
                cards = [self._card(map_data, spot, cursor == (y, x), focused) for x, spot in enumerate(row)]
                self._drawn[y] = [joined(parts, " ") for parts in zip(*cards, strict=True)]
            lines += [*(self._drawn.pop(y) if has_cursor else self._drawn[y]), []]
        return lines[:-1]

    def _card(self, map_data: MapData, spot: Spot, here: bool, focused: bool) -> list[Line]:
        node, width = map_data.fleet.nodes[spot.names[0]], spot.width - 2
        title, *body = self._contents(map_data, node, width, highlighted=here and focused)
        if not map_data.is_shown(node.name):
            tint = "dim"
        elif here:
            tint = "cursor"
        else:
            tint = "card"
        pointer = glyphs.cursor(focused) if here else " "
        mark = glyphs.MARK if node.name in map_data.marks else " "
        lines: list[Line] = [[pointer, *fit(title, width), mark]]
        lines += [[" ", *fit(line, width), " "] for line in body]
        return [restyled(line, tint) for line in lines]

    def _contents(self, map_data: MapData, node: NodeState, width: int, *, highlighted: bool) -> list[Line]:
        telemetry = map_data.fleet.live(node.name)
        gauges = _gauges(node, telemetry, map_data.metric) if telemetry else []
        badge = map_data.job_badges.get(node.jobs[0].id) if node.jobs else None
        title: Line = [glyphs.glyph(node.condition), " ", (node.name, "bold accent" if highlighted else "bold")]
        figure = map_data.figure(node.name) if telemetry else ""
        figure_role = glyphs.heat(telemetry.load.temperature_c) if telemetry and map_data.metric == "temp" else ""
        # Upright bars have no figures of their own, and a fault takes the footer's.
        is_figureless = not self._columns and (node.trouble or node.exclusion)
        shows_figure = not self._has_footer or (is_figureless and map_data.is_numeric and figure)
        beside = [(figure, figure_role)] if shows_figure else doing(node, badge)
        room = width - width_of(title) - 1
        if not shows_figure and width_of(beside) > room > FIGURE_WIDTH:
            beside = fit(beside, room)
        lines: list[Line] = [spread(title, beside, width)]
        if self._columns:
            role = badge[1] if badge and map_data.metric == "job" else "busy"
            lines += self._bars(gauges, width, role)
        else:
            lines += [_upright(gauges, width, level, self._bar_lines) for level in reversed(range(self._bar_lines))]
        if self._has_footer:
            lines.append(_footer(node, map_data, width))
        return lines

    def _bars(self, gauges: list[Gauge], width: int, role: str) -> list[Line]:
        each = (width - len(BETWEEN_BARS) * (self._columns - 1)) // self._columns
        label_width = max((len(gauge.label) for gauge in gauges), default=0)
        return [
            joined((_bar(gauge, label_width, each, role) for gauge in gauges[y :: self._bar_lines]), BETWEEN_BARS)
            for y in range(self._bar_lines)
        ]


def fitting_cards(names: Sequence[str], devices: int, width: int, height: int, *, fills: bool = False) -> Cards | None:
    """Lay the cards out in the fullest shape that fits. None if there are too many nodes for any."""
    if len(names) > (MAX_CARDS_ZOOMED if fills else MAX_CARDS):
        return None
    for shape in _SHAPES:
        cards = Cards(names, width, devices, shape)
        if cards.height > height:
            continue
        if fills and not shape.columns:
            lines = min(MOST_UPRIGHT_LINES, 1 + (height - cards.height) // len(cards.rows))
            return Cards(names, width, devices, shape._replace(lines=lines))
        # The room that a zoom leaves goes to more rows of wider cards.
        for least_width in range(MAX_WIDTH, shape.least_width, -1) if fills else ():
            wider = Cards(names, width, devices, shape._replace(least_width=least_width))
            if wider.height <= height and (len(wider.rows[0]) + 0.5) * MAX_WIDTH > width:
                return wider
        return cards
    return None


def _gauges(node: NodeState, telemetry: NodeTelemetry, metric: str) -> list[Gauge]:
    sample = telemetry.sample
    port_gauges = _port_gauges(node, telemetry) if metric == "ib" else []
    if port_gauges:
        return port_gauges
    if not sample.gpu_count:
        memory_pct = percent_of(sample.memory_used_bytes, sample.memory_total_bytes)
        return [_percent_gauge("CPU", sample.cpu_pct), _percent_gauge("RAM", memory_pct)]
    return _gpu_gauges(node, telemetry, metric)


def _port_gauges(node: NodeState, telemetry: NodeTelemetry) -> list[Gauge]:
    fabric = {(port.device, port.port) for port in fabric_ports(node.facts)} if node.facts else None
    gauges: list[Gauge] = []
    for port, line_rate in zip(telemetry.sample.ib, telemetry.capacities.line_bytes_per_s, strict=True):
        if fabric is None or (port.device, port.port) in fabric:
            fault = glyphs.FAIL if port.active is False else None
            gauges.append(_percent_gauge(str(len(gauges)), percent_of(port.tx_bytes_per_s, line_rate), fault))
    return gauges


def _gpu_gauges(node: NodeState, telemetry: NodeTelemetry, metric: str) -> list[Gauge]:
    capacities = {gpu.index: gpu.memory_total_bytes for gpu in node.facts.gpus} if node.facts else {}
    gauges = []
    for gpu in telemetry.sample.gpus:
        label, fault = str(gpu.index), device_fault(node, gpu.index, lost=gpu.lost)
        used, capacity = gpu.memory_used_bytes, capacities.get(gpu.index)
        memory = "0G" if used == 0 else units.size(used)
        other = units.percent(gpu.utilization_pct) if metric == "temp" else units.celsius(gpu.temperature_c)
        detail = f"{memory:>6}{other:>5}{units.watts(gpu.power_w):>6}"
        if gpu.lost:
            gauge = Gauge(label, None, "lost")
        elif metric == "temp":
            gauge = Gauge(
                label, heat(gpu.temperature_c), units.celsius(gpu.temperature_c), heat=glyphs.heat(gpu.temperature_c)
            )
        elif metric == "memory":
            gauge = _percent_gauge(label, percent_of(used, capacity))
        else:
            gauge = _percent_gauge(label, gpu.utilization_pct)
        gauges.append(gauge._replace(fault=fault, detail=detail))
    return gauges


def _percent_gauge(label: str, percent: float | None, fault: Span | None = None) -> Gauge:
    return Gauge(label, None if percent is None else percent / 100, units.percent(percent), fault)


def _bar(gauge: Gauge, label_width: int, width: int, role: str) -> Line:
    text_role = "" if gauge.share else "dim"
    if gauge.fault:
        text_role = gauge.fault[1]
    detail = gauge.detail if width >= DETAIL_FROM_WIDTH - 2 else ""
    return [
        (gauge.label.rjust(label_width), "dim"),
        gauge.fault or " ",
        *glyphs.bar(gauge.share, width - label_width - 6 - len(detail), gauge.heat or role),
        (gauge.text.rjust(5), text_role),
        (detail, "dim"),
    ]


def _upright(gauges: list[Gauge], width: int, level: int, lines: int) -> Line:
    """One line of the bars. Level 0 is the lowest."""
    each = max(1, width // max(1, len(gauges)))
    line = []
    for gauge in gauges:
        filled = None if gauge.share is None else gauge.share * lines - level
        bar = " " if level and (filled or 0) <= 0 else glyphs.block(filled)[0]
        role = glyphs.block(gauge.share)[1]
        fault = [gauge.fault if level == 0 else (" ", "")] if gauge.fault else []
        line += [*fault, ((bar * (max(1, each - 1) - len(fault))).ljust(each - len(fault)), gauge.heat or role)]
    return line


def _footer(node: NodeState, map_data: MapData, width: int) -> Line:
    if node.exclusion:
        return [(node.exclusion.reason, "dim")]
    if (trouble := node.trouble) and not map_data.are_faults_told:
        return [(_shortened_trouble(node, trouble, width), glyphs.emphasis(node.condition))]
    if node.condition is Condition.CONNECTING:
        return []
    telemetry = map_data.fleet.live(node.name)
    if not telemetry:
        return staleness(node, map_data.fleet)
    if not telemetry.sample.gpu_count:
        return [("no GPUs", "dim")]
    summary = telemetry.load
    temperature = (units.celsius(summary.temperature_c), glyphs.heat(summary.temperature_c) or "dim")
    left = [temperature, (f" · mem {units.percent(summary.memory_pct)}", "dim")]
    ports_text, ports_role = ports_up(node)
    right = [(f"IB {ports_text}", ports_role or "dim")] if telemetry.sample.devices else []
    return spread(left, right, width)


def _shortened_trouble(node: NodeState, trouble: str, width: int) -> str:
    """The longest form that fits a card. The list of issues has it in full."""
    first_clause = re.split(r", | \(|; ", trouble)[0]
    for text in (trouble, first_clause):
        if len(text) <= width:
            return text
    if node.error:
        return "not reached"
    check = node.worst_check
    return check.id if check else trouble
