import pytest
import torch.distributed as dist

from deltastore import Checkpointer, DeltaStore, Follower, Publisher, StorageError, load
from tests.support.hash_table import hashed, is_own
from tests.support.processes import on_ranks

KEYS = [-(1 << 63), -5, 0, 3, 8, (1 << 63) - 1, *range(100, 140)]


def live_a_little(table, step):
    table.update(KEYS[step::3] if step else KEYS, by=step + 0.5)
    table.evict(KEYS[step * 2 : step * 2 + 2] if step else [])


@pytest.mark.parametrize("reports", [False, True])
def test_deltas_deletions_and_a_rollback_in_place(url, reports):
    model, states = hashed(reports=reports), []
    with Checkpointer(model, url) as checkpointer:
        for step in range(12):
            live_a_little(model.users, step)
            model.users.rows_read = 0
            version = checkpointer.save(step).result()
            states.append(model.users.contents())
            assert not step or version.rows <= len(KEYS[step::3])
            assert not step or (model.users.rows_read <= 2 * len(KEYS[step::3])) == reports
        assert checkpointer.audit() == {}
        for number in (3, 12, 1, 7):
            checkpointer.restore(number)
            assert model.users.contents() == states[number - 1]
        checkpointer.restore()
        assert checkpointer.save(12).result().rows == 0


def test_a_failed_save_loses_neither_rows_nor_deletions(disk):
    model = hashed(reports=True)
    with Checkpointer(model, disk.url) as checkpointer:
        live_a_little(model.users, 0)
        checkpointer.save(0).result()
        disk.fail("create", "versions/")
        live_a_little(model.users, 1)
        checkpointer.save(1)
        with pytest.raises(StorageError):
            checkpointer.wait()
        disk.heal()
        checkpointer.save(2)
    with Checkpointer(fresh := hashed(), disk.url) as checkpointer:
        checkpointer.restore()
    assert fresh.users.contents() == model.users.contents()


@pytest.mark.parametrize("published", [False, True])
def test_a_follower_and_load_serve_it_with_its_deletions(url, tmp_path, published):
    model, server, told = hashed(reports=True), hashed(), []
    follower = Follower(server, url, on_refresh=lambda _, ids: told.append(ids["users"]))
    with (
        (Publisher if published else Checkpointer)(model, url) as writer,
        Checkpointer(model, tmp_path / "beside") as beside,
    ):
        for step in range(6):
            before = model.users.contents(counts=False)
            live_a_little(model.users, step)
            beside.save(step)
            (writer.publish(step) if published else writer.save(step, full=step == 4)).result()
            follower.refresh()
            now = model.users.contents(counts=False)
            assert server.users.contents() == now
            differing = sorted(key for key in before | now if before.get(key) != now.get(key))
            assert told[-1] is None if not step else told[-1].tolist() == differing
    server.users.update([77])
    load(server, url)
    assert server.users.contents() == now


def go_on(url, steps):
    model = hashed()
    with Checkpointer(model, url) as checkpointer:
        checkpointer.restore()
        assert all(map(is_own, model.users.rows))
        for step in steps:
            live_a_little(model.users, step)
            version = checkpointer.save(step).result()
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, model.users.contents())
    return {key: row for each in gathered for key, row in each.items()}, version.kind


def test_it_moves_to_any_world_size(url):
    unbroken = hashed().users
    for ranks, steps in ((2, range(3)), (3, range(3, 14)), (1, [14])):
        for step in steps:
            live_a_little(unbroken, step)
        assert on_ranks(ranks, go_on, url, steps)[0] == (unbroken.contents(), "delta")
    assert DeltaStore(url).read("users").ids.tolist() == list(unbroken.contents())
