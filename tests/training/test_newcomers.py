"""Mistakes that are easy to make, and that nothing else would show."""

import time

import pytest
import torch

from deltastore import Batches, Checkpointer
from tests.support.stores import small_store


@pytest.mark.parametrize("given", ["nothing", "an empty list", "the optimizer"])
def test_a_forgotten_optimizer_is_named_once(url, caplog, given):
    model = torch.nn.Embedding(1000, 2, sparse=True)
    optimizer = torch.optim.Adagrad(model.parameters())
    passed = {"nothing": None, "an empty list": [], "the optimizer": optimizer}[given]
    with Checkpointer(model, url, optimizer=passed) as checkpointer:
        for step in range(4):
            model(torch.tensor([step])).sum().backward()
            optimizer.step()
            checkpointer.save(step)
    assert caplog.text.count("has no optimizer for them") == (given == "nothing")


def test_a_second_loop_over_batches_is_told_why_it_is_empty(caplog):
    batches = Batches([1, 2])
    assert list(batches) == [1, 2] and not caplog.text
    assert list(batches) == [] and "Pass epochs=" in caplog.text


def test_a_time_from_the_log_names_that_version_in_any_zone(url, cli, monkeypatch, request):
    request.addfinalizer(time.tzset)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "PST8")
        time.tzset()
        store, _ = small_store(url)
        time.sleep(1)
        store.commit({}, step=30)
        shown = " ".join(cli("log", url).splitlines()[3].split()[2:4])
        for text in (shown, shown.removesuffix("-0800")):
            assert "as they were in version 3 " in cli("revert", url, "user", 2, "--at", text)
    assert "rows reverted or erased" in cli("log", url)


def test_a_version_in_the_place_of_a_path_is_refused(url, cli, tmp_path, monkeypatch):
    small_store(url)
    monkeypatch.chdir(tmp_path)
    assert "--version 2" in cli("restore", url, 2, code=2) and not (tmp_path / "2").exists()
    assert "Wrote version 3" in cli("export", url, "./2")
