"""A server that follows for months: through reloads, NaNs, prunes and changes of the model."""

import contextlib
import math
import shutil
import tracemalloc
from unittest import mock

import pytest
import torch
from torch import nn

from deltastore import (
    Checkpointer,
    ConflictError,
    DamagedStoreError,
    DeltaStore,
    DeltaStoreError,
    Follower,
    InvalidInputError,
    MismatchError,
    Publisher,
    load,
)
from deltastore.store.maintenance import mirroring
from tests.support.layers import flip
from tests.support.processes import on_ranks
from tests.support.states import assert_same, whole


def model_of(rows=1000, dim=8, more=False, head=1):
    model = nn.ModuleDict({"users": nn.Embedding(rows, dim), "films": nn.Embedding(50, dim)})
    if more:
        model["shops"] = nn.Embedding(20, dim)
    model["head"] = nn.Linear(dim, head)
    return model


def change(model, rows):
    model.users.weight.data[rows] += 1


def test_the_lock_raises_while_a_first_load_has_left_the_model_mixed(url):
    with Checkpointer(trainer := model_of(), url, chunk_bytes=1024, maintain=False) as checkpointer:
        checkpointer.save(0)
    follower, (victim,) = (
        Follower(server := model_of(), url),
        url.glob("layers/*/users/weight/c.1.0"),
    )
    with follower.lock:  # As it was built.
        flip(victim)
    with pytest.raises(DamagedStoreError):
        follower.refresh()
    with pytest.raises(DeltaStoreError, match="partly loaded"), follower.lock:
        pass
    assert follower.stats()["failures_in_a_row"] == 1
    flip(victim)
    follower.refresh()
    with follower.lock:
        assert_same(server.state_dict(), trainer.state_dict())


@pytest.mark.parametrize("event", ["full", "rollback", "prune", "many", "new store"])
def test_it_catches_up_with_only_the_rows_that_differ(url, event):
    trainer, server, told = model_of(400_000, 32), model_of(400_000, 32), []
    follower = Follower(server, url, on_refresh=lambda _, ids: told.append(ids))
    rows, store = list(range(0, 400_000, 100)), DeltaStore(url)
    checkpointer = Checkpointer(trainer, url, maintain=False, chunk_bytes=1 << 20)
    checkpointer.save(0).result()
    if event != "rollback":
        follower.refresh()
    change(trainer, rows)
    if event == "new store":
        shutil.rmtree(url)
        checkpointer = Checkpointer(trainer, url, chunk_bytes=1 << 20)
    for _ in range({"many": 80, "prune": 3}.get(event, 1)):
        checkpointer.save(1, full=event == "full")
    checkpointer.close()
    if event == "rollback":
        follower.refresh()
        store.rollback(1)
        load(trainer, url)
    if event == "prune":
        store.compact()
        store.prune(keep_last=1)
    tracemalloc.start()
    follower.refresh()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < trainer.users.weight.nbytes / 4
    assert told[0] == {"users": None, "films": None}
    assert {name: ids.tolist() for name, ids in told[1].items()} == {"users": rows}
    assert follower.stats()["rows"] == len(rows)
    assert_same(server.state_dict(), trainer.state_dict())


@pytest.mark.parametrize("full", [False, True])
def test_without_room_for_the_rows_it_stays_and_says_what_to_do(url, full):
    trainer, follower = model_of(), Follower(server := model_of(), url, staging_bytes=1000)
    with Checkpointer(trainer, url) as checkpointer:
        checkpointer.save(0).result()
        follower.refresh()
        before = whole(server.state_dict())
        change(trainer, slice(1, None))
        checkpointer.save(1, full=full)
    for _ in range(2):
        with pytest.raises(DeltaStoreError, match="Raise staging_bytes"):
            follower.refresh()
    with follower.lock:
        assert follower.version.number == 1
        assert_same(server.state_dict(), before)


def test_stats_show_a_dead_trainer_and_a_lost_store(url):
    follower = Follower(model_of(), url)
    with Checkpointer(model_of(), url) as checkpointer:
        keys = follower.stats().keys()
        checkpointer.save(7)
    assert follower.wait(5).step == 7
    first = follower.stats()
    follower.refresh()
    idle = follower.stats()
    assert idle.keys() == keys and all(type(value) in (int, float) for value in idle.values())
    assert idle["version_age_seconds"] > first["version_age_seconds"] > 0 < idle["lock_seconds"]
    shutil.rmtree(url)
    assert follower.refresh() is follower.refresh() is None
    lost = follower.stats()
    assert lost["failures_in_a_row"] == 2 and lost["step"] == 7
    assert lost["seconds_since_store_answered"] > idle["seconds_since_store_answered"]


@pytest.mark.parametrize(
    ("precision", "value"),
    [
        ("fp16", 1e6),
        ("int8", -7e4),
        ("int4", 1e7),
        ("int8", math.nan),
        ("fp32", math.nan),
        ("fp32", math.inf),
    ],
)
@pytest.mark.parametrize("restart", [False, True])
def test_a_ruined_row_is_not_published(url, precision, value, restart):
    publisher = Publisher(trainer := model_of(), url, precision=precision)
    publisher.publish(0).result()
    if restart:
        publisher = Publisher(trainer, url, precision=precision)
    trainer.users.weight.data[17, 2] = value
    publisher.publish(1)
    with pytest.raises(InvalidInputError, match=r"'users'.*\[17\].*Nothing was published"):
        publisher.wait()
    trainer.users.weight.data[17, 2] = 6e4
    assert publisher.publish(2).result().number == 2


def test_a_ruined_head_is_not_published_but_a_constant_mask_is(url):
    trainer = model_of()
    trainer.users.weight.data[0, 0] = -math.inf
    for step in range(2):
        with Publisher(trainer, url, precision="fp16") as publisher:
            change(trainer, 0)
            publisher.publish(step)
    trainer.head.bias.data[0] = math.nan
    with (
        pytest.raises(InvalidInputError, match=r"head\.bias"),
        Publisher(trainer, url) as publisher,
    ):
        publisher.publish(2)


def test_a_follower_of_checkpoints_does_not_take_a_nan_unless_it_is_named(url, caplog):
    trainer, running = model_of(), Follower(model_of(), url)
    with Checkpointer(trainer, url, keep_last=1) as checkpointer:
        for step in range(6):
            trainer.users.weight.data[step] = math.nan if step >= 2 else 1
            checkpointer.save(step).result()
            running.refresh()
    assert (running.version.step, running.stats()["not_finite"]) == (1, 1)
    assert caplog.text.count("are not served") == 1
    assert Follower(model_of(), url).refresh().step == 1
    assert Follower(model_of(), url, version=6).refresh().step == 5


def test_an_untrained_model_does_not_replace_the_stream(url, tmp_path):
    with Checkpointer(trainer := model_of(), tmp_path / "run") as checkpointer:
        checkpointer.save(20)
    with Publisher(trainer, url, keep_last=1) as publisher:
        publisher.publish(150)
    with Publisher(fresh := model_of(), url, keep_last=1) as publisher:
        assert Checkpointer(fresh, tmp_path / "rnu").restore() is None
        for step in (0, 200):
            with pytest.raises(ConflictError, match="start_over=True"):
                publisher.publish(step)
    assert [version.step for version in DeltaStore(url).versions()] == [150]
    assert Publisher(model_of(), url).publish(120).result()  # Restored in some other way.
    Checkpointer(fresh, tmp_path / "run").restore()
    assert Publisher(fresh, url).publish(20).result()
    assert Publisher(model_of(), url, start_over=True).publish(0).result().restored_from == 0


def test_canaries_take_the_newest_and_the_fleet_a_tag_and_there_is_a_way_back(url):
    canary, fleet = Follower(model_of(), url), Follower(model_of(), url, version="fleet")
    publisher = Publisher(model_of(), url)
    for step in range(3):
        publisher.publish(step, tag="fleet" if step == 1 else None).result()
    assert (canary.refresh().step, fleet.refresh().step) == (2, 1)
    DeltaStore(url).rollback("fleet")
    assert canary.refresh().step == 1
    with pytest.raises(ConflictError, match="rolled back, restore the trainer"):
        publisher.publish(3).result()


@pytest.mark.parametrize(
    "new", [{"rows": 1200}, {"rows": 900}, {"more": True}, {"head": 2}], ids=str
)
def test_a_rollout_in_either_order(url, caplog, new):
    old_server, early = Follower(served := model_of(), url), Follower(model_of(**new), url)
    some = Follower(nn.ModuleDict({"films": nn.Embedding(50, 8)}), url, tables=["films"])
    with Publisher(trainer := model_of(), url, keep_last=1) as publisher:
        publisher.publish(0).result()
        assert old_server.refresh() and some.refresh() and early.refresh() is None
        with pytest.raises(TimeoutError, match="Waiting for one that fits"):
            early.wait(0)
        change(trainer, 3)
        publisher.publish(1)
    caplog.clear()
    with Publisher(bigger := model_of(**new), url, keep_last=1) as publisher:
        for step in range(2, 6):
            change(bigger, step)
            publisher.publish(step).result()
            old_server.refresh()
            assert early.refresh().step == some.refresh().step == step
    assert caplog.text.count("Staying on version 2") == 1
    assert (old_server.stats()["model_changed"], early.stats()["model_changed"]) == (1, 0)
    assert_same(served.state_dict(), trainer.state_dict())
    assert [(v.step, v.tags) for v in DeltaStore(url).versions()] == [
        (1, ("last before change 2",)),
        (5, ()),
    ]
    assert Follower(model_of(), url).wait(5).step == 1
    with pytest.raises(MismatchError):
        Follower(model_of(dim=4), url, version=2).refresh()
    DeltaStore(url).rollback(2)
    assert old_server.refresh().number == 7 and not old_server.stats()["model_changed"]


def test_show_lists_the_dense_tensors(url, cli):
    with Publisher(model_of(), url) as publisher:
        publisher.publish(0)
    assert "head.weight" in cli("show", url)
    assert cli("show", url, "--json")["dense"]["head.weight"] == {
        "dtype": "float32",
        "shape": [1, 8],
    }


@pytest.mark.parametrize("reader", ["load", "read", "follow", "restore", "changes"])
def test_a_reader_of_the_newest_version_moves_on_when_that_is_pruned(disk, tmp_path, reader):
    trainer, server, store = model_of(), model_of(), DeltaStore(disk.url)
    checkpointer, raced = Checkpointer(trainer, disk.url, maintain=False), []
    checkpointer.save(0, full=True, tag="first")
    checkpointer.save(1, full=True).result()

    def save_and_prune(operation, path):
        if (
            operation == "get"
            and path.startswith("layers/2-")
            and path.endswith(".zip")
            and not raced
        ):
            raced.append(True)
            change(trainer, 5)
            checkpointer.save(2, full=True).result()
            DeltaStore(disk.url).prune(keep_last=1)

    disk.before = save_and_prune
    if reader == "read":
        assert (store.read("users").columns["weight"] == trainer.users.weight.data.numpy()).all()
    elif reader == "changes":
        assert store.changes("first")["users"].ids.tolist() == [5]
    else:
        actions = {
            "load": lambda: load(server, disk.url),
            "follow": Follower(server, disk.url).refresh,
            "restore": lambda: Checkpointer(server, tmp_path / "new").restore(source=disk.url),
        }
        assert actions[reader]().step == 2
        assert_same(server.state_dict(), trainer.state_dict())
    assert raced


def publish_a_fraction(url, fails):
    torch.manual_seed(0)
    with (
        contextlib.suppress(KeyError),
        Publisher(trainer := model_of(), url, fraction=0.1) as publisher,
    ):
        publisher.publish(0)
        change(trainer, slice(100))
        publisher.publish(1, extra={"day": 1})
        if fails:
            raise KeyError
    load(server := model_of(), url)
    return torch.equal(server.users.weight, trainer.users.weight)


@pytest.mark.parametrize("fails", [False, True])
def test_closing_sends_the_rows_that_were_held_back(url, fails):
    assert publish_a_fraction(url, fails) != fails
    assert on_ranks(2, publish_a_fraction, url / "../ranks", fails) == [not fails] * 2
    assert DeltaStore(url).versions()[-1].extra == {"day": 1}


def test_an_erasure_is_not_forgotten_while_the_served_version_is_pruned(url):
    trainer, server, store = model_of(), model_of(), DeltaStore(url)
    with Checkpointer(trainer, url) as checkpointer:
        checkpointer.save(0).result()
        (follower := Follower(server, url, version=1)).refresh()
        checkpointer.save(1)
    store.compact()
    store.prune(keep_last=1)
    store.erase({"users": [17]})
    assert follower.refresh() is None and follower.stats()["holds_erased_rows"]
    follower.pin()
    follower.refresh()
    assert not server.users.weight[17].any() and not follower.stats()["holds_erased_rows"]


def test_a_follower_of_a_mirror_loses_an_erased_row_whenever_it_looks(url):
    trainer, server, store = model_of(), model_of(), DeltaStore(url)
    with Checkpointer(trainer, url, maintain=False) as checkpointer:
        checkpointer.save(0)
        checkpointer.save(1)
    store.copy(mirror := url.with_name("mirror"))
    DeltaStore(mirror).compact()
    (follower := Follower(server, mirror)).refresh()
    store.erase({"users": [17]})
    forget = mirroring._forget_all_but
    with mock.patch.object(
        mirroring, "_forget_all_but", lambda *a: (follower.refresh(), forget(*a))
    ):
        store.copy(mirror)
    follower.refresh()
    assert not server.users.weight[17].any()


def test_the_ids_that_a_callback_has_failed_on_come_again(url):
    trainer, told = model_of(), mock.Mock(side_effect=[None, OSError, OSError, None])
    follower = Follower(model_of(), url, on_refresh=told)
    with Publisher(trainer, url) as publisher:
        for step in range(3):
            change(trainer, [step])
            publisher.publish(step).result()
            with pytest.raises(OSError) if step else contextlib.nullcontext():
                follower.refresh()
    assert follower.stats()["failures_in_a_row"] == 2
    assert follower.refresh() is None and follower.refresh() is None
    version, ids = told.call_args.args
    assert (told.call_count, version.step, ids["users"].tolist()) == (4, 2, [1, 2])


def test_wait_says_what_has_failed_in_the_background(url):
    url.mkdir()
    (url / "notes.txt").touch()
    with Follower(model_of(), url, interval=0.01) as follower:
        while not follower.stats()["failures_in_a_row"]:
            pass
        with pytest.raises(TimeoutError, match="something other than a store"):
            follower.wait(0)


def test_a_new_store_is_no_erasure_of_the_old(url):
    with Publisher(model_of(), url) as publisher:
        publisher.publish(0, tag="fleet")
        publisher.erase({"users": [1]})
    (follower := Follower(model_of(), url, version="fleet")).refresh()
    shutil.rmtree(url)
    with Publisher(model_of(), url) as publisher:
        publisher.publish(0)
    assert follower.refresh() is None


def test_a_finite_version_between_two_that_are_not_is_served(url):
    trainer, follower = model_of(), Follower(model_of(), url)
    with Checkpointer(trainer, url) as checkpointer:
        for step, value in enumerate([1, math.nan, 2, math.nan]):
            trainer.users.weight.data[5] = value
            checkpointer.save(step).result()
            if step % 2:
                assert follower.refresh().step == step - 1
