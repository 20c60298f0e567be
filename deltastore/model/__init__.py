"""Walks a live model, and finds its tables, its dense state and its optimizers.

`discover` returns a `LiveModel`. `capture_model` and `capture_training_state` turn all that is not
in a table into dense entries. Nothing here hooks a model or touches a store.
"""

from deltastore.model.generators import generators_set_aside, get_generators, set_generators
from deltastore.model.gradients import replace_gradients, waiting_gradients
from deltastore.model.groups import (
    group_orders,
    load_empty_groups,
    moved_between_groups,
    moved_in_order,
)
from deltastore.model.live_model import LiveModel, discover
from deltastore.model.optimizer_loading import (
    is_partitioned,
    load_side_state,
    load_whole_state,
    load_wrapper_state,
    run_own_loading,
)
from deltastore.model.training_state import capture_model, capture_training_state
from deltastore.model.user_state import Stateful, checked_state, generator_state

__all__ = [
    "LiveModel",
    "Stateful",
    "capture_model",
    "capture_training_state",
    "checked_state",
    "discover",
    "generator_state",
    "generators_set_aside",
    "get_generators",
    "group_orders",
    "is_partitioned",
    "load_empty_groups",
    "load_side_state",
    "load_whole_state",
    "load_wrapper_state",
    "moved_between_groups",
    "moved_in_order",
    "replace_gradients",
    "run_own_loading",
    "set_generators",
    "waiting_gradients",
]
