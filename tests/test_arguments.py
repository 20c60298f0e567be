"""Every public argument, given every kind of wrong value: it works, or the error names it."""

import functools
import inspect
import itertools
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch import nn

import deltastore
from deltastore import Batches, Checkpointer, DeltaStore, Follower, Publisher, Rows, load
from tests.support.needs import has_torchrec
from tests.support.stores import rows

WRONG = [
    *(None, "text", b"bytes", 2.5, float("nan"), -1, 1 << 70, object()),
    *(["a"], [None], [[1], []], {"a": 1}, {1: "a"}, np.ones(3), torch.ones(2, 2)),
]
# A value of the right type may still name nothing, or hold what cannot be stored.
OTHER_ERRORS = {
    "table": deltastore.NotFoundError,
    "rows": deltastore.NotFoundError,
    "columns": deltastore.NotFoundError,
    "tables": (deltastore.MismatchError, deltastore.NotFoundError),
    **dict.fromkeys(["url", "source", "destination"], deltastore.NoStoreError),
    "rename": deltastore.MismatchError,
    "extra": deltastore.UnsupportedError,
    **dict.fromkeys(
        ["version", "step", "since", "until", "name", "versions"], deltastore.NotFoundError
    ),
}


def model():
    return nn.ModuleDict({"t": nn.Embedding(9, 2)})


def calls(folder):
    """Each callable, with arguments that work."""
    urls = (folder / str(number) for number in itertools.count())
    saved, checkpointer = folder / "saved", Checkpointer(model(), folder / "saved")
    checkpointer.save(0).result()
    publisher, store = Publisher(model(), next(urls)), DeltaStore(next(urls))
    store.commit({"t": rows([1])}, step=0)
    batches, other = Batches([1]), next(urls)
    for step in range(2):
        DeltaStore(other).commit({}, step=step)

    @functools.wraps(store.copy)
    def copy(destination, **options):
        return store.copy(
            next(urls) if isinstance(destination, str | None) else destination, **options
        )

    found = {
        "Checkpointer": (Checkpointer, {"model": model(), "url": next(urls)}),
        "Checkpointer.save": (checkpointer.save, {"step": 0}),
        "Checkpointer.restore": (checkpointer.restore, {}),
        "Checkpointer.mark_dirty": (checkpointer.mark_dirty, {"table": "t"}),
        "Checkpointer.revert": (checkpointer.revert, {"rows": {"t": [1]}, "version": 1}),
        "Checkpointer.erase": (checkpointer.erase, {"rows": {"t": [1]}}),
        "Publisher.erase": (publisher.erase, {"rows": {"t": [1]}}),
        "DeltaStore.history": (store.history, {"table": "t", "ids": [1]}),
        "DeltaStore.revert": (store.revert, {"rows": {"t": [1]}, "version": 1}),
        "DeltaStore.erase": (store.erase, {"rows": {"t": [5]}}),
        "Publisher": (Publisher, {"model": model(), "url": next(urls)}),
        "Publisher.publish": (publisher.publish, {"step": 0}),
        "Publisher.mark_dirty": (publisher.mark_dirty, {"table": "t"}),
        "Follower": (Follower, {"model": model(), "url": saved}),
        "Follower.wait": (Follower(model(), saved).wait, {}),
        "Follower.pin": (Follower(model(), saved).pin, {}),
        "load": (load, {"model": model(), "url": saved}),
        "Batches": (Batches, {"loader": [1]}),
        "Batches.load_state_dict": (batches.load_state_dict, {"state": batches.state_dict()}),
        "Rows": (Rows, {"ids": [1], "columns": {"weight": [1.0]}}),
        "DeltaStore": (DeltaStore, {"url": saved}),
        "DeltaStore.tables": (store.tables, {}),
        "DeltaStore.read": (store.read, {"table": "t"}),
        "DeltaStore.read_batches": (store.read_batches, {"table": "t"}),
        "DeltaStore.read_raw": (store.read_raw, {"table": "t", "raw_ids": [1]}),
        "DeltaStore.turnover": (store.turnover, {"table": "t", "since": 1}),
        "DeltaStore.changes": (store.changes, {"since": 1}),
        "DeltaStore.commit": (store.commit, {"tables": {}, "step": 0}),
        "DeltaStore.compact": (store.compact, {}),
        "DeltaStore.prune": (store.prune, {"keep_within": timedelta(1)}),
        "DeltaStore.verify": (store.verify, {}),
        "DeltaStore.tag": (store.tag, {"name": "a"}),
        "DeltaStore.untag": (lambda name: (store.tag("a"), store.untag(name)), {"name": "a"}),
        "DeltaStore.drop": (lambda versions: DeltaStore(other).drop(versions), {"versions": 1}),
        "DeltaStore.repair": (DeltaStore(other).repair, {}),
        "DeltaStore.rollback": (DeltaStore(other).rollback, {"version": 2}),
        "DeltaStore.copy": (copy, {"destination": None}),
        "Checkpointer.due": (checkpointer.due, {"seconds": 1}),
    }
    if has_torchrec("1.5"):
        lookups, ids = deltastore.TrackerStore(next(urls)), torch.arange(3)
        lookups.append(0, "t", ids)
        span = {"start_idx": 0, "end_idx": 9}
        found |= {
            "TrackerStore": (deltastore.TrackerStore, {"url": next(urls)}),
            "TrackerStore.get_unique": (lookups.get_unique, {}),
            "TrackerStore.get_indexed_lookups": (lookups.get_indexed_lookups, span),
            "TrackerStore.compact": (lookups.compact, span),
            "TrackerStore.delete": (lookups.delete, {}),
            "TrackerStore.append": (lookups.append, {"batch_idx": 1, "fqn": "t", "ids": ids}),
        }
    return found


def use(result):
    """Some arguments are not looked at until the result is used."""
    if isinstance(result, Follower):
        with result:
            result.refresh()
    elif isinstance(result, Checkpointer | Publisher):
        result.close()
    elif isinstance(result, Batches):
        next(result, None)
    elif isinstance(result, DeltaStore):
        result.versions()
    elif inspect.isgenerator(result):
        list(result)
    elif hasattr(result, "result"):
        result.result()


def test_a_wrong_value_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bad = []
    for call, (function, good) in calls(tmp_path).items():
        use(function(**good))
        for name, value in itertools.product(inspect.signature(function).parameters, WRONG):
            try:
                use(function(**{**good, name: value}))
            except deltastore.InvalidInputError as error:
                if name.rstrip("s").lower() not in str(error).lower():
                    bad.append(f"{call}({name}={value!r}) does not name it: {error}")
            except OTHER_ERRORS.get(name, ()):
                pass
            except Exception as error:
                bad.append(f"{call}({name}={value!r}): {error!r}")
    assert not bad, "\n".join(bad)


def test_every_public_callable_with_arguments_is_tried(tmp_path):
    tried = calls(tmp_path)
    for kind in (Batches, Checkpointer, DeltaStore, Follower, Publisher):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_") and len(inspect.signature(method).parameters) > 1:
                assert f"{kind.__name__}.{name}" in tried


@pytest.mark.parametrize(
    "call",
    [
        lambda url: Checkpointer(model(), url, keep_last=2.5),
        lambda url: Checkpointer(model(), url, track="hooks"),
        lambda url: Checkpointer(model(), url, handle_signals=["SIGTERM"]),
        lambda url: Batches([1], epochs=2.5),
        lambda url: Batches(None),
        lambda url: Rows("123", {}),
    ],
)
def test_values_that_cannot_mean_anything_are_not_let_through(url, call):
    with pytest.raises(deltastore.InvalidInputError):
        call(url)
