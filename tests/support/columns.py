"""Columns of every dtype, width and stride, for the kernels that scan them."""

import ctypes
import mmap

import numpy as np
import torch

DTYPES = [torch.float32, torch.bfloat16, torch.uint8, torch.int64, torch.complex128]
LAYOUTS = {
    "packed": lambda rows, width, make: make(rows, width),
    "padded": lambda rows, width, make: make(rows, width + 3)[:, 3:],
    "every other row": lambda rows, width, make: make(2 * rows, width)[1::2],
    "transposed": lambda rows, width, make: make(width, rows).t(),
    "one row, expanded": lambda rows, width, make: make(1, width).expand(rows, width),
    "one value per row": lambda rows, width, make: make(rows, width)[:, -1],
    "three dimensions": lambda rows, width, make: make(rows, 2 * width).view(rows, 2, width),
}


def column(rows, width, dtype=torch.float32, layout="packed", seed=0):
    """Random bits. Its last byte is the last before a page that faults."""

    def make(*shape):
        memory = fenced(int(np.prod(shape)) * dtype.itemsize)
        memory[:] = np.random.default_rng(seed).integers(256, size=len(memory))
        return torch.from_numpy(memory).view(dtype).view(shape)

    return LAYOUTS[layout](rows, width, make)


def fenced(size, at_start=False):
    """Bytes that end, or start, at a page which may be neither read nor written."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + -size % page + 2 * page), np.uint8)
    for fence in (memory[:page], memory[-page:]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0)
    return memory[page:][:size] if at_start else memory[len(memory) - page - size : -page]


def flip_a_bit(values, row, seed=0):
    """Anywhere in the row."""
    random = np.random.default_rng(seed)
    element = values[row : row + 1][(slice(None), *map(random.integers, values.shape[1:]))]
    raw = element.as_strided((1,), (1,)).view(torch.uint8)
    raw[random.integers(len(raw))] ^= 1 << random.integers(8)


def check_kernel(kernel, device="cpu"):
    """Holds a kernel for devices to the torch version on the CPU."""
    from deltastore.trackers.torch_scan import fingerprints_in_torch

    cases = [(torch.float32, 16), (torch.float32, 301), (torch.bfloat16, 5), (torch.uint8, 3)]
    cases += [(torch.int64, 1), (torch.float16, 8), (torch.complex128, 2)]
    layouts = ["packed", "padded", "one value per row", "three dimensions", "every other row"]
    for at, (dtype, width) in enumerate(cases):
        for rows, layout in zip([1, 600, 77, 1, 130], layouts, strict=True):
            columns = [column(rows, width, dtype, layout, at), column(rows, 1)[:, 0]][: 1 + at % 2]
            prints = torch.zeros(rows, dtype=torch.int64, device=device)
            kernel([_moved(each, device) for each in columns], prints, None)
            assert torch.equal(prints.cpu(), fingerprints_in_torch(columns)), (dtype, layout)
            flip_a_bit(columns[0], 0), flip_a_bit(columns[-1], rows - 1, 1)
            flags = torch.ones(rows + 1, dtype=torch.bool, device=device)
            kernel([_moved(each, device) for each in columns], prints, flags[:rows])
            assert flags.nonzero().view(-1).tolist() == sorted({0, rows - 1, rows})


def _moved(values, device):
    """With its strides, and its offset from an aligned address."""
    if device == "cpu":
        return values
    whole = values.as_strided((values.untyped_storage().nbytes() // values.itemsize,), (1,), 0)
    return whole.to(device).as_strided(values.shape, values.stride(), values.storage_offset())
