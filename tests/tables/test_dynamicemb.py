import pytest
import torch
from torch import nn

from deltastore import Checkpointer, DeltaStore, MismatchError, UnsupportedError
from deltastore.testing import check_table_kind
from tests.support import dynamicemb, recommender
from tests.support.dynamicemb import BatchedDynamicEmbeddingTablesV2 as Tables
from tests.support.processes import on_ranks


def test_it_is_exact_through_growth_and_eviction():
    check_table_kind(Tables, Tables.step, steps=6)


def test_evictions_are_stored_and_unchanged_rows_are_not(url):
    with Checkpointer(tables := Tables(), url) as checkpointer:
        for step in range(5):
            tables.step(step)
            version = checkpointer.save(step).result()
    assert version.rows <= 2 * 12 and len(DeltaStore(url).turnover("a", 1).evicted)
    with pytest.raises(MismatchError, match="no room"):
        Checkpointer(Tables(capacity=20), url).restore()


def test_ages_survive_a_move_to_a_device_with_another_clock(url, monkeypatch):
    with Checkpointer(tables := Tables(strategy="TIMESTAMP"), url) as checkpointer:
        tables.step(0)
        checkpointer.save(0)
    monkeypatch.setattr(dynamicemb.clock, "offset", dynamicemb.clock.offset - 10**15)
    with Checkpointer(moved := Tables(strategy="TIMESTAMP"), url) as checkpointer:
        checkpointer.restore()
        assert checkpointer.save(1).result().rows == 0
    for key, (_, score) in tables.contents().items():
        assert moved.contents()[key][1] - score == pytest.approx(-(10**15), abs=10**10)


def in_a_collection(url, dist_type, steps):
    """Table a has DynamicEmb's kernel and its dummy weight. The others are TorchRec's own."""
    job = recommender.Job("row+table+table")
    sparse = job.model.module.sparse
    (owner,) = (
        o
        for e in sparse._lookups
        for o in e._emb_modules
        if o.config.embedding_tables[0].name == "a"
    )
    tables = owner._emb_module = Tables(["a"], 100, dist_type=dist_type)
    dummy, bare = nn.Parameter(torch.empty(1, 1, device="meta")), sparse.embedding_bags["a"].weight
    (dummy._in_backward_optimizers,) = bare._in_backward_optimizers
    sparse.embedding_bags["a"].weight = dummy
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        for step in steps:
            tables.step(step)
            owner._optim.param_groups[0]["lr"] /= 2
            checkpointer.save(step)
    return tables.contents(), owner._optim.param_groups[0]["lr"]


@pytest.mark.parametrize("dist_type", ["roundrobin", "hash_roundrobin"])
def test_inside_a_sharded_collection_on_another_number_of_ranks(url, dist_type):
    on_ranks(2, in_a_collection, url, dist_type, [0, 1])
    results, unbroken = on_ranks(3, in_a_collection, url, dist_type, [2, 3]), Tables(["a"], 100)
    for step in range(4):
        unbroken.step(step)
    assert {k: v for found, _ in results for k, v in found.items()} == unbroken.contents()
    assert results[0][1] == pytest.approx(0.1 / 16)
    assert len(DeltaStore(url).tables()) == 3


def test_what_cannot_be_saved_by_key_is_refused_by_name(url):
    cached, admitting, hybrid = Tables(), Tables(), Tables()
    cached.cache = admitting._admission_counter = hybrid.tables = object()
    for tables, name in [
        (cached, "caching"),
        (admitting, "admission_counter"),
        (hybrid, "split between"),
        (Tables(strategy="NO_EVICTION"), "NO_EVICTION"),
        (Tables(dist_type="continuous"), "continuous"),
    ]:
        with pytest.raises(UnsupportedError, match=name):
            Checkpointer(tables, url)
