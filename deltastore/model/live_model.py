"""Finds everything in a model that a version holds."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from deltastore.devices import wait_for_device
from deltastore.errors import InvalidInputError
from deltastore.model.module_tree import ModuleTree
from deltastore.model.optimizers import Optimizers, find_optimizers, stepped_tensors
from deltastore.model.parameter_state import ParameterState
from deltastore.store.format import OPTIMIZER, WEIGHT, name_in_model, weight_key
from deltastore.tables import Inventory, OptimizerState, Shard, caches_of, is_a


class LiveModel(Inventory):
    """A model as it is right now. It refers to the live tensors, and copies none.

    Making one walks the model. That is cheap enough to repeat at each save, to notice what was
    rebuilt. It has all that the kinds put into an `Inventory`, and these:

    Attributes:
        optimizer_states: By parameter name, the optimizer state that is not in a table.
        stepped: By name, each tensor that a torch optimizer steps.
        outside: The names of those that are not the model's, and that no state of
            `optimizer_states` has either, such as the fp32 copies of a mixed-precision wrapper.
        requires_grad: By name, that flag of each parameter that a torch optimizer could step.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any] = (),
        previous: "LiveModel | None" = None,
        *,
        as_first_release: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidInputError(f"model must be an nn.Module, not a {type(model).__name__}.")
        self._model, self._given = model, optimizers
        self.tree = ModuleTree(model)
        dense = self.tree.with_plain_model(_state_dict)  # First: it makes FSDP2 put shards back.
        parameters = _named_parameters(self.tree)
        tensors = (parameter for parameter, _ in parameters.values())
        self.optimizers = find_optimizers(optimizers, tensors, as_first_release=as_first_release)
        super().__init__(dense, parameters, self.optimizers.holders)
        self.collect(self.tree.sites, previous)
        self.requires_grad = {
            name: parameter.requires_grad
            for key, (parameter, name) in parameters.items()
            if key not in self.fused and isinstance(parameter, Tensor)
        }
        self.stepped, self.outside = _stepped_tensors(self.optimizers, self)
        self.optimizer_states = self.states | _parameter_states(self.optimizers, self, self.stepped)

    def walked_again(self, *, as_first_release: bool = False) -> "LiveModel":
        """`as_first_release` is as in `find_optimizers`."""
        return LiveModel(self._model, self._given, self, as_first_release=as_first_release)

    def flush(self) -> None:
        """Makes reads from the calling thread see all of training so far."""
        self.wait_for_devices()
        for cache in caches_of(self.shards):
            cache.flush()
        for shard in self.shards:
            shard.flush()

    def release(self) -> None:
        """Ends the reads that a `flush` has begun."""
        for cache in caches_of(self.shards):
            cache.release()

    def wait_for_devices(self) -> None:
        for device in self._devices:
            wait_for_device(device)

    @cached_property
    def _devices(self) -> set[torch.device]:
        devices = {shard.device for shard in self.shards}
        for value in self.dense.values():
            if is_a(value, "ShardedTensor"):
                devices |= {piece.tensor.device for piece in value.local_shards()}
            elif isinstance(value, Tensor):
                devices.add(value.device)
        return {device for device in devices if device.type not in ("cpu", "meta")}

    @cached_property
    def shards_by_table(self) -> dict[str, list[Shard]]:
        found: dict[str, list[Shard]] = {name: [] for name in self.tables}
        for shard in self.shards:
            found[shard.region.table].append(shard)
        return found

    def local_module_of(self, name: str) -> str | None:
        """If a table or a key is in a part of the model that only some ranks have, its prefix."""
        parts = (part for parts in self.local_modules.values() for part in parts)
        return next((part for part in parts if name.startswith(part)), None)

    def is_elsewhere(self, name: str) -> bool:
        """Whether a table or a key would be in a part of the model that only other ranks have."""
        return name.startswith(tuple(self.local_modules)) and self.local_module_of(name) is None

    def entry_is_elsewhere(self, key: str) -> bool:
        """Whether it is right that this rank lacks a dense entry which another rank has."""
        name = name_in_model(key)
        if name is None:
            return False
        table = name.removesuffix(WEIGHT).removesuffix(".")
        has_no_shard = (
            key == OPTIMIZER + weight_key(table) and self.shards_by_table.get(table) == []
        )
        return has_no_shard or self.is_elsewhere(name)


def _state_dict(model: nn.Module) -> dict[str, Any]:
    return model.state_dict(keep_vars=True)


def _named_parameters(tree: ModuleTree) -> dict[int, tuple[Any, str]]:
    """By `id`, each parameter and the first of its names."""
    found: dict[int, tuple[Any, str]] = {}
    for site, kind in tree.sites:
        named = {site.prefix + name: value for name, value in site.module._parameters.items()}
        if kind is not None:
            named |= {weight_key(table): weight for table, weight in kind.weights(site).items()}
        for name, parameter in named.items():
            if parameter is not None:
                found.setdefault(id(parameter), (parameter, name))
    return found


def _stepped_tensors(
    optimizers: Optimizers, found: Inventory
) -> tuple[dict[str, Tensor], list[str]]:
    """`stepped` and `outside`. A torch optimizer never gets a gradient for a fused table."""
    names = {key: name for key, (_, name) in found.parameters.items()}
    stepped, outside, count = {}, [], itertools.count(1)
    for key, (first, *_) in optimizers.holders.items():
        if key not in names:
            names[key] = f"<parameter {next(count)} outside the model>"
        if key not in found.fused:
            stepped[names[key]] = first.parameter
    for label, optimizer in (optimizers.opaque | optimizers.wrappers).items():
        for at, tensor in enumerate(stepped_tensors(optimizer)):
            if id(tensor) not in names:
                names[id(tensor)] = f"<parameter {at} of {label.partition('/')[2]}>"
                outside.append(names[id(tensor)])
            if id(tensor) not in found.fused:
                stepped[names[id(tensor)]] = tensor
    return stepped, outside


def _parameter_states(
    optimizers: Optimizers, found: Inventory, stepped: Mapping[str, Tensor]
) -> dict[str, OptimizerState]:
    states: dict[str, OptimizerState] = {}
    for name, parameter in stepped.items():
        key = id(parameter)
        if key not in optimizers.holders:
            continue
        (first, *further), in_model = optimizers.holders[key], key in found.parameters
        states[name] = ParameterState(first, is_table=key in found.table_of, in_model=in_model)
        for number, holder in enumerate(further, 2):
            states[f"{name}#{number}"] = ParameterState(holder, is_table=False, in_model=in_model)
    return states
