"""Walks a live model, and finds its tables, its dense state and its optimizers.

Making a `LiveModel` does the walk. `capture_model` and `capture_training_state` turn all that is
not in a table into dense entries. Nothing here hooks a model or touches a store.
"""

from deltastore.model.generators import generators_set_aside, get_generators, set_generators
from deltastore.model.gradients import replace_gradients, waiting_gradients
from deltastore.model.live_model import LiveModel
from deltastore.model.training_state import capture_model, capture_training_state
from deltastore.model.user_state import Stateful, checked_state, generator_state
from deltastore.model.whole_optimizers import (
    Order,
    empty_groups,
    group_orders,
    is_partitioned,
    parameters_of,
)
