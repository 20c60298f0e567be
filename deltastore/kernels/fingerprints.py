"""Eight bytes per row that change when any of the row's bits do, and the CPU's scan for changes.

Each column of a row is padded with zeros to pairs of 32-bit words. Half of a fingerprint is then

    total = sum((first + key1) % 2**32 * ((second + key2) % 2**32) for each pair) % 2**64
    half = total * multiplier % 2**64 >> 32

with random keys for each place in the row. The first line is the NH hash of UMAC, under which any
two rows collide for at most one choice of keys in 2**32. The second is multiply-shift hashing,
which adds two in 2**32. Each half has its own keys, so the bound is 9 in 2**64, whatever changed.

The keys are the same in every process and on every device, so ranks can compare their copies of a
table. No fingerprint is ever stored.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from deltastore.kernels.jit import Array, Code, Ids, Value, Variable, compile_kernel
from deltastore.kernels.rows import address, check_output, gather, has_whole_rows

MULTIPLIERS: list[int] = (np.frombuffer(hashlib.shake_128().digest(16), "<i8") | 1).tolist()

_ROWS = 4  # At a time. Their totals end up as the lanes of one vector.
_VECTOR_BYTES = 32
_NARROW_BYTES = 128  # Up to here, each width gets code of its own, with no inner loop.
_BYTES_AHEAD = 2048  # The CPU's own prefetching stops at every page.
_CACHE_LINE = 64


def fingerprint_keys(position: int, width: int) -> Array:
    """For the column at that position in a row, which is `width` bytes wide.

    The shape is (n, 2, 8): for each eight words of the column, the keys of each half.
    """
    size = math.ceil(width / _VECTOR_BYTES) * 2 * _VECTOR_BYTES
    random = hashlib.shake_128(str(position).encode()).digest(size)
    return np.frombuffer(random, "<u4").reshape(-1, 2, 8)


def fingerprints(columns: Sequence[Array], out: Ids | None = None) -> Ids:
    """One for each row. The columns may have any dtype, shape and strides."""
    rows = len(columns[0])
    out = np.empty(rows, np.int64) if out is None else out
    if rows >= _ROWS:
        _run(columns, out, None, ())
    elif rows:
        out[:] = fingerprints([np.concatenate([column] * _ROWS) for column in columns])[:rows]
    return out


def changed_rows(
    columns: Sequence[Array], known: Ids, scratch: Ids, out: Sequence[Array] = ()
) -> Ids:
    """The rows whose fingerprints are not the `known` ones. The result lies in `scratch`.

    `out` may have an array for each column. The same pass copies as many of the rows there as fit.
    """
    if len(known) >= _ROWS:
        return scratch[: _run(columns, known, scratch, out)]
    ids = np.flatnonzero(fingerprints(columns) != known)
    for column, target in zip(columns, out, strict=False):
        gather(column, ids[: len(target)], target[: len(ids)])
    return ids


class _Shape(NamedTuple):
    """What a kernel knows of a column beforehand. `width` is 0 where it is left to each call."""

    width: int
    tail: int


@functools.lru_cache(maxsize=256)
def _plan(position: int, width: int, stride: int) -> tuple[_Shape, Array]:
    shape = _Shape(width if stride == width <= _NARROW_BYTES else 0, width % _VECTOR_BYTES)
    return shape, fingerprint_keys(position, width)


def _run(columns: Sequence[Array], prints: Ids, ids: Ids | None, out: Sequence[Array]) -> int:
    """Checks every bound that the kernel relies on. Without `ids`, it writes the `prints`."""
    rows, room = len(prints), len(out[0]) if out else 0
    for array in (prints,) if ids is None else (prints, ids):
        if array.itemsize != 8 or array.strides != (8,) or len(array) < rows:
            raise ValueError("Fingerprints and ids must be contiguous int64, one for each row.")
    shapes, alive = [], list[Array]()
    arguments = [rows, address(prints), 0 if ids is None else address(ids), room]
    for position, column in enumerate(columns):
        if len(column) != rows or (room and len(out[position]) != room):
            raise ValueError("The columns differ in length.")
        if room:
            check_output(out[position], column)
        column = column if has_whole_rows(column) else np.ascontiguousarray(column)
        width, stride = column.nbytes // rows, column.strides[0]
        shape, keys = _plan(position, width, stride)
        target = address(out[position]) if room else 0
        shapes.append(shape)
        arguments += address(column), width, stride, address(keys), target
        alive += column, keys
    return _kernel(tuple(shapes))(*arguments)


class _Column(NamedTuple):
    """A column as the kernel sees it. The first and the last two fields are addresses."""

    start: Value
    width: Value
    stride: Value
    keys: Value
    out: Value


@functools.cache
def _kernel(shapes: tuple[_Shape, ...]) -> Callable[..., int]:
    fields = len(_Column._fields)

    def write(
        code: Code, rows: Value, prints: Value, ids: Value, room: Value, *rest: Value
    ) -> Value:
        columns = [_Column(*rest[at : at + fields]) for at in range(0, len(rest), fields)]
        for at, (width, _) in enumerate(shapes):
            if width:
                fixed = code.constant(width)
                columns[at] = columns[at]._replace(width=fixed, stride=fixed)
        count = Variable(code.constant(0))

        def report(row: Value) -> None:
            code.store(ids + count.value * 8, row)
            with code.when(count.value < room):
                for start, width, stride, _, out in columns:
                    code.copy(out + count.value * width, start + row * stride, width)
            count.value += 1

        with code.loop(code.constant(0), rows, _ROWS) as first_new:
            first = first_new.at_most(rows - _ROWS)  # The last few rows overlap those before.
            now, place = _fingerprints_at(code, first, columns, shapes), prints + first * 8
            code.prefetch(place + _BYTES_AHEAD // 2)
            with code.when(ids < 1):
                code.store(place, now)
            differ = now.differs(code.load(place, 64, _ROWS))
            with code.for_set_lanes(differ) as lane, code.when(ids.differs(0)):  # noqa: SIM117
                with code.when(first_new <= first + lane):
                    report(first + lane)
        return count.value

    return compile_kernel(write, 4 + fields * len(shapes))


def _fingerprints_at(
    code: Code, first: Value, columns: Sequence[_Column], shapes: Sequence[_Shape]
) -> Value:
    """Those of four rows, as one vector."""
    zeros = code.constant(0, 4)
    along = [[Variable(zeros) for _ in range(_ROWS)] for _ in MULTIPLIERS]  # A lane for each pair.
    across = [zeros for _ in MULTIPLIERS]  # A lane for each row.

    def add_vectors(starts: Sequence[Value], keys: Value, offset: Value) -> None:
        for half, totals in enumerate(along):
            key = code.load(keys + offset * 2 + half * _VECTOR_BYTES, 64, 4)
            for start, total in zip(starts, totals, strict=True):
                total.value += _products(code.load(start + offset, 64, 4), key)

    for column, shape in zip(columns, shapes, strict=True):
        starts = [column.start + (first + row) * column.stride for row in range(_ROWS)]
        body = column.width - shape.tail
        if shape.width:
            for offset in range(0, _ROWS * shape.width, _CACHE_LINE):
                code.prefetch(starts[0] + offset + _BYTES_AHEAD)
            for offset in range(0, shape.width - shape.tail, _VECTOR_BYTES):
                add_vectors(starts, column.keys, code.constant(offset))
        else:
            ahead = starts[0] + column.stride * _ROWS + _BYTES_AHEAD
            with code.loop(code.constant(0), body, _VECTOR_BYTES) as at:
                for offset in range(0, _ROWS * _VECTOR_BYTES, _CACHE_LINE):
                    code.prefetch(ahead + at * _ROWS + offset)
                add_vectors(starts, column.keys, at)
        for offset in range(0, shape.tail, 8):
            bits = 8 * min(8, shape.tail - offset)
            if bits == 8 * shape.width and shape.width in (1, 2, 4, 8):
                pairs = code.load(starts[0], bits, _ROWS).widen()
            else:
                pairs = code.vector([code.load(s + body + offset, bits).widen() for s in starts])
            for half in range(2):
                key = code.load(column.keys + body * 2 + half * _VECTOR_BYTES + offset)
                across[half] += _products(pairs, code.vector([key] * _ROWS))

    low, high = (
        (_sum_lanes(*(total.value for total in totals)) + rest) * multiplier
        for totals, rest, multiplier in zip(along, across, MULTIPLIERS, strict=True)
    )
    return low >> 32 | high & -(1 << 32)


def _products(pairs: Value, keys: Value) -> Value:
    keyed = (pairs.view(32, 8) + keys.view(32, 8)).view(64, 4)
    return (keyed & 0xFFFFFFFF) * (keyed >> 32)


def _sum_lanes(a: Value, b: Value, c: Value, d: Value) -> Value:
    """The sum of each vector's lanes, as the lanes of one."""
    ab, cd = (x.pick(y, [0, 4, 2, 6]) + x.pick(y, [1, 5, 3, 7]) for x, y in ((a, b), (c, d)))
    return ab.pick(cd, [0, 1, 4, 5]) + ab.pick(cd, [2, 3, 6, 7])
