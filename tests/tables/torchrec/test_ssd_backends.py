"""What saving and restoring must leave alone in an SSD TBE's backend and on its device."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from fbgemm_gpu.tbe.ssd import training

from deltastore import DeltaStore, UnsupportedError
from deltastore.trackers import Hook
from tests.support.needs import needs_fake_device
from tests.support.ssd_job import ROWS, SPREAD, Job, emulated
from tests.support.ssd_native import calls


@emulated
def test_a_restore_leaves_the_l2_cache_in_use_and_up_to_date(url, tmp_path):
    job = Job(tmp_path).fill()
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        saved = {key: value.clone() for key, value in job.oracle.state_dict().items()}
        job.train(0, 1, 2)
        checkpointer.restore()
    job.oracle.load_state_dict(saved)
    job.train(3, 4)
    assert job.tbe.ssd_db.l2


@emulated
def test_saving_is_no_access_to_a_dram_row(url, tmp_path):
    job = Job(tmp_path, "DRAM", evicts=True).fill()
    with job.attach(url) as checkpointer:
        for step in range(3):
            job.train(step)
            before = dict(job.tbe.ssd_db.stamps)
            checkpointer.save(step).result()
            assert checkpointer.audit() == {}
            assert job.tbe.ssd_db.stamps == before
    job.assert_stored(url)


@pytest.mark.parametrize("backend", ["SSD", "DRAM"])
@emulated
def test_ids_that_an_evaluation_leaves_without_a_row_are_not_saved(url, tmp_path, backend):
    job, ids = Job(tmp_path, backend), torch.arange(ROWS) * SPREAD
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        with torch.no_grad():
            vectors = job.tbe.eval()(ids, torch.arange(ROWS + 1))
        checkpointer.save(1).result()
        checkpointer.mark_dirty("a", [1])
        assert checkpointer.save(2).result().rows == 0
        calls.clear()
        checkpointer.save(3).result()
        assert not calls["key scans"]
    in_l1 = job.tbe.lxu_cache_state.view(-1)
    rows = DeltaStore(url).read("a")
    assert rows.ids.tolist() == sorted(in_l1[in_l1 < 1 << 40].tolist())
    assert rows.columns["weight"].tobytes() == vectors[rows.ids // SPREAD, :8].numpy().tobytes()
    assert backend == "SSD" or not rows.columns["metadata"].any()


@pytest.mark.parametrize(("backend", "name"), [("PS", "parameter server"), ("DRAM_SSD",) * 2])
@emulated
def test_other_backends_are_refused_by_name(url, tmp_path, backend, name):
    job = Job(tmp_path)
    job.tbe.backend_type = getattr(training.BackendType, backend, SimpleNamespace(name=backend))
    with pytest.raises(UnsupportedError, match=f"'a'.*{name}"):
        job.attach(url)


def hooks_on_device(tbe):
    """While a hook of ours runs, the TBE's tensors are on the fake device.

    As in FBGEMM, a scratch pad's ids reach the host on the eviction stream.
    """
    from tests.support import fake_streams
    from tests.support.fake_device import on_device

    call, names = Hook.__call__, ("lxu_cache_state", "lxu_cache_weights", "hash_size_cumsum")

    def on_its_way(ids):
        with fake_streams.on_new_stream():
            stream = fake_streams.current()
        shown["ssd_eviction_stream"].behind.append(stream)
        stream.copy_later(late := torch.empty_like(ids), ids)
        return late

    def hook(self, *arguments, **options):
        shown.update({name: on_device(getattr(tbe, name)) for name in names})
        shown["ssd_scratch_pad_eviction_data"] = [
            (on_device(rows), on_its_way(ids), *rest)
            for rows, ids, *rest in tbe.ssd_scratch_pad_eviction_data
        ]
        if batch := tbe.current_iter_data:
            shown["current_iter_data"] = SimpleNamespace(**on_device(vars(batch)))
        with mock.patch.dict(vars(tbe), shown):
            call(self, *on_device(arguments), **on_device(options))

    shown = {"ssd_eviction_stream": fake_streams.Stream()}
    return mock.patch.object(Hook, "__call__", hook), fake_streams.waits


@needs_fake_device
@pytest.mark.parametrize("prefetch", [False, True])
@emulated
def test_the_hooks_wait_twice_per_step_and_only_for_finished_pads(url, tmp_path, prefetch):
    job = Job(tmp_path, prefetch=prefetch).fill()
    on_device, waits = hooks_on_device(job.tbe)
    with job.attach(url) as checkpointer:
        checkpointer.save(0).result()
        with on_device:
            job.train(0, 1, 2)
            assert len(waits) == 2 * 3, waits
            with torch.no_grad():
                job.tbe.eval()(*job.batch(3))
            assert len(waits) == 2 * 3, waits
        assert calls["rows in pads"]
        calls.clear()
        checkpointer.save(1).result()
    job.assert_stored(url)
