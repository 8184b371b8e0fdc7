"""The regular expressions that a user searches and filters a log with."""

from __future__ import annotations

import itertools
import math
import time

# Unlike `re` it takes a time limit. A search holds the interpreter, and one without end would freeze the console.
import regex

from clusterconsole.backends.core.errors import InputError
from clusterconsole.backends.core.input_first import give_way
from clusterconsole.backends.core.text import MAX_SHOWN_BYTES
from clusterconsole.backends.logs.search import lines_holding, without_escapes

# In seconds of processor time.
LINE_LIMIT_S = 0.1
BLOCK_LIMIT_S = 1.0
MARKING_LIMIT_S = 0.01
MAX_MARKS = 1000
# The library writes a counted repeat out in full.
MAX_REPEATS = 10_000

_SPECIAL = frozenset(".^$*+?{}[]\\()")


class SlowPattern(InputError):
    def __init__(self, pattern: LogPattern) -> None:
        super().__init__(f"“{pattern.text}” takes too long on this log", "Use fewer repeats, such as .* or (a+)+.")
        self.pattern = pattern


class LogPattern:
    """As in less, case counts only if it has a capital, and `!` in front asks for the lines that do not match."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._inverted = text.startswith("!") and len(text) > 1
        source = text[1:] if self._inverted else text
        self._any_case = not any(map(str.isupper, regex.sub(r"\\[pPN]\{.*?\}|\\.|\(\?P", "", source)))
        if _repeats(source) > MAX_REPEATS:
            raise InputError(f"“{text}” repeats more than {MAX_REPEATS:,} times")
        try:
            self._expression = regex.compile(source, regex.IGNORECASE if self._any_case else 0)
        # The library lets more than its own error through.
        except Exception as error:
            advice = r"A \ in front of a character such as ( or [ stands for that character."
            raise InputError(f"“{text}” is not a regular expression: {error}", advice) from None
        # Plain words are found many times faster in the bytes of a whole block.
        words = source.split("|")
        is_plain = source.isascii() and _SPECIAL.isdisjoint(source) and all(words)
        self._words = [word.encode() for word in words] if is_plain else []

    def lines(self, data: bytes) -> list[int]:
        """Find the numbers of a block's lines that match, ascending. Raises `SlowPattern`."""
        data = without_escapes(data)
        found = self._holding_words(data) if self._words else self._matching(data)
        if self._inverted:
            return sorted(set(range(data.count(b"\n"))).difference(found))
        return found

    def places(self, line: str) -> list[tuple[int, int]]:
        """Find the start and end of what matches in a line, to mark it. A slow pattern marks nothing."""
        if self._inverted:
            return []
        matches = self._expression.finditer(line, concurrent=False, timeout=MARKING_LIMIT_S)
        try:
            return sorted(found.span() for found in itertools.islice(matches, MAX_MARKS) if found[0])
        except TimeoutError:
            return []

    def _holding_words(self, data: bytes) -> list[int]:
        data = data.lower() if self._any_case else data
        return sorted({line for word in self._words for line, _, _ in lines_holding(data, word)})

    def _matching(self, data: bytes) -> list[int]:
        """Line by line, so that nothing matches across two, and the keys get their turn in between."""
        lines, search = data.decode(errors="replace").split("\n")[:-1], self._expression.search
        found, deadline = [], time.thread_time() + BLOCK_LIMIT_S
        try:
            for number, line in enumerate(lines):
                if search(line[:MAX_SHOWN_BYTES], concurrent=False, timeout=LINE_LIMIT_S):
                    found.append(number)
                if number % 16 == 15:
                    give_way()
                    if time.thread_time() > deadline:
                        raise TimeoutError
        except TimeoutError:
            raise SlowPattern(self) from None
        return found


def _repeats(source: str) -> int:
    """Bound how often any part of an expression must repeat: the counts of groups may multiply."""
    counts = [(before, int(digits[:9])) for before, digits in regex.findall(r"(?<=(.))\{0*([1-9][0-9]*)", source)]
    of_groups = math.prod(count for before, count in counts if before in ")} ")
    return of_groups * max((count for before, count in counts if before not in ")} "), default=1)
