"""Numbers as short text. Unknown is a dash."""

from __future__ import annotations

import time

from clusterconsole.backends.core.text import amount as amount

UNKNOWN = "-"


def percent(value: float | None) -> str:
    """Format a percentage, as `93%`."""
    return UNKNOWN if value is None else f"{value:.0f}%"


def celsius(value: float | None) -> str:
    """Format a temperature, as `71C`."""
    return UNKNOWN if value is None else f"{value:.0f}C"


def watts(value: float | None) -> str:
    """Format a power, as `650W` or `5.2kW`."""
    if value is None:
        return UNKNOWN
    if value < 999.5:
        return f"{value:.0f}W"
    return f"{value / 1000:.1f}kW" if value < 9950 else f"{value / 1000:.0f}kW"


def size(value_bytes: float | None) -> str:
    """Format bytes in binary units, as `1.5G`."""
    if value_bytes is None:
        return UNKNOWN
    for unit, scale in (("T", 2**40), ("G", 2**30), ("M", 2**20), ("K", 2**10)):
        if value_bytes >= scale:
            value = value_bytes / scale
            return f"{value:.1f}".removesuffix(".0") + unit if value < 10 else f"{value:.0f}{unit}"
    return f"{value_bytes:.0f}"


def bit_rate(bytes_per_s: float | None) -> str:
    """Format bytes a second as bits a second, as `400 Gb/s`."""
    if bytes_per_s is None:
        return UNKNOWN
    for unit, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6)):
        value = bytes_per_s * 8 / scale
        if value >= 0.9995:
            return f"{value:.1f} {unit}b/s" if value < 9.95 else f"{value:.0f} {unit}b/s"
    return "0"


def duration(seconds: float | None) -> str:
    """Format a length of time in at most two units, as `2h05m`."""
    if seconds is None:
        return UNKNOWN
    minutes, rest_s = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h" if days < 10 and hours else f"{days}d"
    if hours:
        return f"{hours}h{minutes:02d}m" if minutes else f"{hours}h"
    return f"{minutes}m" if minutes else f"{rest_s}s"


def age(seconds: float) -> str:
    """Format a length of time for a column of five cells."""
    return duration(seconds if seconds < 10 * 3600 else seconds - seconds % 3600)


def moment(at: float) -> str:
    """Format a timestamp: the time of day for today, else with the date."""
    try:
        then = time.localtime(at)
    except (OverflowError, OSError, ValueError):
        return UNKNOWN
    is_today = then[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if is_today else "%b %d %H:%M", then)
