"""The first code to run on a node: it makes the bundled sources importable, without touching the disk.

The stub executes this file's text, so it may import nothing of ours.
"""

import importlib.machinery
import marshal
import os
import re
import sys
import types
import zlib
from typing import Any

PACKAGE = "clusterconsole_agent"

# It holds no quote, backslash, `!` or `$`, so every shell reads it alike. The count follows it as an argument.
STUB = "import sys,zlib;b=sys.stdin.buffer.read(int(sys.argv[1]));exec(zlib.decompress(b))"


class _BundleImporter:
    def __init__(self, archive: bytes) -> None:
        reader = zlib.decompressobj()
        entries = reader.decompress(archive).decode("utf-8").split("\0")
        self.sources = dict(zip(entries[::2], entries[1::2]))
        self.archive = archive[: len(archive) - len(reader.unused_data)]
        # What this process or its parent has compiled, marshalled, by path. Compiling is half of the time to start.
        self.compiled: "dict[str, bytes]" = marshal.loads(reader.unused_data) if reader.unused_data else {}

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
        if path in self.compiled:
            code = marshal.loads(self.compiled[path])
        else:
            code = compile(self.sources[path], PACKAGE + "/" + path, "exec")
            self.compiled[path] = marshal.dumps(code)
        exec(code, vars(module))


def boot(received: bytes, entry: str) -> None:
    """Call `entry`, such as "serve:main", from the payload that the stub received."""
    loader = zlib.decompressobj()
    loader.decompress(received)
    importer: Any = _BundleImporter(loader.unused_data)
    sys.meta_path.insert(0, importer)
    module, function = entry.split(":")
    getattr(importlib.import_module(PACKAGE + "." + module), function)()


def bundled_sources() -> "dict[str, str]":
    """Return every file of the agent as nodes get it, by its path inside this package."""
    return dict(_bundle().sources)


def payload(entry: str) -> bytes:
    """Build what `STUB` reads in order to run `entry`: this file, and then the archive, which is only passed on."""
    bundle = _bundle()
    archive: bytes = bundle.archive
    return zlib.compress(f"{bundle.sources['loader.py']}\nboot(b, {entry!r})\n".encode("utf-8")) + archive


def child_payload(entry: str) -> bytes:
    """Build a `payload` for this very interpreter, which can also run what this process has compiled."""
    return payload(entry) + marshal.dumps(_bundle().compiled.copy())


def _bundle() -> Any:
    """The one that this process was started from, or else one made from the installed files."""
    for finder in sys.meta_path:
        if type(finder).__name__ == _BundleImporter.__name__:
            return finder
    top = os.path.dirname(__file__)
    entries = []
    for folder, _, names in sorted(os.walk(top)):
        for name in sorted(names):
            if name.endswith((".py", ".c")):
                with open(os.path.join(folder, name), encoding="utf-8") as file:
                    text = file.read()
                entries += [os.path.relpath(file.name, top), _stripped(text) if name.endswith(".py") else text]
    return _BundleImporter(zlib.compress("\0".join(entries).encode("utf-8"), 4))


def _stripped(source: str) -> str:
    """Blank what never runs, which every node would have to receive and compile. Lines keep their numbers.

    Parsing would delay each command by more than this saves; a test holds these patterns to the parser's view.
    """

    def blank(match: "re.Match[str]", filler: str) -> str:
        return match.group(1) + filler + "\n" * match.group(2).count("\n")

    # One pattern for both kinds of docstring would have no fixed first character, and take twice as long.
    for before in (r"\A", r":\n +"):
        source = re.sub(f'({before})("{{3}}[^"]*(?:"(?!"")[^"]*)*"{{3}})', lambda found: blank(found, '""'), source)
    source = re.sub(r"(\nif TYPE_CHECKING:)((?:\n+    .*)+)", lambda block: blank(block, " pass"), source)
    return re.sub(r"\n *#.*", "\n", source)
