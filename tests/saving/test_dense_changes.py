"""A second model in `state=` costs only the rows that changed in it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.swa_utils import AveragedModel

from deltastore import DamagedStoreError, DeltaStore
from deltastore.store.read.patches import Patch
from tests.promises import plain_reader
from tests.support.plain import Box, Job, Net
from tests.support.states import assert_same, whole


class Averaging(Job):
    def __init__(self, seed=0):
        super().__init__(seed=seed, model=lambda: Net(rows=20_000))
        self.average = AveragedModel(self.model)

    def attach(self, url, **options):
        return super().attach(url, state={"average": self.average}, **options)

    def run(self, url, steps, **options):
        states, versions = [], []
        with self.attach(url, chunk_bytes=4100, **options) as checkpointer:
            for step in range(steps):
                if step != 3:
                    self.train(step)
                    self.average.update_parameters(self.model)
                versions.append(checkpointer.save(step).result())
                states.append(whole(self.average.state_dict()))
        return states, versions


def average_at(url, version):
    job = Averaging(seed=9)
    with job.attach(url) as checkpointer:
        checkpointer.restore(version)
    return whole(job.average.state_dict())


@pytest.mark.parametrize("compacted", [None, 3, 4, 6])
def test_an_averaged_model_costs_its_changed_rows(url, compacted):
    states, versions = Averaging().run(url, 6)
    assert max(version.bytes for version in versions[1:]) < versions[0].bytes / 30
    store = DeltaStore(url)
    if compacted:
        store.compact(version=compacted)
        store.prune(keep_last=7 - compacted)
    for version in store.versions():
        assert_same(average_at(url, version.number), states[version.number - 1])
    assert store.verify().ok
    tensors = list(states[-1].values())
    for found, tensor in zip(
        plain_reader.dense_arrays(url, 6, "state/average"), tensors, strict=True
    ):
        np.testing.assert_array_equal(found, tensor)


def test_a_lost_patch_breaks_the_versions_that_need_it(url):
    Averaging().run(url, 5)
    (bundle,) = url.glob("layers/3-*/*.zip")
    data = bundle.read_bytes()
    at = data.index(b'"patches"')
    bundle.write_bytes(data[:at] + b'"patched"' + data[at + 9 :])
    assert DeltaStore(url).verify().broken == [3, 4, 5]
    with pytest.raises(DamagedStoreError, match="layers/3-"):
        average_at(url, 5)


def test_state_that_changes_shape_or_changes_all_over_is_written_whole(url):
    job, box = Job(), Box()
    table = torch.randn(4000, 4)
    values = [table, table[:3000], table[:3000].view(torch.int32), -table, table, table.double()]
    with job.attach(url, state={"box": box}) as checkpointer:
        for step, value in enumerate(values):
            box.value = [value, torch.empty(0, 3), step]
            checkpointer.save(step)
        for step, value in enumerate(values):
            checkpointer.restore(step + 1)
            assert_same(box.value, [value, torch.empty(0, 3), step])


@given(st.sets(st.integers(0, 9), min_size=1), st.integers(0, 49), st.integers(1, 50))
def test_a_patch_applies_to_any_range_of_bytes(ids, start, size):
    ids, array = np.array(sorted(ids)), np.zeros((10, 5), np.uint8)
    array[ids] = np.arange(1, 51).reshape(10, 5)[ids]
    expected = array.reshape(-1)[start : start + size]
    data = np.zeros_like(expected)
    Patch(ids, array[ids]).apply(data, start)
    np.testing.assert_array_equal(data, expected)
