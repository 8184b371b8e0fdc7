"""The first code to run on a node: it makes the bundled sources importable, without touching the disk.

The stub executes this file's text, so it may import nothing of ours.
"""

import importlib.machinery
import json
import os
import sys
import types
import zlib
from typing import Any

PACKAGE = "clusterconsole_agent"

# It holds no quote, backslash, `!` or `$`, so every shell reads it alike. The count follows it as an argument.
STUB = "import sys,zlib;exec(zlib.decompress(sys.stdin.buffer.read(int(sys.argv[1]))))"


class _BundleImporter:
    def __init__(self, sources: "dict[str, str]") -> None:
        self.sources = sources

    def path_of(self, module: str) -> "str | None":
        if module != PACKAGE and not module.startswith(PACKAGE + "."):
            return None
        parts = module.split(".")[1:]
        candidates = ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py")
        return next((path for path in candidates if path in self.sources), None)

    def find_spec(self, name: str, *_: object) -> "importlib.machinery.ModuleSpec | None":
        path = self.path_of(name)
        if path is None:
            return None
        importer: Any = self
        return importlib.machinery.ModuleSpec(name, importer, origin=path, is_package=path.endswith("__init__.py"))

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        path = str(self.path_of(module.__name__))
        exec(compile(self.sources[path], PACKAGE + "/" + path, "exec"), vars(module))


def boot(sources: "dict[str, str]", entry: str) -> None:
    """Call `entry`, such as "serve:main", from the bundle."""
    importer: Any = _BundleImporter(sources)
    sys.meta_path.insert(0, importer)
    module, function = entry.split(":")
    getattr(importlib.import_module(PACKAGE + "." + module), function)()


def bundled_sources() -> "dict[str, str]":
    """Every file of the agent, by its path inside this package."""
    for finder in sys.meta_path:
        if type(finder).__name__ == _BundleImporter.__name__:
            return dict(vars(finder)["sources"])
    top = os.path.dirname(__file__)
    sources = {}
    for folder, _, names in sorted(os.walk(top)):
        for name in sorted(names):
            if name.endswith((".py", ".c")):
                with open(os.path.join(folder, name), encoding="utf-8") as file:
                    sources[os.path.relpath(file.name, top)] = file.read()
    return sources


def payload(entry: str, level: int = 6) -> bytes:
    """What `STUB` reads in order to run `entry`."""
    sources = bundled_sources()
    call = f"\nboot(json.loads({json.dumps(sources)!r}), {entry!r})\n"
    return zlib.compress((sources["loader.py"] + call).encode("utf-8"), level)
