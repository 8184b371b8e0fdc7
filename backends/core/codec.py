"""Turn JSON into frozen dataclasses and back, checking types once, at the edge."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from clusterconsole.backends.core.errors import ClusterConsoleError

T = TypeVar("T")
_Decoder = Callable[[Any], Any]
_PLAIN = frozenset({int, bool, type(None)})
_LONGEST_SHARED_TEXT = 32


class TextEnum(str, enum.Enum):
    """Prints as its value on every supported Python."""

    def __str__(self) -> str:
        return str(self.value)


class MalformedRecord(ClusterConsoleError):
    """A node or a stored file gave data of the wrong shape."""


def decode(kind: type[T], data: object) -> T:
    """Build a `kind` from JSON, or raise MalformedRecord.

    Unknown keys are ignored and missing ones take their defaults, so formats can grow.
    """
    return _decode(kind, data, complete=False)


def decode_complete(kind: type[T], data: object) -> T:
    """Decode what comes from our own version, where a missing key is an error even if its field has a default."""
    return _decode(kind, data, complete=True)


def _decode(kind: type[T], data: object, complete: bool) -> T:
    try:
        return typing.cast(T, _decoder(typing.cast(Any, kind), complete)(data))
    except (TypeError, ValueError, OverflowError) as error:
        raise MalformedRecord(f"malformed {kind.__name__}: {error}") from error


def encode(value: object) -> Any:
    """Turn dataclasses, enums and collections into the JSON values that `decode` reads."""
    if type(value) in _PLAIN:
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): encode(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        return sorted(encode(item) for item in value)
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    return value


@functools.cache
def _decoder(kind: Any, complete: bool) -> _Decoder:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda data: data
    if origin in (types.UnionType, typing.Union):
        (present,) = (_decoder(argument, complete) for argument in arguments if argument is not type(None))
        return lambda data: None if data is None else present(data)
    if origin in (tuple, frozenset):
        item = _decoder(arguments[0], complete)
        return lambda data: origin(map(item, _expect(list, data)))
    if origin in (Mapping, dict):
        key, value = int if arguments[0] is int else _decoder(arguments[0], complete), _decoder(arguments[1], complete)
        return lambda data: {key(name): value(entry) for name, entry in _expect(dict, data).items()}
    if dataclasses.is_dataclass(kind):
        return _record_decoder(kind, complete)
    if issubclass(kind, enum.Enum):
        return typing.cast(_Decoder, kind)
    if kind is str:
        return _decode_text
    return _decode_float if kind is float else functools.partial(_expect, kind)


def _record_decoder(kind: Any, complete: bool) -> _Decoder:
    hints = typing.get_type_hints(kind)
    fields = {field.name: _decoder(hints[field.name], complete) for field in dataclasses.fields(kind) if field.init}

    # Most values are of a type that needs no work, and a large fleet sends ten thousand of them a second.
    ready = {name: _PLAIN.intersection(_alternatives(hints[name])) for name in fields}

    def decode_record(data: Any) -> Any:
        values = {
            name: value if type(value) in ready[name] else fields[name](value)
            for name, value in _expect(dict, data).items()
            if name in fields
        }
        if complete and len(values) < len(fields):
            raise ValueError(f"it lacks {', '.join(sorted(fields.keys() - values.keys()))}")
        return kind(**values)

    return decode_record


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else (kind,)


def _decode_text(data: Any) -> str:
    """Like nodes send the same few words, which would otherwise take 20 kB for each."""
    return _shared(data) if type(data) is str and len(data) <= _LONGEST_SHARED_TEXT else _expect(str, data)


# Unlike `sys.intern` in Python 3.12, it lets go of what it no longer meets.
@functools.lru_cache(maxsize=4096)
def _shared(text: str) -> str:
    return text


def _decode_float(data: Any) -> float:
    if type(data) not in (int, float) or not math.isfinite(data):
        raise TypeError(f"expected a number, found {type(data).__name__}")
    return float(data)


def _expect(kind: type, data: Any) -> Any:
    if type(data) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(data).__name__}")
    return data
