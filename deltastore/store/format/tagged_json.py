"""Python values as tagged JSON plus arrays, so that a store never needs pickle.

What JSON cannot say is written as `{"$": tag, "value": value}`. Arrays are set aside, and the JSON
refers to them by position.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from deltastore.errors import UnsupportedError
from deltastore.storage import DTYPE_NAMES, in_native_order

_TAG = "$"
_DEEPEST = 64
_MOST_VALUES = 1 << 26
_AS_THEY_ARE = frozenset([type(None), bool, str])
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


@dataclass(frozen=True)
class Tagged:
    """A value whose meaning a higher package knows, such as a torch tensor.

    `hints` is JSON that goes beside the tag and the value, and that a reader may ignore.
    """

    tag: str
    value: Any
    hints: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FutureArray:
    """Takes an array's place. Whoever encodes one puts the array there before it is written."""

    source: Any


Revive = Callable[[str, Any, Mapping[str, Any]], Any]
"""Rebuilds a value from the three fields of its `Tagged`."""


class Encoded(NamedTuple):
    """`node` is strict JSON, and refers to `arrays` by position.

    They are not copies. Until a save has copied them, those on a device are torch's tensors.
    """

    node: Any
    arrays: Sequence[Any]


def encode_tagged(
    value: Any,
    where: str,
    convert: Callable[[Any], Any] | None = None,
    *,
    most_values: int = _MOST_VALUES,
) -> Encoded:
    """`where` names the value in errors.

    `convert` turns a value of an unknown type into a storable one, or returns it as it is.
    """
    encoder = _Encoder(convert, most_values)
    try:
        return Encoded(encoder.visit(value, 0), encoder.arrays)
    except _Refused as refusal:
        path = where + "".join(reversed(refusal.path))
        raise UnsupportedError(f"{path[:200]} {refusal}") from None


class _Refused(Exception):
    """Collects its `path` on the way out, so that no path is made for values that are fine."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str] = []


class _Encoder:
    def __init__(self, convert: Callable[[Any], Any] | None, most_values: int) -> None:
        self._convert, self._most_values = convert, most_values
        self._values = 0
        self.arrays: list[Any] = []

    def visit(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if (kind is dict or kind is list) and not value:
            return kind()
        if kind is dict and _TAG not in value and set(map(type, value)) == {str}:
            return dict(zip(value, self._each(value.items(), depth), strict=True))
        if kind is list:
            return self._each(enumerate(value), depth)
        if kind in _AS_THEY_ARE:
            return value
        if kind is int:
            return value if abs(value) < 1 << 63 else _node("int", hex(value))
        if kind is float:
            return value if math.isfinite(value) else _node("float", repr(value))
        if kind in _MAPPINGS.values():
            return _node(kind.__name__, self._pairs(value, depth))
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return _node("defaultdict", [value.default_factory.__name__, self._pairs(value, depth)])
        if kind in _SEQUENCES.values():
            return _node(kind.__name__, self._each(enumerate(value), depth))
        if kind is deque:
            return _node("deque", [self._each(enumerate(value), depth), value.maxlen])
        if kind is bytes:
            return _node("bytes", base64.b64encode(value).decode())
        if kind is Tagged:
            return _node(value.tag, self.visit(value.value, depth + 1)) | dict(value.hints)
        if kind is FutureArray:
            self.arrays.append(value.source)
            return _node("array", len(self.arrays) - 1)
        converted = value if self._convert is None else self._convert(value)
        if converted is not value:
            return self.visit(converted, depth + 1)
        from_numpy = kind is np.ndarray or isinstance(value, np.generic)
        if from_numpy and value.dtype.name in DTYPE_NAMES:
            self.arrays.append(in_native_order(np.asarray(value)))
            return _node("array" if kind is np.ndarray else "scalar", len(self.arrays) - 1)
        raise _Refused(
            f"is a {kind.__qualname__}, which cannot be stored without pickle. "
            "Use numbers, strings, bytes, tensors, arrays and built-in containers of them."
        )

    def _each(self, items: Iterable[tuple[Any, Any]], depth: int) -> list[Any]:
        """The nodes of a container's values. The keys only name them in errors."""
        if depth > _DEEPEST:
            raise _Refused("is nested too deeply, or contains itself.")
        nodes = []
        for key, item in items:
            kind = type(item)
            if kind not in _AS_THEY_ARE and not (kind in (int, float) and abs(item) < 1 << 63):
                try:
                    item = self.visit(item, depth + 1)
                except _Refused as refusal:
                    refusal.path.append(f"[{key!r}]")
                    raise
            nodes.append(item)
        self._values += len(nodes)
        if self._values > self._most_values:
            raise _Refused(f"takes it past {self._most_values:,} values. Use arrays in state=.")
        return nodes

    def _pairs(self, mapping: Mapping[Any, Any], depth: int) -> list[Any]:
        keys = self._each(zip(mapping, mapping, strict=True), depth)
        return list(map(list, zip(keys, self._each(mapping.items(), depth), strict=True)))


def decode_tagged(node: Any, arrays: Sequence[Any] = (), revive: Revive = Tagged) -> Any:
    """Undoes `encode_tagged`. A malformed node raises one of MALFORMED."""

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        if _TAG not in node:
            return {key: visit(item) for key, item in node.items()}
        tag, value = node[_TAG], visit(node["value"])
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](list(value))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(value))
        match tag:
            case "int":
                return int(value, 16)
            case "float":
                return float(value)
            case "bytes":
                return base64.b64decode(value)
            case "defaultdict":
                return defaultdict(_FACTORIES[value[0]], value[1])
            case "deque":
                return deque(*value)
            case "array":
                return arrays[value]
            case "scalar":
                return arrays[value][()]
        return revive(tag, value, {k: v for k, v in node.items() if k not in (_TAG, "value")})

    return visit(node)


MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


def tag_of(node: Any) -> str | None:
    return node.get(_TAG) if isinstance(node, dict) else None


def _node(tag: str, value: Any) -> dict[str, Any]:
    return {_TAG: tag, "value": value}
