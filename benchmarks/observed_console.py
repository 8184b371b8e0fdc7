"""The real command line, with a thread that reports how much work the console is doing.

Its arguments are the report's file, and then those of `clusterconsole`.
"""

import json
import sys
import threading
import time
from pathlib import Path

from clusterconsole.backends.fleet.watch import NodeWatch
from clusterconsole.console.cli import entry
from clusterconsole.console.tui import app

samples = 0
take, run_app = NodeWatch._take, app.run_app


def counted_take(watch, stale_after_s, event, blob):
    global samples
    samples += event["count"]
    take(watch, stale_after_s, event, blob)


def report(console, path):
    while True:
        screens = [screen for stack in list(console._screen_stacks.values()) for screen in stack]
        stores = [screen.logs.store for screen in screens if hasattr(screen, "logs")]
        content = {
            "at": time.monotonic(),
            "samples": samples,
            "checked": sum(bool(node.health) for node in console.fleet.nodes.values()),
            "lines": sum(store.line_count for store in stores),
        }
        path.with_suffix(".draft").write_text(json.dumps(content))
        path.with_suffix(".draft").replace(path)
        time.sleep(1)


def main():
    path = Path(sys.argv.pop(1))

    def run_observed(console):
        threading.Thread(target=report, args=(console, path), daemon=True).start()
        return run_app(console)

    NodeWatch._take, app.run_app = counted_take, run_observed
    entry.main()


if __name__ == "__main__":
    main()
