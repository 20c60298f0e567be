from typing import get_args

import pytest

from deltastore import DeltaStoreError, StorageError
from deltastore.errors import LostStoreError
from deltastore.saving.decision import Baseline
from deltastore.saving.state import Call, Phase, State
from tests.support.records import record

REFUSED = {
    Phase.PARTLY_LOADED: {"save"},
    Phase.LOST_STORE: {"save", "restore", "erase"},
    Phase.CLOSED: set(get_args(Call)) - {"wait"},
}


@pytest.mark.parametrize("phase", Phase)
def test_each_phase_refuses_just_its_calls(phase):
    refused = set()
    for call in get_args(Call):
        try:
            State(phase).check(call)
        except DeltaStoreError:
            refused.add(call)
    assert refused == REFUSED.get(phase, set())


def test_a_failed_save_keeps_the_baseline_and_only_a_lost_store_is_final():
    baseline = Baseline(record(3), {})
    saving = State(Phase.SAVING, baseline)
    assert saving.after_failure(StorageError()) == State(Phase.IN_STEP, baseline)
    assert State(Phase.SAVING).after_failure(StorageError()) == State(Phase.NEW)
    assert saving.after_failure(LostStoreError("Lost.")).phase is Phase.LOST_STORE
