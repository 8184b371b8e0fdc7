"""A node's text stays text."""

from hypothesis import given
from hypothesis import strategies as st

from clusterconsole.widgets.base.ink import text_of
from clusterconsole.widgets.logs.patterns import LogPattern
from clusterconsole.widgets.logs.text import chopped, highlighted, log_spans

PIECES = st.sampled_from(
    [b"\x1b", b"[", b"]", b"38;5;", b"48;2;", b"999", b"31", b";", b":", b"m", b"\x07", b"a", b"\t"]
)


@given(st.lists(PIECES | st.binary(max_size=3)).map(b"".join))
def test_no_control_code_is_left_in_any_line(line):
    text = "".join(text for text, _ in log_spans(line.replace(b"\n", b"")))
    assert not any(ord(character) < 0x20 or 0x7F <= ord(character) < 0xA0 for character in text)


def test_colours_become_the_themes_and_nothing_can_hide():
    assert log_spans(b"\x1b[1;31mbad\x1b[0m \x1b[8mseen")[1:] == [("bad", "fail bold"), (" ", ""), ("seen", "")]


@given(st.text("ab漢 ", max_size=40), st.integers(2, 12), st.sampled_from(["", "a", "ab"]))
def test_wrapping_and_highlighting_lose_nothing(text, width, wanted):
    spans = highlighted([(text[:5], "ok"), (text[5:], "")], LogPattern(wanted) if wanted else None)
    assert "".join(map(text_of, chopped(spans, width))) == text
    assert "".join(part for part, role in spans if role == "match") == wanted * text.count(wanted)
