import json
import math
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltastore import UnsupportedError
from deltastore.store.format import decode_tagged, encode_tagged

KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.just("$")
VALUES = st.recursive(
    KEYS | st.floats(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS | st.tuples(KEYS), inner)
    ),
    max_leaves=12,
)


def round_trip(value):
    encoded = encode_tagged(value, "value")
    return decode_tagged(json.loads(json.dumps(encoded.node, allow_nan=False)), encoded.arrays)


@given(VALUES)
def test_plain_values_keep_their_types(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Counter({30: 1, 80: 2}),
        OrderedDict(b=1, a=2),
        defaultdict(list, a=[1]),
        deque([1], 3),
        {1},
        -math.inf,
        -0.0,
        2**127,
        np.float32(0.1),
        np.arange(4, dtype=np.uint32),
    ],
    ids=repr,
)
def test_what_state_dicts_hold_keeps_its_type(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("value", [object(), len, namedtuple("P", "x")(1), np.array([None])])
def test_what_needs_pickle_is_refused_by_its_path(value):
    with pytest.raises(UnsupportedError, match=r"value\['a'\]\[1\] is a .* without pickle"):
        encode_tagged({"a": [0, value]}, "value")


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(UnsupportedError, match="contains itself"):
        encode_tagged(cycle, "value")
