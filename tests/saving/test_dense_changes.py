"""Large dense tensors cost only the blocks that changed in them."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.swa_utils import AveragedModel

from deltastore import (
    Checkpointer,
    DamagedStoreError,
    DeltaStore,
    Follower,
    InvalidInputError,
    load,
)
from deltastore.saving import dense_changes, staging
from deltastore.store.format import Patch
from deltastore.store.read import History, Snapshot
from tests.promises import plain_reader
from tests.support.layers import new_stores_in, spoil
from tests.support.plain import Box, Job, Net
from tests.support.processes import on_ranks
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
    Averaging().run(url, 5, maintain=False)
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


class Experts(nn.Module):
    def __init__(self, shape=(64, 99, 101), dtype=torch.float32):
        super().__init__()
        self.backbone = nn.Linear(500, 400).requires_grad_(False)
        self.experts = nn.Parameter(torch.randn(shape, dtype=dtype))

    def change(self, expert):
        self.experts.data.view(64, -1)[expert] += 1


def assert_loads(url, expected, version=None, make=Experts):
    load(model := make(), url, version=version)
    assert_same(whole(model.state_dict()), expected)


@pytest.mark.parametrize("shape", [(64, 99, 101), (64 * 10_007,), (2, 32 * 10_007)])
def test_one_expert_of_64_costs_a_64th(url, shape):
    model, server = Experts(shape), Experts(shape)
    follower = Follower(server, url)
    with Checkpointer(model, url, codec="none") as checkpointer:
        checkpointer.save(0).result()
        follower.refresh()
        for expert in (5, 63, 0, 63):
            model.change(expert)
            assert checkpointer.save(1).result().bytes < model.experts.nbytes / 64 + 10_000
            DeltaStore(url).compact() if expert == 0 else follower.refresh()
    expected = whole(model.state_dict())
    assert_same(whole(server.state_dict()), expected)
    assert_loads(url, expected, make=lambda: Experts(shape))
    found = plain_reader.dense_tensor(url, 5, "model/experts")
    np.testing.assert_array_equal(found, expected["experts"])


def test_a_frozen_backbone_is_neither_copied_nor_written_again_even_after_a_restore(
    url, monkeypatch
):
    staged, array = [], staging.Staging.array
    monkeypatch.setattr(
        staging.Staging, "array", lambda *a: staged.append((out := array(*a)).nbytes) or out
    )
    for run in range(4):
        with Checkpointer(model := Experts(), url) as checkpointer:
            checkpointer.restore()
            model.change(run)
            staged.clear()
            written = checkpointer.save(run).result().bytes
        assert run == 0 or max(written, sum(staged)) < 70_000
        assert_loads(url, whole(model.state_dict()))
        if run == 1:
            DeltaStore(url).compact()
            DeltaStore(url).prune(keep_last=1)


def test_what_a_load_hook_changes_goes_into_the_first_save_after_a_restore(url):
    with Checkpointer(model := Experts(), url) as checkpointer:
        checkpointer.save(0)
        model.register_load_state_dict_post_hook(lambda module, _: module.change(3))
        checkpointer.restore()
        checkpointer.save(1)
    assert_loads(url, whole(model.state_dict()))


def test_patches_end_once_they_are_as_large_as_the_tensor_or_too_many(url, monkeypatch):
    monkeypatch.setattr(dense_changes, "_MOST_PATCHES", 3)
    with Checkpointer(model := Experts(), url) as checkpointer:
        whole_again = []
        for experts in [0, slice(40), slice(40), 1, 2, 3, 4, 5]:
            model.change(experts)
            whole_again.append(checkpointer.save(0).result().bytes > 0.7 * model.experts.nbytes)
    assert np.flatnonzero(whole_again).tolist() == [0, 2, 6]
    assert_loads(url, whole(model.state_dict()))


def test_a_failed_save_loses_no_block_and_check_finite_sees_patches(url):
    with Checkpointer(model := Experts(), url, check_finite=True) as checkpointer:
        checkpointer.save(0)
        model.change(7)
        model.experts.data[9, 0, 0] = float("nan")
        checkpointer.save(1)
        with pytest.raises(InvalidInputError, match="model/experts"):
            checkpointer.wait()
        model.experts.data[9, 0, 0] = 0
        checkpointer.save(1)
    assert_loads(url, whole(model.state_dict()))


def test_a_store_of_format_2_gets_only_patches_of_whole_rows(url):
    with new_stores_in(2), Checkpointer(model := Experts(), url) as checkpointer:
        for step, change in enumerate([0, 1, (-1, -1, -1)]):
            model.backbone.weight.data[step] = 0
            model.experts.data[change] += 1  # The last is found only in the background.
            checkpointer.save(step).result()
            history = History.open(checkpointer._folder)
            entries = Snapshot.open(history, history.resolve()).pack(0).entries
            assert entries["model/experts"].since is None
            assert len(entries["model/backbone.weight"].patches) == min(step, 1)
            assert_loads(url, whole(model.state_dict()))


def drift_apart(url):
    """Each step says which ranks change which expert."""
    torch.manual_seed(0)
    model, rank, states, sizes = Experts(), dist.get_rank(), [], []
    for steps in ([{}, {0: 1, 1: 1}, {0: 2}, {1: 3}], [{1: 4}, {0: 3}, "sync", {1: 9}]):
        with Checkpointer(model, url) as checkpointer:
            checkpointer.restore()
            for step in steps:
                if step == "sync":
                    dist.broadcast(model.experts.data, 0)
                elif rank in step:
                    model.change(step[rank])
                sizes.append(checkpointer.save(0).result().bytes)
                states.append(whole(model.state_dict()))
    with Checkpointer(model, url) as checkpointer:
        for number, state in enumerate(states, 1):
            checkpointer.restore(number)
            assert_same(whole(model.state_dict()), state)
    return [at for at, size in enumerate(sizes) if size > 1 << 20]


def test_ranks_write_what_they_share_once_and_may_drift_apart(url):
    assert on_ranks(2, drift_apart, url) == [[0, 2, 7]] * 2


def change_a_piece(url, saves):
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.manual_seed(int(saves))
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    model = nn.ParameterDict({"w": distribute_tensor(torch.randn(600, 2000), mesh, [Shard(0)])})
    with Checkpointer(model, url) as checkpointer:
        checkpointer.restore()
        for step in range(3 if saves else 0):
            model["w"].data.to_local()[step] = 5
            size = checkpointer.save(step).result().bytes
        assert not saves or size < 60_000
    return whole(model.state_dict())


def test_the_pieces_of_a_sharded_tensor_are_patched_and_restore_on_other_ranks(url):
    on_ranks(2, change_a_piece, url, True)
    saved, _, _ = on_ranks(3, change_a_piece, url, True)
    assert_same(on_ranks(2, change_a_piece, url, False)[1], saved)


def test_damage_does_not_block_every_later_save(url):
    with new_stores_in(2), Checkpointer(model := Experts(), url, maintain=False) as checkpointer:
        checkpointer.save(0).result()
        spoil(url, "layers/1-*/@dense/0/c.0")
        model.experts.data[-1, -1, -1] += 1
        checkpointer.save(1)
        with pytest.raises(DamagedStoreError):
            checkpointer.wait()
        version = checkpointer.save(1).result()
        assert (version.number, version.kind) == (2, "full")


def test_a_large_dict_is_written_once_and_read_only_if_wanted(disk, each_format):
    job, box = Job(), Box({f"word {at}": at for at in range(50_000)})
    with job.attach(disk.url, state={"words": box}, chunk_bytes=1 << 14) as checkpointer:
        versions = [checkpointer.save(0).result(), checkpointer.save(1).result()]
        box.value["one more"] = (1.5, torch.ones(2).tolist())
        versions.append(checkpointer.save(2).result())
    assert all(each.bytes < 20_000 for each in versions[1:]) == (each_format == 3)
    disk.log.clear()
    load(Net(), disk.url)
    assert sum("/@dense/0/c." in path for path in disk.fetched()) <= 4
    DeltaStore(disk.url).compact()
    with job.attach(disk.url, state={"words": (fresh := Box())}) as checkpointer:
        checkpointer.restore()
    assert list(fresh.value.items()) == list(box.value.items())
