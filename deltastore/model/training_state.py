"""Turns all that is not in a table's rows into dense entries.

The entries share memory with the model, so a save must copy them before training goes on.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from deltastore.errors import InvalidInputError
from deltastore.model.generators import get_generators
from deltastore.model.live_model import LiveModel
from deltastore.store import check_name
from deltastore.store.format import MODEL, RANDOM, STATE, Encoded
from deltastore.tables import encode_tensor, encode_value
from deltastore.tables.torchrec import set_warmup_state, warmup_state


def checked_state(state: Mapping[str, Any] | None) -> dict[str, Any]:
    """Checks the user's `state=`."""
    if state is not None and not isinstance(state, Mapping):
        raise InvalidInputError('state= takes a dict, as in {"scheduler": scheduler}.')
    for name, stateful in (state or {}).items():
        check_name(name, "state")
        if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
            raise InvalidInputError(
                f"state[{name!r}] is a {type(stateful).__name__}, which lacks state_dict or "
                "load_state_dict. Plain values go in save(extra=...)."
            )
    return dict(state or {})


def capture_model(model: LiveModel) -> dict[str, Encoded]:
    """The `state_dict`, less its tables."""
    return {MODEL + key: encode_tensor(value, repr(key)) for key, value in model.dense.items()}


def capture_training_state(model: LiveModel, state: Mapping[str, Any]) -> dict[str, Encoded]:
    """The same, and the optimizers, the user's `state=` and the random generators."""
    entries = capture_model(model)
    for name, optimizer_state in model.optimizer_states.items():
        entries |= optimizer_state.capture(name)
    for key, wrapper in model.optimizers.wrappers.items():
        entries[key] = encode_value(_wrapper_state(wrapper), key)
    for key, optimizer in model.optimizers.opaque.items():
        entries[key] = encode_value(optimizer.state_dict(), f"{type(optimizer).__name__}'s state")
    for name, stateful in state.items():
        entries[STATE + name] = encode_value(stateful.state_dict(), f"state[{name!r}]")
    entries[RANDOM] = encode_value(get_generators(), "The random generators")
    return entries


def _wrapper_state(wrapper: Any) -> dict[str, Any]:
    """Wrappers leave their counters out of `state_dict`, so every number they hold is taken."""
    numbers = {
        name: value
        for name, value in vars(wrapper).items()
        if type(value) in (int, float) or (type(value) is Tensor and not value.ndim)
    }
    return {"numbers": numbers, "warmup": warmup_state(wrapper)}


def load_wrapper_state(wrapper: Any, entry: Mapping[str, Any]) -> None:
    vars(wrapper).update({k: v for k, v in entry["numbers"].items() if k in vars(wrapper)})
    set_warmup_state(wrapper, entry["warmup"])
