"""A console whose jobs are made up, at a fixed time."""

import time

import pytest

from clusterconsole.backends.api.thread import BackendThread
from clusterconsole.console.tui import base_app
from tests.support import made_up


@pytest.fixture
def fixed_world(monkeypatch):
    real_localtime, real_call, real_batches = time.localtime, BackendThread.call, BackendThread.batches

    def answered(method, stream):
        def call(self, use_case, /, *arguments, **options):
            if use_case.__name__ in made_up.ANSWERS:
                use_case = made_up.answering(use_case.__name__, stream=stream)
            return method(self, use_case, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        patch.setattr(time, "time", lambda: made_up.NOW)
        patch.setattr(time, "localtime", lambda at=made_up.NOW: real_localtime(at))
        patch.setattr(BackendThread, "call", answered(real_call, False))
        patch.setattr(BackendThread, "batches", answered(real_batches, True))
        patch.setattr(base_app, "_terminal_has_unicode", lambda: True)
        patch.delenv("NO_COLOR", raising=False)
        patch.delenv("COLORFGBG", raising=False)
        patch.setenv("TERM", "xterm-256color")
        patch.setenv("COLORTERM", "truecolor")
        yield
    time.tzset()
