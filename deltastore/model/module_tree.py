"""A model's modules under their plain names, without the wrappers that training adds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from deltastore.errors import UnsupportedError
from deltastore.tables import Site, TableKind, is_a, kind_of
from deltastore.tables.torchrec import MODEL_WRAPPERS

T = TypeVar("T")

_WRAPPERS = {
    **MODEL_WRAPPERS,
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}


@dataclass(frozen=True)
class _Swap:
    """A child that `with_plain_model` replaces for a moment."""

    parent: nn.Module
    name: str
    original: nn.Module
    stand_in: nn.Module


class ModuleTree:
    """`sites` lists the modules from the root down, each with its kind if it has one.

    A module that is used twice is there once per path. The inside of a TorchRec collection is not.
    """

    def __init__(self, model: nn.Module) -> None:
        self.sites: list[tuple[Site, TableKind | None]] = []
        self._swaps: list[_Swap] = []
        self._root = self._visit("", model, None)

    def with_plain_model(self, action: Callable[[nn.Module], T]) -> T:
        """Calls `action` on the model without wrappers, and with stand-ins for its collections.

        That is the model whose `state_dict` has the names that a store uses.
        """
        try:
            try:
                for swap in self._swaps:
                    swap.parent._modules[swap.name] = swap.stand_in
                return action(self._root)
            finally:
                self._put_back()
        except BaseException:
            self._put_back()  # Once more, in case it was the first try that Ctrl-C interrupted.
            raise

    def _put_back(self) -> None:
        for swap in self._swaps:
            swap.parent._modules[swap.name] = swap.original

    def _visit(self, prefix: str, module: nn.Module, reason_to_compare: str | None) -> nn.Module:
        """Returns what the plain model has in the module's place."""
        module = _unwrap(module)
        site, kind = Site(prefix, module, reason_to_compare), kind_of(module)
        if is_a(module, "FullyShardedDataParallel"):
            raise UnsupportedError(
                f"{site.name or 'The model'} is a FullyShardedDataParallel, which flattens its "
                "parameters. Use fully_shard (FSDP2)."
            )
        self.sites.append((site, kind))
        if kind is not None:
            reason_to_compare = kind.reason_to_compare_below(site) or reason_to_compare
            module = kind.stand_in(module)
        for name, child in module._modules.items():
            if child is None:
                continue
            # Activation checkpointing drops its own name from `state_dict` keys.
            path = "" if name == "_checkpoint_wrapped_module" else f"{name}."
            stand_in = self._visit(prefix + path, child, reason_to_compare)
            if stand_in is not child:
                self._swaps.append(_Swap(module, name, child, stand_in))
        return module


def _unwrap(module: nn.Module) -> nn.Module:
    while is_a(module, *_WRAPPERS):
        attribute = next(inner for name, inner in _WRAPPERS.items() if is_a(module, name))
        module = getattr(module, attribute)
    return module
