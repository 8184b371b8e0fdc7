from types import SimpleNamespace

import pytest

from clusterconsole.backends.core import input_first
from clusterconsole.backends.core.input_first import PAUSE_S


def test_work_pauses_for_a_key_and_a_held_key_leaves_it_half_of_the_time(monkeypatch):
    clock = SimpleNamespace(now=100.0, paused_s=0.0)

    def sleep(seconds):
        clock.now, clock.paused_s = clock.now + seconds, clock.paused_s + seconds

    monkeypatch.setattr(input_first, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(input_first, "_paused_until", 0.0)
    assert (list(input_first.giving_way("abc")), clock.paused_s) == (["a", "b", "c"], 0)
    for _ in input_first.giving_way(range(1000)):
        clock.now += PAUSE_S / 20
        input_first.note_input()
    assert clock.paused_s / (clock.now - 100) == pytest.approx(0.5, abs=0.03)
