"""Turns all that is not in a table's rows into dense entries.

The entries share memory with the model, so a save must copy them before training goes on.
"""

from collections.abc import Mapping

from deltastore.model.generators import training_generators
from deltastore.model.gradients import waiting_gradients
from deltastore.model.live_model import LiveModel
from deltastore.model.user_state import Stateful, as_object
from deltastore.model.whole_optimizers import capture_groups, side_state, whole_state, wrapper_state
from deltastore.store.format import (
    FROZEN,
    GRADIENT,
    GROUPS,
    MODEL,
    OUTSIDE,
    RANDOM,
    STATE,
    Encoded,
    side_key,
)
from deltastore.tables import encode_tensor, encode_value


def capture_model(model: LiveModel) -> dict[str, Encoded]:
    """The `state_dict`, less its tables."""
    return {MODEL + key: encode_tensor(value, repr(key)) for key, value in model.dense.items()}


def capture_training_state(model: LiveModel, state: Mapping[str, Stateful]) -> dict[str, Encoded]:
    """The same, and the optimizers, the user's `state=` and the random generators."""
    entries = capture_model(model)
    for name, gradient in waiting_gradients(model.stepped).items():
        entries[GRADIENT + name] = encode_value(gradient, f"The gradient of {name!r}")
    for name in model.outside:
        entries[OUTSIDE + name] = encode_tensor(model.stepped[name], name)
    if model.optimizers.all:
        entries[GROUPS] = encode_value(capture_groups(model), "A parameter group")
    for name, optimizer_state in model.optimizer_states.items():
        entries |= optimizer_state.capture(name)
    for key, wrapper in model.optimizers.wrappers.items():
        entries[key] = encode_value(wrapper_state(wrapper), f"{type(wrapper).__name__}'s state")
    for key, optimizer in model.optimizers.opaque.items():
        entries[key] = encode_value(whole_state(optimizer), f"{type(optimizer).__name__}'s state")
        side = side_state(optimizer)
        if side is not None:
            entries[side_key(key)] = encode_value(side, f"{type(optimizer).__name__}'s state")
    for name, stateful in state.items():
        entries[STATE + name] = encode_value(stateful.state_dict(), f"state[{name!r}]", as_object)
    entries[RANDOM] = encode_value(training_generators(), "The random generators")
    frozen = [name for name, requires_grad in model.requires_grad.items() if not requires_grad]
    entries[FROZEN] = encode_value(frozen, "The frozen parameters")
    return entries
