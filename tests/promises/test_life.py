"""What the archives have from format 2 on. `golden_life.py` says how it was made."""

import hashlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from deltastore import DeltaStore, NotFoundError
from deltastore.lightning import DeltaCheckpoint, load_from_checkpoint
from tests.promises import golden_life, plain_reader
from tests.promises.test_format import FORMAT_PAGE, all_json, assert_table, restore_all_and_go_on
from tests.support import lit
from tests.support.needs import needs_torchrec
from tests.support.processes import on_ranks
from tests.support.states import assert_same


@pytest.fixture(params=[2, 3], ids=["format2", "format3"])
def golden(unpack, request):
    return unpack(request.param)


@pytest.fixture
def life(golden):
    return torch.load(golden / "life.pt")


def test_the_archives_are_unchanged():
    archives = sorted(Path(__file__).parent.glob("format-*.tar.xz"))
    assert [hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in archives] == [
        "83a0f409029514c2",
        "d7ee670f6132161a",
        "b726caa69c95093b",
    ]


@needs_torchrec("1.8", "the golden model has the buffers of that release")
def test_an_upgraded_store_has_its_old_versions_and_its_new(golden, life, unpack):
    old, url = torch.load(unpack(1) / "expected.pt")["states"], golden / "upgraded"
    assert DeltaStore(url).verify().ok and DeltaStore(url).tags()["mixed"].kind == "delta"
    for table, columns in life["upgraded"][0][0].items():
        assert_table(*plain_reader.table(url, 7, table), columns)
    ranks = on_ranks(2, restore_all_and_go_on, url, [*old[0], 7])
    new = [{**old[rank], 7: state} for rank, (_, state) in enumerate(life["upgraded"])]
    assert_same([states for states, _ in ranks], new)


@pytest.mark.parametrize("name", ["tagged", "mirror"])
def test_tags_a_rollback_and_dense_state_by_difference(golden, life, name):
    store, job = DeltaStore(golden / name), golden_life.Job(seed=1)
    assert store.verify().ok
    assert [(v.number, v.tags, v.abandoned) for v in store.versions()] == [
        *((1, ("ü/best",), False), (3, (), False), (4, ("production",), True)),
        *((5, (), True), (6, (), False)),
    ]
    with pytest.raises(NotFoundError):
        store.tag("dropped", 2)
    with job.attach(golden / name) as checkpointer:
        for number, state in life["tagged"].items():
            checkpointer.restore(number)
            assert_same(job.state(), state)
            (average,) = plain_reader.dense_arrays(golden / name, number, "state/average")
            assert np.array_equal(average, state[2]["weight"])
    store.prune(keep_last=1)
    assert [version.number for version in store.versions()] == [1, 4, 6]


def test_the_mirror_is_still_one(golden):
    DeltaStore(golden / "tagged").rollback("production")
    assert DeltaStore(golden / "tagged").copy(golden / "mirror").number == 7


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lightning_run_resumes(golden, life):
    module = load_from_checkpoint(lit.Module, golden / "lightning/last.ckpt")
    assert_same(module.state_dict(), life["lightning"][0])
    trainer = lit.trainer(DeltaCheckpoint(golden / "lightning", save_last=True), max_epochs=1)
    trainer.fit(lit.Module(rows=500, seed=1), ckpt_path="last")
    assert_same(lit.state_of(trainer)[1][0]["state"], life["lightning"][1][0]["state"])


def test_the_archive_uses_all_that_format_2_adds(golden):
    text = all_json(golden)
    fields = {"bundle", "bundles", "offsets", "chunks_per_object", "indexes", "inherits", "since"}
    fields |= {"patches", "patched_in", "names", "closed", "sharding_indexed"}
    assert fields <= set(re.findall(r'"(\w+)"', text))
    assert fields <= set(re.findall(r"`(\w+)`", FORMAT_PAGE.read_text()))
