"""What only the archive of format 3 has. `golden_edits.py` says how it was made."""

import re

import numpy as np
import pytest
import torch

from deltastore import DeltaStore, Rows
from tests.promises import golden_edits, plain_reader
from tests.promises.test_format import FORMAT_PAGE, all_json, assert_table
from tests.support.states import assert_same
from tests.support.stores import as_dict, contents


@pytest.fixture
def golden(unpack):
    return unpack(3)


@pytest.fixture
def edits(golden):
    return torch.load(golden / "edits.pt", weights_only=False)


def test_every_edited_version_restores(golden, edits):
    store = DeltaStore(golden / "edited")
    assert store.verify().ok
    assert [version.number for version in store.versions()] == list(edits["edited"])
    assert [version.number for version in store.versions() if version.not_finite] == [8]
    for number, state in edits["edited"].items():
        with (job := golden_edits.Job(seed=1)).attach(golden / "edited") as checkpointer:
            checkpointer.restore(number)
            assert_same(job.state(), state)


def test_the_format_page_is_enough_to_read_them(golden, edits):
    url = golden / "edited"
    assert plain_reader.kept_versions(url) == list(edits["edited"])
    for number, state in edits["edited"].items():
        columns = {name: state[name] for name in ("weight", "momentum1")}
        assert_table(*plain_reader.table(url, number, "users"), columns)
        assert np.array_equal(plain_reader.dense_tensor(url, number, "model/wide"), state["wide"])
        assert state["counts"] in plain_reader.large_value(url, number, "state/counts").values()


@pytest.mark.parametrize("name", ["keyed", "half-erased"])
def test_erased_keys_are_gone_for_any_reader(golden, edits, name):
    store = DeltaStore(golden / name)
    for number, tables in edits["keyed"].items():
        assert contents(store, number) == tables
        assert as_dict(Rows(*plain_reader.table(golden / name, number, "user"))) == tables["user"]
    store.erase({"user": [6, 12]})
    assert store.verify().ok and not list((golden / name).rglob("*.new"))


def test_a_trainer_resumes(golden, edits):
    pytest.importorskip("transformers")
    from deltastore.transformers.trainer import DeltaTrainer
    from tests.support.hugging_face import state_of, trainer

    resumed = trainer(DeltaTrainer, golden / "trainer", seed=1, rows=300, max_steps=3)
    resumed._load_from_checkpoint(str(golden / "trainer/checkpoint-2"))
    assert_same(resumed.model.state_dict(), edits["trainer"][0])
    resumed.train(resume_from_checkpoint=True)
    assert {float(each["step"]) for each in state_of(resumed)[1]["state"].values()} == {3}


def test_the_archive_uses_all_that_format_3_adds(golden):
    text = all_json(golden)
    fields = {"rests_on", "json", "erased", "replaces", "moved", "erasures", "amends", "lost"}
    fields |= {"stall", "duration", "not_finite", "groups", "outside", "gradient"}
    assert fields <= set(re.findall(r'"(\w+)["/]', text))
    assert fields <= set(
        re.findall(r"`(\w+)[`/]", FORMAT_PAGE.read_text().split("format 3 adds")[1])
    )
    assert all(any(golden.glob(f"edited/{each}")) for each in ("merged/*.json", "expired-*"))
