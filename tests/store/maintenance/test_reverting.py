from functools import partial

import pytest
import torch

from deltastore import Checkpointer, DeltaStore, InvalidInputError
from tests.support.plain import Job, ids_at, restored, trained_and_saved
from tests.support.states import assert_same
from tests.support.stores import contents, files, small_store


@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, torch.optim.SparseAdam])
def test_rows_go_back_with_their_optimizer_state_and_all_else_stays(url, optimizer, each_format):
    make, store, ids = partial(Job, optimizer), DeltaStore(url), ids_at(2)[:3].tolist()
    trained_and_saved(make, url)
    old, expected, stored = restored(make, url, 1), restored(make, url), files(url)
    planned = store.revert({"items": ids}, step=0, dry_run=True)
    assert files(url) == stored
    version = store.revert({"items": ids}, step=0)
    assert (version.number, version.step, version.rows) == (planned.number, 2, planned.rows)
    assert version.rows == 3
    expected[0]["items.weight"][ids] = old[0]["items.weight"][ids]
    for name, values in expected[1][0]["state"][0].items():
        if getattr(values, "ndim", 0):
            values[ids] = old[1][0]["state"][0][name][ids]
    assert_same(restored(make, url), expected)


def test_keyed_rows_come_back_and_newer_ones_go(url):
    store, history = small_store(url)
    store.revert({"user": [2, 5, 10, 999]}, 1)
    expected = history[3]["user"] | {key: history[1]["user"][key] for key in (2, 10)}
    del expected[5]
    assert contents(store) == history[3] | {"user": expected}
    with pytest.raises(InvalidInputError, match="Name the version"):
        store.revert({"user": [2]})


def test_reverting_the_last_nan_makes_the_version_sound_again(url):
    job = Job()
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.model.items.weight.data[[3, 4]] = torch.nan
        checkpointer.save(1)
    store = DeltaStore(url)
    assert store.revert({"items": [3]}, 1).not_finite
    assert not store.revert({"items": [4]}, 1).not_finite


def test_no_row_goes_back_to_nan(url):
    model = torch.nn.Embedding(9, 2)
    with Checkpointer(model, url) as checkpointer:
        for step, value in enumerate([1, torch.nan, 2]):
            model.weight.data[5] = value
            checkpointer.save(step)
    with pytest.raises(InvalidInputError, match="NaN"):
        DeltaStore(url).revert({"": [4, 5]}, 2)
    assert DeltaStore(url).revert({"": [4]}, 2).not_finite == ()
