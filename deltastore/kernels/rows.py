"""Finds rows by their flags, copies rows by their ids, and cuts words into planes of bytes."""

import ctypes
import functools
import math
from collections.abc import Callable

import numpy as np

from deltastore.kernels.jit import Array, Code, Ids, Value, Variable, compile_kernel

_ROWS_AHEAD = 24  # So many cache misses are under way at once.
_FLAGS_AT_ONCE = _WORDS_AT_ONCE = 32
_NARROW_BYTES = 256  # Up to here, each width gets code of its own.


def has_whole_rows(array: Array) -> bool:
    """Whether each row's bytes lie together. The rows themselves may be any distance apart."""
    return array.flags.c_contiguous or array[:1].flags.c_contiguous


def row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * array.itemsize


def address(array: Array) -> int:
    """It is valid only for as long as the caller holds on to the array."""
    # NumPy's ABI has the pointer right after the object's header. `ctypes.data` is 5x slower.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def check_output(out: Array, like: Array) -> None:
    flags, fits = out.flags, out.dtype == like.dtype and out.shape[1:] == like.shape[1:]
    if not (fits and flags.c_contiguous and flags.writeable):
        raise ValueError("The output is not laid out as the kernel writes it.")


def gather(column: Array, ids: Ids, out: Array) -> None:
    """Does `out[:] = column[ids]`."""
    if not has_whole_rows(column) or not out.flags.c_contiguous:
        out[:] = column[ids]
        return
    check_output(out, column)
    ids = np.ascontiguousarray(ids, np.int64)
    rows = address(column), column.strides[0], row_bytes(column), len(column)
    if len(out) != len(ids) or _gather_kernel()(*rows, address(ids), len(ids), address(out)):
        raise IndexError("The ids do not fit the column and its output.")


def scatter(column: Array, ids: Ids, values: Array) -> None:
    """Does `column[ids] = values`."""
    like = values.dtype == column.dtype and values.shape == (len(ids), *column.shape[1:])
    if not (like and has_whole_rows(column) and has_whole_rows(values) and column.flags.writeable):
        column[ids] = values
        return
    ids, width = np.ascontiguousarray(ids, np.int64), row_bytes(column)
    kernel = _scatter_kernel(width if width <= _NARROW_BYTES else 0)
    target, source = (address(column), column.strides[0]), (address(values), values.strides[0])
    if kernel(*target, *source, width, len(column), address(ids), len(ids)):
        raise IndexError("The ids do not fit the column.")


def split_planes(words: Array, out: Array) -> None:
    """Does `out[:] = words.reshape(-1, 4).T`, for bytes."""
    check_output(out, np.empty((0, len(words) // 4), np.uint8))
    if words.strides != (1,) or out.size != len(words) or len(out) != 4:
        raise ValueError("The words must be contiguous bytes, and as many as the planes hold.")
    _planes_kernel()(address(words), out.shape[1], address(out))


def flagged(flags: Array, scratch: Ids) -> Ids:
    """Does `np.flatnonzero(flags)`, in `scratch`.

    It reads each flag once. NumPy counts first and collects second, so a flag that another thread
    sets in between would push one out of the result, or overrun it.
    """
    check_output(scratch, np.empty(0, np.int64))
    if flags.strides != (1,) or len(scratch) < len(flags):
        raise ValueError("The flags must be contiguous bytes, and no more than the scratch holds.")
    return scratch[: _flagged_kernel()(address(flags), len(flags), address(scratch))]


@functools.cache
def _gather_kernel() -> Callable[..., int]:
    def write(code: Code, *arguments: Value) -> Value:
        """Returns how many ids were out of range."""
        source, stride, width, rows, ids, count, out = arguments
        refused = Variable(code.constant(0))
        with code.loop(code.constant(0), count) as at:
            later = source + code.load(ids + (at + _ROWS_AHEAD).at_most(count - 1) * 8) * stride
            code.prefetch(later)
            code.prefetch(later + width - 1)
            row = code.load(ids + at * 8)
            refused.value += 1
            with code.when(row < rows):
                code.copy(out + at * width, source + row * stride, width)
                refused.value -= 1
        return refused.value

    return compile_kernel(write, 7)


@functools.cache
def _flagged_kernel() -> Callable[..., int]:
    def write(code: Code, flags: Value, size: Value, out: Value) -> Value:
        count = Variable(code.constant(0))

        def search(start: Value, stop: Value, lanes: int) -> None:
            with code.loop(start, stop, lanes) as first:
                are_set = code.load(flags + first, 8, lanes).differs(0)
                with code.for_set_lanes(are_set) as lane:
                    code.store(out + count.value * 8, first + lane)
                    count.value += 1

        rest = size & -_FLAGS_AT_ONCE
        search(code.constant(0), rest, _FLAGS_AT_ONCE)
        search(rest, size, 1)
        return count.value

    return compile_kernel(write, 3)


@functools.cache
def _scatter_kernel(fixed_width: int) -> Callable[..., int]:
    def write(code: Code, *arguments: Value) -> Value:
        """Returns how many ids were out of range."""
        target, stride, source, source_stride, width, rows, ids, count = arguments
        width = code.constant(fixed_width) if fixed_width else width
        refused = Variable(code.constant(0))
        with code.loop(code.constant(0), count) as at:
            later = target + code.load(ids + (at + _ROWS_AHEAD).at_most(count - 1) * 8) * stride
            code.prefetch(later)
            code.prefetch(later + width - 1)
            row = code.load(ids + at * 8)
            refused.value += 1
            with code.when(row < rows):
                code.copy(target + row * stride, source + at * source_stride, width)
                refused.value -= 1
        return refused.value

    return compile_kernel(write, 8)


@functools.cache
def _planes_kernel() -> Callable[..., int]:
    def write(code: Code, words: Value, count: Value, out: Value) -> None:
        def split(start: Value, stop: Value, lanes: int) -> None:
            with code.loop(start, stop, lanes) as first:
                some = code.load(words + first * 4, 8, 4 * lanes)
                for plane in range(4):
                    picked = some.pick(some, range(plane, 4 * lanes, 4))
                    code.store(out + count * plane + first, picked)

        rest = count & -_WORDS_AT_ONCE
        split(code.constant(0), rest, _WORDS_AT_ONCE)
        split(rest, count, 1)

    return compile_kernel(write, 3)
