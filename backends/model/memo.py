"""Remember what was last worked out from a node's facts, which a dozen checks ask for in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from clusterconsole.backends.model.facts import NodeFacts

T = TypeVar("T")


def for_the_last_facts(pick: Callable[[NodeFacts], list[T]]) -> Callable[[NodeFacts], list[T]]:
    """Facts are matched by identity, since hashing them would cost more than is saved. Any thread may call it."""
    last: tuple[NodeFacts | None, list[T]] = None, []

    @functools.wraps(pick)
    def remembering(facts: NodeFacts) -> list[T]:
        nonlocal last
        known = last
        if known[0] is not facts:
            known = last = facts, pick(facts)
        return known[1].copy()

    return remembering
