"""The scan as a Triton kernel: one launch reads all columns of a shard, once."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from deltastore.kernels import MULTIPLIERS
from deltastore.trackers.torch_scan import device_keys

_UNITS = {4: torch.int32, 2: torch.int16, 1: torch.uint8}
_WORDS_PER_TILE = 4096
_MOST_WORDS_PER_ROW = 128  # Of a tile. Wider rows take several.


def scan_in_triton(columns: Sequence[Tensor], prints: Tensor, flags: Tensor | None) -> None:
    """A `Kernel`. All are on one device, and each row of a column is contiguous."""
    arguments = kernel_arguments(columns, prints, flags)
    with torch.cuda.device_of(prints):
        scan_kernel[(triton.cdiv(len(prints), arguments["TILE_ROWS"]),)](**arguments)


def kernel_arguments(
    columns: Sequence[Tensor], prints: Tensor, flags: Tensor | None
) -> dict[str, Any]:
    units, widths = [_in_widest_units(c) for c in columns], [c[:1].nbytes for c in columns]
    tiles = [
        min(2 * triton.next_power_of_2(triton.cdiv(w, 8)), _MOST_WORDS_PER_ROW) for w in widths
    ]
    return {
        "columns": tuple(units),
        "strides": tuple(each.stride(0) for each in units),
        "widths": tuple(each.shape[1] for each in units),
        "keys": tuple(device_keys(at, width, prints.device) for at, width in enumerate(widths)),
        "prints": prints,
        "flags": flags,
        "rows": len(prints),
        "TILE_ROWS": _WORDS_PER_TILE // max(8, *tiles),
        "TILE_WORDS": tuple(map(tl.constexpr, tiles)),
        "MULTIPLIERS": tuple(map(tl.constexpr, MULTIPLIERS)),
    }


def _in_widest_units(column: Tensor) -> Tensor:
    """The rows' bits as the largest integers, of up to four bytes, that their alignment allows."""
    size, count = column.itemsize, math.prod(column.shape[1:])
    raw = column.as_strided((len(column), count), (column.stride(0), 1)).view(torch.uint8)
    edges = (column.data_ptr(), raw.storage_offset(), column.stride(0) * size, count * size)
    return raw.view(_UNITS[math.gcd(4, *edges)])


@triton.jit
def scan_kernel(
    columns: tl.tuple,
    strides: tl.tuple,
    widths: tl.tuple,
    keys: tl.tuple,
    prints: tl.tensor,
    flags: tl.tensor,
    rows: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    exists = row < rows
    low, high = tl.zeros([TILE_ROWS], tl.uint64), tl.zeros([TILE_ROWS], tl.uint64)
    for at in tl.static_range(len(columns)):
        starts = columns[at] + row * strides[at]
        low, high = _add_column(low, high, starts, exists, widths[at], keys[at], TILE_WORDS[at])
    low, high = low.to(tl.int64) * MULTIPLIERS[0], high.to(tl.int64) * MULTIPLIERS[1]
    now = (low.to(tl.uint64) >> 32).to(tl.int64) | (high >> 32 << 32)
    if flags is None:
        tl.store(prints + row, now, exists)
    else:
        tl.store(flags + row, now != tl.load(prints + row, exists), exists)


@triton.jit
def _add_column(
    low: tl.tensor,
    high: tl.tensor,
    starts: tl.tensor,
    exists: tl.tensor,
    width: tl.tensor,
    keys: tl.tensor,
    TILE_WORDS: tl.constexpr,
) -> tl.tuple:
    """`width` counts the units that `starts` point to."""
    BITS: tl.constexpr = starts.dtype.element_ty.primitive_bitwidth
    PER_WORD: tl.constexpr = 32 // BITS
    words = (width + 2 * PER_WORD - 1) // (2 * PER_WORD) * 2
    second_half = keys + (words + 7) // 8 * 8
    first = 0
    while first < words:
        word = first + tl.arange(0, TILE_WORDS)
        tile = tl.zeros([starts.shape[0], TILE_WORDS], tl.uint32)
        for part in tl.static_range(PER_WORD):
            unit = word * PER_WORD + part
            inside = exists[:, None] & (unit < width)[None, :]
            bits = tl.load(starts[:, None] + unit[None, :], inside, 0).to(tl.uint32)
            tile |= (bits & ((1 << BITS) - 1)) << (part * BITS)
        low += _sum_of_products(tile, tl.load(keys + word, word < words, 0))
        high += _sum_of_products(tile, tl.load(second_half + word, word < words, 0))
        first += TILE_WORDS
    return low, high


@triton.jit
def _sum_of_products(tile: tl.tensor, keys: tl.tensor) -> tl.tensor:
    keyed = tile + keys.to(tl.uint32)[None, :]
    first, second = tl.split(tl.reshape(keyed, [tile.shape[0], tile.shape[1] // 2, 2]))
    return tl.sum(first.to(tl.uint64) * second.to(tl.uint64), 1)
