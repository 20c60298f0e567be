"""A model's modules under their plain names, without the wrappers that training adds."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from deltastore.errors import UnsupportedError
from deltastore.tables.classes import is_a
from deltastore.tables.torchrec import collection as torchrec

_WRAPPERS = {
    "DistributedModelParallel": "_dmp_wrapped_module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}


@dataclass(frozen=True)
class Node:
    """`prefix` is empty or ends with a dot. `doubt` comes from the modules above."""

    prefix: str
    module: nn.Module
    doubt: str | None


@dataclass
class ModuleTree:
    """`nodes` has no table of a TorchRec collection, and has a shared module once per path."""

    _plain_root: nn.Module
    nodes: list[Node] = field(default_factory=list)
    _swaps: list[tuple[nn.Module, str, nn.Module]] = field(default_factory=list)

    @staticmethod
    def of(model: nn.Module) -> "ModuleTree":
        root = _unwrap(model)
        tree = ModuleTree(_without_tables(root))
        tree._visit("", root, tree._plain_root, None)
        return tree

    @contextlib.contextmanager
    def plain(self) -> Iterator[nn.Module]:
        """The model without wrappers and collections, for `state_dict` and `load_state_dict`.

        A collection's own would flush caches, snapshot SSD tables and insist on its keys.
        """
        originals = [(parent, name, parent._modules[name]) for parent, name, _ in self._swaps]
        try:
            for parent, name, child in self._swaps:
                parent._modules[name] = child
            yield self._plain_root
        finally:
            for parent, name, original in originals:
                parent._modules[name] = original

    def _visit(self, prefix: str, module: nn.Module, plain: nn.Module, doubt: str | None) -> None:
        self.nodes.append(Node(prefix, module, doubt))
        if is_a(module, "FullyShardedDataParallel"):
            raise UnsupportedError(
                f"{prefix[:-1] or 'The model'} is a FullyShardedDataParallel, which flattens its "
                "parameters. Use fully_shard (FSDP2)."
            )
        if plain is module:
            doubt = torchrec.doubt_below(prefix[:-1], module) or doubt
        for name, wrapped in plain._modules.items():
            if wrapped is None:
                continue
            child = _unwrap(wrapped)
            if (stand_in := _without_tables(child)) is not wrapped:
                self._swaps.append((plain, name, stand_in))
            # Activation checkpointing drops its own name from `state_dict` keys.
            path = "" if name == "_checkpoint_wrapped_module" else f"{name}."
            self._visit(prefix + path, child, stand_in, doubt)


def _without_tables(module: nn.Module) -> nn.Module:
    return _StandIn(module) if torchrec.is_collection(module) else module


class _StandIn(nn.Module):
    """Acts as a collection, but has only the state that a subclass has added to it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.__dict__["_real"] = module
        self._non_persistent_buffers_set = module._non_persistent_buffers_set
        for kind in ("_parameters", "_buffers", "_modules"):
            own = getattr(module, kind).items()
            self.__dict__[kind] = {
                n: v for n, v in own if not torchrec.is_internal(module, kind, n)
            }

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_real"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._real(*args, **kwargs)


def _unwrap(module: nn.Module) -> nn.Module:
    if is_a(module, *_WRAPPERS):
        inner = next(inner for name, inner in _WRAPPERS.items() if is_a(module, name))
        return _unwrap(getattr(module, inner))
    return module
