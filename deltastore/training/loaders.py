"""What `Batches` needs to know of a loader: how to seed it, and how to tell it from another."""

import itertools
import math
import numbers
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deltastore.devices import dtype_name, to_numpy
from deltastore.model import generator_state
from deltastore.storage import DTYPE_NAMES

_PARTS = ("dataset", "datasets", "sampler", "batch_sampler", "collate_fn", "transform")
_MOST_PARTS = 64
_MOST_LEAVES = 32
_VALUES_PER_LEAF = 64


def keeps_its_position(loader: Any) -> bool:
    """Accelerate's loaders always have the methods, but read ahead of what those would say."""
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_methods and _unprepared(loader) is loader


def _unprepared(loader: Any) -> Any:
    return _attributes(loader).get("base_dataloader", loader)


def seed_epoch(loader: Any, seed: int, epoch: int, rank: int) -> None:
    """Seeds the global generators and the loader's shuffling, and calls every `set_epoch`."""
    seeds = np.random.SeedSequence([seed, epoch]).generate_state(2 + rank)
    on_all_ranks, own = int(seeds[0]), int(seeds[-1])
    random.seed(own)
    np.random.seed(own)
    torch.default_generator.manual_seed(own)
    for part in (loader, getattr(loader, "dataset", None), *_samplers(loader, depth=3)):
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
        generator = getattr(part, "generator", None)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(on_all_ranks)  # Ranks may slice one permutation between them.
    if getattr(loader, "persistent_workers", False):
        # Their generators would carry one epoch into the next.
        _unprepared(loader)._iterator = None


def _samplers(owner: Any, depth: int) -> Iterator[Any]:
    for name in ("sampler", "batch_sampler") if depth else ():
        sampler = getattr(owner, name, None)
        if sampler is not None:
            yield sampler
            yield from _samplers(sampler, depth - 1)


def own_generators(loader: Any) -> dict[str, Any]:
    """By path, the random generators of a loader, its datasets, its samplers and their helpers."""
    found, parts = {}, [("loader", _unprepared(loader))]
    for path, part in itertools.islice(parts, _MOST_PARTS):  # The list grows as it is read.
        for name, value in _attributes(part).items():
            if name == "datasets" and isinstance(value, list | tuple):
                parts += [(f"{path}.{name}[{at}]", each) for at, each in enumerate(value)]
            elif name in _PARTS:
                parts.append((f"{path}.{name}", value))
            elif generator_state(value) is not None:
                found[f"{path}.{name}"] = value
            elif path != "loader" and not isinstance(value, type | ModuleType | nn.Module):
                for inner, each in _attributes(value).items():
                    if generator_state(each) is not None:
                        found[f"{path}.{name}.{inner}"] = each
    return found


def _attributes(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def describe_loader(loader: Any) -> dict[str, Any]:
    """The settings on which the meaning of a position depends."""
    batch_size = getattr(loader, "batch_size", None)
    return {
        "batch size": int(batch_size) if isinstance(batch_size, numbers.Integral) else None,
        "dataset length": length_of(getattr(loader, "dataset", None)),
        "number of batches": length_of(loader),
        "type of loader": type(loader).__name__,
        "type of sampler": type(getattr(loader, "sampler", None)).__name__,
    }


def batch_digest(batch: Any) -> int:
    """A checksum of a few of a batch's values. It is taken of every batch, so it must be cheap."""
    digest = 0
    for leaf in itertools.islice(_leaves(batch, depth=4), _MOST_LEAVES):
        digest = zlib.crc32(leaf, digest)
    return digest


def _leaves(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        plain = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
        if plain and value.is_cpu and dtype_name(value) in DTYPE_NAMES:
            yield from _leaves(to_numpy(value), depth)
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            stride = max(1, value.size // _VALUES_PER_LEAF)
            while value.size and math.gcd(stride, value.size) > 1:  # So as to meet every column.
                stride += 1
            yield value.flat[::stride].tobytes()
    elif isinstance(value, numbers.Number | str):
        yield ascii(value)[:256].encode()
    elif depth:
        items: Iterable[Any] = getattr(value, "__dict__", {}).values()  # As in a TorchRec batch.
        if isinstance(value, Mapping | list | tuple):
            items = value.values() if isinstance(value, Mapping) else value
        for item in itertools.islice(items, _MOST_LEAVES):
            yield from _leaves(item, depth - 1)
