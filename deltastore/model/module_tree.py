"""A model's modules under their plain names, without the wrappers that training adds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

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
    """An item of one of a module's dicts, which `with_plain_model` replaces for a moment."""

    holder: dict[str, Any]
    key: str
    original: Any
    stand_in: Any


class ModuleTree:
    """`sites` lists the modules from the root down, each with its kind if it has one.

    A module that is used twice is there once per path. The inside of a TorchRec collection is not.
    """

    def __init__(self, model: nn.Module) -> None:
        self.sites: list[tuple[Site, TableKind | None]] = []
        self._swaps: list[_Swap] = []
        self._with_load_hooks: list[nn.Module] = []
        self._root = self._visit("", model, None)

    def with_plain_model(self, action: Callable[[nn.Module], T]) -> T:
        """Calls `action` on the model without wrappers, and with stand-ins for its collections.

        That is the model whose `state_dict` has the names that a store uses. It has no
        `load_state_dict` post-hooks: `run_load_hooks` runs those, once the tables are loaded too.
        """
        try:
            try:
                for swap in self._swaps:
                    swap.holder[swap.key] = swap.stand_in
                return action(self._root)
            finally:
                self._put_back()
        except BaseException:
            self._put_back()  # Once more, in case it was the first try that Ctrl-C interrupted.
            raise

    def run_load_hooks(self) -> None:
        """The kinds' own, and then the user's in torch's order: children before their parents."""
        for site, kind in self.sites:
            if kind is not None:
                kind.after_load(site)
        for module in self._with_load_hooks:
            for hook in list(module._load_state_dict_post_hooks.values()):
                hook(module, nn.modules.module._IncompatibleKeys([], []))

    def _put_back(self) -> None:
        for swap in self._swaps:
            swap.holder[swap.key] = swap.original

    def _visit(self, prefix: str, module: nn.Module, rewritten_by: str | None) -> nn.Module:
        """Returns what the plain model has in the module's place."""
        module = _unwrap(module)
        site, kind = Site(prefix, module, rewritten_by), kind_of(module)
        if is_a(module, "FullyShardedDataParallel"):
            raise UnsupportedError(
                f"{site.name or 'The model'} is a FullyShardedDataParallel, which flattens its "
                "parameters. Use fully_shard (FSDP2)."
            )
        if is_a(module, "ScriptModule") and not hasattr(module, "training"):
            raise UnsupportedError(
                f"{site.name or 'The model'} is frozen, so its weights are constants of its code. "
                "Leave out torch.jit.freeze."
            )
        self.sites.append((site, kind))
        if kind is not None:
            if kind.rewrites_tables_below(site):
                rewritten_by = type(module).__name__
            module = kind.stand_in(module)
        for name, child in module._modules.items():
            if child is None:
                continue
            # Activation checkpointing drops its own name from `state_dict` keys.
            path = "" if name == "_checkpoint_wrapped_module" else f"{name}."
            stand_in = self._visit(prefix + path, child, rewritten_by)
            if stand_in is not child:
                self._swaps.append(_Swap(module._modules, name, child, stand_in))
        hooks = module._load_state_dict_post_hooks
        if hooks:
            self._swaps.append(_Swap(vars(module), "_load_state_dict_post_hooks", hooks, {}))
            self._with_load_hooks.append(module)
        return module


def _unwrap(module: nn.Module) -> nn.Module:
    while is_a(module, *_WRAPPERS):
        attribute = next(inner for name, inner in _WRAPPERS.items() if is_a(module, name))
        module = getattr(module, attribute)
    return module
