"""The part of a model's `state_dict` that is not in tables."""

import copy
from collections.abc import Mapping, Sequence

import torch

from deltastore.errors import MismatchError
from deltastore.model.live_model import LiveModel
from deltastore.store.format.tagged_json import Encoded, Tagged
from deltastore.store.read.dense import MODEL, DenseState
from deltastore.tables.classes import is_a
from deltastore.tables.tensors import Action, encode_tensor, is_dense_tensor, plan_copy, revive


def capture_model(model: LiveModel) -> dict[str, Encoded]:
    return {MODEL + key: encode_tensor(value, repr(key)) for key, value in model.dense.items()}


def plan_model(model: LiveModel, dense: DenseState) -> Action:
    """For a model that must be exactly the one that was saved."""
    stored = {key.removeprefix(MODEL) for key in dense.keys(MODEL)}
    if stored != model.dense.keys():
        raise MismatchError(
            f"Only the model has {sorted(model.dense.keys() - stored)[:5]}, and only the store "
            f"has {sorted(stored - model.dense.keys())[:5]}. Build the model as it was saved."
        )
    resizable = {  # Such as the observers of quantization-aware training.
        node.prefix + name
        for node in model.tree.nodes
        if is_a(node.module, "ObserverBase", "FakeQuantizeBase")
        or _loads_in_its_own_way(node.module)
        for name in node.module._buffers
    }
    copies, others = [], {}
    for key, live in model.dense.items():
        if key in resizable and (dense.tensor_type(MODEL + key) or ("", ()))[1] != live.shape:
            others[key] = MODEL + key
        elif is_dense_tensor(live) and not key.endswith("_extra_state"):
            copies.append(plan_copy(dense, MODEL + key, live, repr(key)))
        elif not isinstance(live, Tagged):
            others[key] = MODEL + key
        elif dense.tensor_type(MODEL + key) or dense.value(MODEL + key) != live:
            raise MismatchError(f"{key!r} is not tied to the same table as in the store.")
    return plan_values(model, dense, copies, others)


def _loads_in_its_own_way(module: torch.nn.Module) -> bool:
    return not type(module)._load_from_state_dict.__module__.startswith("torch")


def plan_values(
    model: LiveModel, dense: DenseState, copies: Sequence[Action], others: Mapping[str, str]
) -> Action:
    """`others` maps the keys whose values cannot be copied in place to their stored entries."""
    state = copy.copy(model.dense)
    for key, live in model.dense.items():
        if key in others:
            state[key] = dense.value(others[key], revive)
        elif not is_dense_tensor(live) or key.endswith("_extra_state"):
            del state[key]

    def apply() -> None:
        with torch.inference_mode(
            any(isinstance(t, torch.Tensor) and t.is_inference() for t in state.values())
        ):
            for action in copies:
                action()
            with model.tree.plain() as plain:  # For extra state, and modules whose hooks copy.
                plain.load_state_dict(state, strict=False)

    return apply
