"""Ask where to save some text, and save it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from textual.app import App

from clusterconsole.backends.atomic import replace_file
from clusterconsole.backends.plaintext import plain
from clusterconsole.console.dialogs.base import AskText, Confirm


async def save_text(app: App[Any], what: str, suggestion: str, make_text: Callable[[], Awaitable[str]]) -> None:
    """Use it inside `attempt`. It asks first, so that keys typed ahead reach the dialog."""
    answer = await app.push_screen_wait(AskText(f"Save {what} as", [[("On this machine.", "dim")]], value=suggestion))
    if not answer or not answer.strip():
        return
    path = Path(os.path.expanduser(answer.strip())).absolute()
    if path.is_file() and not await app.push_screen_wait(Confirm("Replace the file?", [[str(path)]], "Replace")):
        return
    await asyncio.to_thread(replace_file, path, plain(await make_text()).encode())
    app.notify(f"Saved {what} to {path}")
