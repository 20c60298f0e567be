import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from deltastore import Checkpointer, DeltaStore, Follower, load
from deltastore.storage import Folder
from deltastore.store.format import Patch
from deltastore.store.maintenance import Maintainer, Retention
from deltastore.store.maintenance.merging import Weight, start_of_merge
from deltastore.store.read import History
from deltastore.store.write import rewriting
from tests.support.layers import flip
from tests.support.plain import Job, restored, settle
from tests.support.processes import on_ranks
from tests.support.states import assert_same, whole
from tests.support.stores import applied, contents, files, rows


def chain_of(url):
    history = History.open(Folder(url))
    return history.chain(history.newest())


def maintainer_of(url):
    return Maintainer(Folder(url), History.open(Folder(url)).identity, Retention())


def simulate(full, delta, saves):
    """With no row written twice. Returns the worst restore, and how often a byte is rewritten."""
    chain, worst, rewritten = [full], 0, 0
    for _ in range(saves):
        chain.append(delta)
        start = start_of_merge(chain)
        if start is not None:
            size = sum(each.rows for each in chain[start:-1])
            chain[start:-1] = [Weight(size, delta.overhead) if start else full]
            rewritten += size if start else 2 * full.rows
        worst = max(worst, sum(each.total for each in chain) / full.total)
    return worst, rewritten / (saves * delta.rows)


@pytest.mark.parametrize("share", [1e-5, 1e-4, 1e-3, 0.01, 0.1])
@pytest.mark.parametrize("size", [10**8, 10**12])
def test_restores_stay_quick_and_a_byte_is_rewritten_a_few_times(size, share):
    worst, rewrites = simulate(Weight(size, 10**7), Weight(int(2 * share * size), 10**6), 5000)
    assert worst < 1.9 and rewrites < 10


@pytest.mark.parametrize("seed", range(6))
def test_every_version_stays_exact_through_merges_rollbacks_and_prunes(url, seed, each_format):
    chance, store, expected = random.Random(seed), DeltaStore(url, chunk_bytes=256), {0: {}}
    newest, merged = 0, set()
    for step in range(45):
        ids = chance.sample(range(60), 12)
        table = chance.choice(["a", "a", f"b{step // 20}"])
        changes = {table: rows(ids[:8], step, deleted=ids[8:])}
        expected[newest + 1] = applied(expected[newest], changes)
        newest = store.commit(changes, step=step).number
        maintainer_of(url).make_round()
        merged |= {ref.merge for ref in chain_of(url)}
        kept, roll = [version.number for version in store.versions()], chance.random()
        if roll < 0.08:
            expected[newest + 1] = expected[target := chance.choice(kept)]
            newest = store.rollback(target).number
        elif roll < 0.11:
            store.compact(version=chance.choice(kept))
        elif roll < 0.14 and seed % 2:
            store.prune(keep_last=6)
        assert contents(store) == expected[newest]
    report = store.verify()
    assert report.ok and not report.broken and len(merged) > 1
    assert all(contents(store, number) == expected[number] for number in report.restorable)


class Varied(nn.Module):
    """Its dense state is kept, patched and rewritten at different times."""

    def __init__(self):
        super().__init__()
        self.table, self.small = nn.Embedding(4000, 16), nn.Embedding(10, 4)
        self.patched = nn.Parameter(torch.randn(3000, 16))
        self.rare, self.frozen = (nn.Parameter(torch.randn(5000)) for _ in range(2))

    def change(self, step):
        self.table.weight.data[torch.randint(4000, (300,))] += 1
        self.small.weight.data[: 10 if step % 3 else 1] += 1
        self.patched.data[torch.randint(3000, (60,))] += 1
        self.rare.data[: 5000 if step % 17 == 0 else step % 2] += 1


def test_a_long_run_keeps_a_short_chain_every_version_and_a_small_store(url, caplog):
    model, states, saved = Varied(), {}, 0
    follower = Follower(served := Varied(), url)
    with Checkpointer(model, url) as checkpointer:
        for step in range(120):
            model.change(step)
            version = checkpointer.save(step).result()
            settle(checkpointer)
            states[version.number], saved = whole(model.state_dict()), saved + version.bytes
            assert checkpointer.stats()["layers"] == len(chain_of(url)) < 12
            if step % 7 == 0:
                assert sum(map(len, files(url).values())) < 3 * saved
                load(fresh := Varied(), url)
                follower.refresh()
                assert_same([fresh.state_dict(), served.state_dict()], [states[step + 1]] * 2)
    assert {f"merged/{path.name}" for path in url.glob("merged/*") if path.is_dir()} == {
        ref.path for ref in chain_of(url) if ref.merge
    }
    assert DeltaStore(url).verify().restorable == list(states) and not caplog.messages
    for number in (1, 60, *range(110, 121)):
        load(fresh, url, version=number)
        assert_same(fresh.state_dict(), states[number])
    with Checkpointer(fresh, url) as checkpointer:  # It goes on patching what the merges hold.
        checkpointer.restore()
        fresh.change(1)
        assert checkpointer.save(120).result().bytes < 80_000
    load(model, url)
    assert_same(model.state_dict(), fresh.state_dict())


def test_patches_of_any_widths_join():
    chance, size = np.random.default_rng(0), 100
    patches = [
        Patch(np.array(ids), chance.integers(255, size=(len(ids), width), dtype=np.uint8))
        for ids, width in (([0, 4], 24), ([1, 6], 16), ([2], 16))
    ]
    expected, found = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    for patch in patches:
        patch.apply(expected)
    (joined := Patch.joined(patches, size)).apply(found)
    assert joined.fits(size) and np.array_equal(found, expected)


def long_run(url, **options):
    job = Job()
    with job.attach(url, **options) as checkpointer:
        for step in range(25):
            job.train(step)
            checkpointer.save(step)
    return job.state()


def test_maintain_false_leaves_the_chain_to_someone_else(url):
    state = long_run(url, maintain=False)
    assert len(chain_of(url)) == 25
    assert maintainer_of(url).make_round().number == 25
    assert len(chain_of(url)) <= 3
    assert_same(restored(Job, url), state)


@pytest.mark.parametrize("pattern", ["*.json", "*/zarr.json", "*/*.zip"])
def test_a_damaged_merge_is_passed_over_and_made_again(url, caplog, pattern):
    state = long_run(url, maintain=False)
    maintainer_of(url).make_round()
    (path,) = url.glob(f"merged/{pattern}")
    flip(path, "items/weight/c.0.0" if path.suffix == ".zip" else None)
    assert_same(restored(Job, url), state)
    assert "A merged layer is passed over" in caplog.text
    report = DeltaStore(url).verify()
    assert [each.path for each in report.problems] == [str(path.relative_to(url))]
    assert not report.broken
    maintainer = maintainer_of(url)
    for _ in range(3):
        maintainer.make_round()
    assert DeltaStore(url).verify().ok and len(chain_of(url)) <= 3


def test_verify_and_repair_know_that_a_merge_still_has_the_rows_of_a_damaged_delta(url):
    state = long_run(url, maintain=False)
    maintainer_of(url).make_round()
    flip(next(url.glob("layers/20-*/zarr.json")))
    assert DeltaStore(url).verify().broken == list(range(20, 25))
    assert DeltaStore(url).repair().rolled_back_to is None
    assert DeltaStore(url).drop(*range(20, 25)).layers
    assert DeltaStore(url).verify().ok and not list(url.glob("merged/*"))
    assert_same(restored(Job, url), state)


def test_what_kills_have_left_goes_with_the_next_job(url):
    long_run(url)
    debris = [url / f"merged/24-from0-{'0' * 16}", url / f"layers/26-{'0' * 16}"]
    for path in debris:
        path.mkdir(parents=True)
        (path / "0-0.zip").write_bytes(b"half")
    with (job := Job()).attach(url) as checkpointer:
        checkpointer.restore()
        checkpointer.save(25)
    assert not any(path.exists() for path in debris)
    assert_same(restored(Job, url), job.state())


def test_a_mirror_gets_the_merges(url):
    state = long_run(url)
    DeltaStore(url).copy(mirror := url.with_name("mirror"))
    assert chain_of(mirror) == chain_of(url) and any(ref.merge for ref in chain_of(url))
    assert_same(restored(Job, mirror), state)


def merge_on_all_ranks(url, keep_last):
    """Small chunks make small objects, so that a merge is many tasks."""
    tasks, run = [], rewriting._read_window
    rewriting._read_window = lambda *arguments: tasks.append(1) or run(*arguments)
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Embedding(size, 16) for size in (30_000, *[300] * 9))
    with Checkpointer(model, url, chunk_bytes=4096, keep_last=keep_last) as checkpointer:
        for step in range(14):
            for table in model:
                table.weight.data[torch.randint(len(table.weight), (len(table.weight) // 4,))] += 1
            checkpointer.save(step)
            if step % 2:
                settle(checkpointer)
    expected = whole(model.state_dict())
    model[0].weight.data.zero_()
    load(model, url)
    assert_same(model.state_dict(), expected)
    rewriting._read_window = run
    return len(tasks)


@pytest.mark.parametrize("keep_last", [None, 2])
def test_all_ranks_share_the_work(url, keep_last):
    tasks = on_ranks(3, merge_on_all_ranks, url, keep_last)
    assert min(tasks) > 0 and max(tasks) < 0.7 * sum(tasks)
    assert DeltaStore(url).verify().ok and len(chain_of(url)) < 8


def merge_column_shards(url):
    from tests.support.recommender import Job

    job = Job("column")
    with job.attach(url) as checkpointer:
        for step in range(16):
            job.train(step)
            for shard, _ in checkpointer._saver.model.shards:  # Rows that only one shard saves.
                shard.tensors()["weight"][(step + dist.get_rank()) % 6] += 1
            checkpointer.save(step)
            settle(checkpointer)
    assert_same(job.state(), restored(partial(Job, "column"), url))


def test_column_shards_that_saved_different_rows(url):
    on_ranks(2, merge_column_shards, url)
    assert any(ref.merge and ref.merge.first for ref in chain_of(url))


def test_a_watcher_goes_on_once_the_damage_is_repaired(url):
    long_run(url, maintain=False)
    DeltaStore(url).copy(mirror := url.with_name("mirror"))
    flip(next(url.glob("layers/20-*/*.zip")), "items/weight/c.0.0")
    maintainer = maintainer_of(url)
    assert [maintainer.make_round(), maintainer.make_round(), maintainer.broken] == [None, None, 1]
    DeltaStore(url).repair(source=mirror)
    assert maintainer.make_round().number == 25
