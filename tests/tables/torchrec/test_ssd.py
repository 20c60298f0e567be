"""FBGEMM's own SSD class on an emulated native layer, with a plain TBE as the oracle."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.embedding_configs import NoEvictionPolicy
from torchrec.optim import RowWiseAdagrad

from deltastore import Checkpointer, DeltaStore
from deltastore.tables.torchrec import ssd_capture as capture
from tests.support import ssd_native
from tests.support.processes import on_ranks
from tests.support.recommender import DIM, Recommender
from tests.support.ssd_job import ROWS, SPREAD, Job, emulated
from tests.support.ssd_native import calls, snapshots
from tests.support.states import assert_same
from tests.support.stores import contents


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("backend", [None, "SSD", "DRAM"])
@emulated
def test_it_trains_saves_compacts_and_resumes_like_a_plain_tbe(
    url, tmp_path, backend, fp16, prefetch
):
    job = Job(tmp_path, backend, fp16, prefetch).fill()
    job.train(0)
    with job.attach(url, chunk_bytes=1024) as checkpointer:
        checkpointer.save(0).result()
        assert not snapshots
        job.assert_stored(url)
        for step in (1, 3, 5):
            job.train(step, step + 1)
            calls["key scans"] = calls["rows read"] = 0
            versions = [checkpointer.save(step).result() for _ in range(2)]
            assert 0 == versions[1].rows < versions[0].rows < 200
            assert calls["key scans"] == 0
            assert calls["rows read"] == (versions[0].rows if backend == "DRAM" else 0)
            job.assert_stored(url)
        assert checkpointer.audit() == {}
    assert calls["rows in pads"]
    assert bool(calls["rows moved to a later pad"]) == prefetch
    DeltaStore(url).compact()
    fresh = Job(tmp_path, backend, fp16, prefetch)
    fresh.oracle = job.oracle
    with fresh.attach(url) as checkpointer:
        checkpointer.restore()
        fresh.train(7, 8)
        assert checkpointer.save(8).result().rows < 200
    fresh.assert_stored(url)


@pytest.mark.parametrize("prefetch", [False, True])
@emulated
def test_a_rollback_empties_every_cache(url, tmp_path, prefetch):
    job = Job(tmp_path, prefetch=prefetch).fill()
    with job.attach(url) as checkpointer:
        job.train(0, 1)
        checkpointer.save(1)
        saved = {key: value.clone() for key, value in job.oracle.state_dict().items()}
        job.train(2, 3, 4)
        job.tbe.eval()
        checkpointer.restore()
        job.tbe.train()
        job.oracle.load_state_dict(saved)
        job.train(10, 11, 12)
        checkpointer.save(12)
    job.assert_stored(url)


@pytest.mark.parametrize("budget", [0, 4000])
@emulated
def test_values_that_do_not_fit_in_memory_are_read_from_the_backend(url, tmp_path, budget):
    capture.CAPTURE_BYTES = 6000
    job = Job(tmp_path, "SSD").fill()
    with job.attach(url, staging_bytes=budget, chunk_bytes=512) as checkpointer:
        checkpointer.save(0)
        job.train(*range(6))
        calls.clear()
        assert 0 < checkpointer.save(1).result().rows < 2 * ROWS
    assert calls["rows read"] > 0
    job.assert_stored(url)


@emulated
def test_rows_that_the_fetch_misses_after_an_unpaired_forward_are_saved(url, tmp_path):
    job = Job(tmp_path).fill()
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        with torch.no_grad():
            job.tbe(torch.tensor([0, 0, 0]), torch.arange(4))
        job.train(1)
        checkpointer.save(1).result()
        job.assert_stored(url)
        for step in range(2, 6):  # FBGEMM now evicts a step late, and leaves the oracle behind.
            job.tbe(*job.batch(step)).sum().backward()
            checkpointer.save(step)
            assert checkpointer.audit() == {}


@emulated
def test_rows_that_a_lookup_creates_are_saved_without_a_backward(url, tmp_path):
    job, ids = Job(tmp_path, "SSD"), torch.tensor([5, 6, 7]) * SPREAD
    with job.attach(url) as checkpointer:
        assert checkpointer.save(0).result().rows == 0
        with torch.no_grad():
            vectors = job.tbe.eval()(ids, torch.arange(4))
        assert checkpointer.save(1).result().rows == 3
    assert DeltaStore(url).read("b").columns["weight"].tobytes() == vectors[0, 8:].numpy().tobytes()


@emulated
def test_direct_writes_are_saved(url, tmp_path):
    job = Job(tmp_path, "SSD", embedding_cache_mode=True).fill()
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        with torch.no_grad():
            job.tbe(torch.tensor([1, 2, 3]) * SPREAD, torch.arange(4))
        ids, rows = torch.tensor([1, 2, 4]) * SPREAD + torch.tensor([0, 0, 9]), torch.rand(3, 16)
        job.tbe.direct_write_embedding(ids, torch.arange(4), rows)
        checkpointer.save(1)
    assert np.array_equal(DeltaStore(url).read("b", ids[1:]).columns["weight"], rows[1:])


@pytest.mark.parametrize("backend", ["SSD", "DRAM"])
@emulated
def test_a_running_job_rolls_back(url, tmp_path, backend):
    job, store, new = Job(tmp_path, backend).fill(), DeltaStore(url), 5
    with job.attach(url) as checkpointer:
        checkpointer.save(0).result()
        before = contents(store)
        job.train(0, 1)
        job.tbe(torch.tensor([new, 0, 0]), torch.arange(4)).sum().backward()
        checkpointer.restore()
        assert checkpointer.audit() == {} and checkpointer.save(1).result().rows == 1
        checkpointer.save(2, full=True)
    for after in (contents(store, 2), contents(store, 3)):
        assert not any(after["a"].pop(new)["weight"]) and after == before


@pytest.mark.parametrize("backend", ["SSD", "DRAM"])
@emulated
def test_evicted_ids_become_tombstones(url, tmp_path, backend):
    job, store = Job(tmp_path, backend, evicts=True).fill(), DeltaStore(url)
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.train(0, 1)
        in_l1 = set(job.tbe.lxu_cache_state.view(-1).tolist())
        gone = [key for key in range(0, ROWS * SPREAD, 2 * SPREAD) if key not in in_l1]
        job.tbe.ssd_db.evict(gone)
        checkpointer.save(1).result()
        assert store.turnover("a", 1).evicted.tolist() == gone
        returned = job.tbe(torch.tensor([gone[0], 0, 0]), torch.arange(4))[0, :8].detach()
        checkpointer.save(2).result()
        assert np.array_equal(store.read("a", gone).columns["weight"], returned[None])
    before = contents(store)
    store.compact()
    assert contents(store) == before
    fresh = Job(tmp_path, backend, evicts=True)
    with fresh.attach(url) as checkpointer:
        checkpointer.restore()
        assert checkpointer.audit() == {}
        assert checkpointer.save(3).result().rows == 0
    assert len(fresh.tbe.ssd_db.storage) == 2 * ROWS - len(gone) + 1
    if backend == "DRAM":
        assert (
            fresh.tbe.ssd_db.stamps[SPREAD][1]
            == store.read("a", [SPREAD]).columns["metadata"][0, 1]
            > 0
        )


@emulated
def test_audit_covers_the_rows_that_the_backend_has(url, tmp_path):
    job = Job(tmp_path)
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.tbe(*job.batch(0)).sum().backward()
        checkpointer.save(1)
        assert checkpointer.audit() == {}
        job.tbe.ssd_db.set(torch.tensor([ROWS - 1]), torch.ones(1, 16), 1)
        assert checkpointer.audit() == {"a": 1}
        checkpointer.save(2)
    assert DeltaStore(url).read("a", [ROWS - 1]).columns["weight"].sum() == 8
    assert len(job.tbe.placeholder_autograd_tensor._backward_hooks) == 1


def sharded(url, kernel, steps):
    """Resumes, trains, saves, and returns the vector of every id."""
    ssd_native.install()
    torch.manual_seed(0)
    virtual, size = "virtual" in kernel, dist.get_world_size()
    options = (
        {
            "use_virtual_table": True,
            "total_num_buckets": 4,
            "virtual_table_eviction_policy": NoEvictionPolicy(),
        }
        if virtual
        else {}
    )
    config = EmbeddingBagConfig(
        1 << 40 if virtual else ROWS, DIM, "t", feature_names=["f"], **options
    )
    module = Recommender(EmbeddingBagCollection([config], device=torch.device("meta")))
    _apply_optimizer_in_backward(RowWiseAdagrad, module.sparse.parameters(), {"lr": 0.1})
    sharder = EmbeddingBagCollectionSharder(
        fused_params={"cache_sets": 1} if kernel != "fused" else {}
    )
    place = {"t": plans.row_wise(compute_kernel=kernel)}
    plan = plans.construct_module_sharding_plan(module.sparse, place, sharder, size, size, "cpu")
    model = DistributedModelParallel(
        module, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )

    def features(ids):
        ids = ids * (SPREAD if virtual else 1)
        return KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))

    with Checkpointer(model, url) as checkpointer:
        checkpointer.restore()
        for step in range(steps):
            model(features(torch.randperm(ROWS)[: 40 if step else ROWS])).backward()
            version = checkpointer.save(step).result()
            assert 0 < version.rows <= (80 if step else ROWS)
        assert checkpointer.audit() == {}
    with torch.no_grad():
        return module.eval().sparse(features(torch.arange(ROWS))).values()


@pytest.mark.parametrize("kernel", ["key_value", "ssd_virtual_table", "dram_virtual_table"])
def test_torchrecs_kernels_move_between_world_sizes(url, kernel):
    vectors = on_ranks(2, sharded, url, kernel, 3)[0]
    assert_same(on_ranks(1, sharded, url, kernel, 0)[0], vectors)
    if kernel == "key_value":
        assert_same(on_ranks(2, sharded, url, "fused", 0)[0], vectors)


@emulated
def test_momentum_written_from_outside_is_saved(url, tmp_path):
    job = Job(tmp_path).fill()
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.tbe.momentum1_dev.fill_(3)
        checkpointer.save(1)
    assert set(DeltaStore(url).read("b").columns["momentum1"]) == {3}
