"""The part of a model's `state_dict` that is not in tables."""

import copy

from deltastore.errors import MismatchError
from deltastore.store.dense import MODEL, DenseState
from deltastore.store.tree import Encoded, Tagged
from deltastore.tables.model import LiveModel
from deltastore.tables.tensors import Action, encode_tensor, is_dense_tensor, plan_copy, revive


def capture_model(model: LiveModel) -> dict[str, Encoded]:
    return {MODEL + key: encode_tensor(value, repr(key)) for key, value in model.dense.items()}


def plan_model(model: LiveModel, dense: DenseState) -> Action:
    stored = {key.removeprefix(MODEL) for key in dense.keys(MODEL)}
    if stored != model.dense.keys():
        raise MismatchError(
            f"Only the model has {sorted(model.dense.keys() - stored)[:5]}, and only the store "
            f"has {sorted(stored - model.dense.keys())[:5]}. Build the model as it was saved."
        )
    state = copy.copy(model.dense)
    copies = []
    for key, live in model.dense.items():
        if is_dense_tensor(live) and not key.endswith("_extra_state"):
            copies.append(plan_copy(dense, MODEL + key, live, repr(key)))
            continue
        state[key] = dense.value(MODEL + key, revive)
        tied = [value if isinstance(value, Tagged) else None for value in (live, state[key])]
        if tied[0] != tied[1]:
            raise MismatchError(f"{key!r} is not tied to the same table as in the store.")
        if tied[0]:
            del state[key]

    def apply() -> None:
        for action in copies:
            action()
        with model.tree.plain() as plain:  # For extra state, and modules whose hooks copy.
            plain.load_state_dict(state, strict=False)

    return apply
