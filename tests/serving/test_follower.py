import gc
import shutil
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
import torch
from torch import nn
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.quant_embedding import QuantEmbeddingCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.types import EnumerableShardingSpec, ShardingPlan, ShardMetadata

from deltastore import (
    Checkpointer,
    DamagedStoreError,
    DeltaStore,
    Follower,
    InvalidInputError,
    MismatchError,
    Publisher,
    UnsupportedError,
)
from deltastore.loading import LoadPlan
from tests.support import recommender, zch
from tests.support.layers import spoil
from tests.support.plain import Job, Net
from tests.support.processes import on_ranks
from tests.support.serving import DTYPES, answers, quantized
from tests.support.states import assemble, assert_same, whole


def weights(model):
    return whole(dict(model.state_dict()))


def run(job, checkpointer, steps):
    states = []
    for step in steps:
        job.train(step)
        checkpointer.save(step).result()
        states.append(weights(job.model))
    return states


def test_large_updates_are_written_by_several_threads(url):
    def make():
        return torch.nn.ModuleList(torch.nn.Embedding(50_000, 16) for _ in range(3))

    trainer, server = make(), make()
    with Publisher(trainer, url) as publisher, Follower(server, url) as follower:
        for step in range(2):
            for table in trainer:
                table.weight.data[step::2] += 1
            publisher.publish(step).result()
            follower.refresh()
            assert_same(server.state_dict(), trainer.state_dict())


def test_it_waits_for_the_store_then_reads_only_changed_weights(disk, caplog, no_gaps):
    job, model = Job(), Net()
    follower = Follower(model, disk.url)
    assert follower.refresh() is follower.refresh() is follower.version is None
    assert caplog.text.count("Waiting for a first version") == 1
    with job.attach(disk.url) as checkpointer:
        run(job, checkpointer, [0])
        assert follower.refresh().number == 1
        states = run(job, checkpointer, range(1, 20))
    disk.log.clear()
    assert follower.refresh() == follower.version == DeltaStore(disk.url).versions()[-1]
    assert_same(weights(model), states[-1])
    assert not any("momentum" in path or path.startswith("layers/1-") for path in disk.fetched())
    chunks = [path for path in disk.fetched() if "/c." in path]
    assert len(chunks) == len(set(chunks))
    assert len({path.split("/")[1] for path in disk.fetched() if "@dense/0/c." in path}) == 1
    disk.log.clear()
    assert follower.refresh() is None
    assert len(disk.log) == 2


@pytest.mark.parametrize("staging_bytes", [None, 0])
def test_it_follows_rollbacks_prunes_and_pins(url, staging_bytes):
    job, model, store = Job(), Net(), DeltaStore(url)
    follower = Follower(model, url, staging_bytes=staging_bytes)

    def assert_serves(number, lag=0):
        follower.refresh()
        assert (follower.version.number, follower.lag) == (number, lag)
        assert_same(weights(model), states[number - 1])

    with job.attach(url) as checkpointer:
        states = run(job, checkpointer, range(4))
        assert_serves(4)
        checkpointer.restore(2)
        states += run(job, checkpointer, [20, 21])
        assert_serves(6)
        follower.pin(3)
        assert_serves(3, lag=3)
        follower.pin(step=20)
        assert_serves(5, lag=1)
        states += run(job, checkpointer, [22, 23])
    store.compact()
    store.prune(keep_last=1)
    assert_serves(5, lag=3)
    follower.pin()
    assert_serves(8)


def test_a_new_run_at_the_same_url_is_loaded_in_full(url):
    follower = Follower(model := Net(), url)
    for seed, saves in ((0, 2), (1, 3), (2, 3)):
        job = Job(seed=seed)
        with job.attach(url) as checkpointer:
            states = run(job, checkpointer, range(saves))
        assert follower.refresh().number == saves
        assert_same(weights(model), states[-1])
        shutil.rmtree(url)
    assert follower.refresh() is None
    assert_same(weights(model), states[-1])


@pytest.mark.parametrize(("full", "staging_bytes"), [(False, None), (True, None), (True, 0)])
@pytest.mark.parametrize("victim", ["bags/weight/c.0.0", "@dense/0/c.0"])
def test_on_any_failure_the_old_version_keeps_serving(url, victim, full, staging_bytes):
    job, model = Job(), Net()
    follower = Follower(model, url, staging_bytes=staging_bytes)
    with job.attach(url) as checkpointer:
        (state,) = run(job, checkpointer, [0])
        follower.refresh()
        job.train(1)
        checkpointer.save(1, full=full)
    spoil(url, f"layers/2-*/{victim}")
    with pytest.raises(DamagedStoreError, match=victim):
        follower.refresh()
    assert (follower.version.number, follower.lag) == (1, 1)
    assert_same(weights(model), state)
    spoil(url, f"layers/2-*/{victim}")
    assert follower.refresh().number == 2


def test_requests_see_only_whole_versions(url):
    def build():
        return nn.ModuleDict({n: nn.Embedding(30_000, 16) for n in "ab"} | {"c": nn.Linear(9, 9)})

    trainer, server, seen, stop = build(), build(), [], threading.Event()

    def serve():
        while not stop.is_set():
            with follower.lock, follower.lock:
                if version := follower.version:
                    values = {
                        p.flatten()[-1].item() for p in server.parameters() if not time.sleep(0.001)
                    }
                    seen.append((version.step, values))

    with (
        Checkpointer(trainer, url) as checkpointer,
        Follower(server, url, interval=0.002) as follower,
    ):
        threads = [threading.Thread(target=serve) for _ in range(3)]
        for thread in threads:
            thread.start()
        for step in range(12):
            for parameter in trainer.parameters():
                parameter.data[1::2] = parameter.data[-1] = step
            checkpointer.save(step).result()
            while not seen or seen[-1][0] < step:
                time.sleep(0.005)
        stop.set()
        for thread in threads:
            thread.join()
    assert all(values == {step} for step, values in seen)
    with follower.lock, pytest.raises(InvalidInputError, match="for ever"):
        follower.refresh()


def test_two_towers_are_served_apart(url):
    job = Job()
    first, second = nn.ModuleDict({"ids": Net().items, "mlp": Net().head}), Net().bags
    followers = [
        Follower(first, url, tables=["items"], rename={"items": "ids", "head": "mlp"}),
        Follower(second, url, tables=["bags"], rename={"bags": ""}),
    ]
    with job.attach(url) as checkpointer:
        for step in range(2):
            run(job, checkpointer, [step])
            assert [follower.refresh().step for follower in followers] == [step] * 2
            assert_same(
                [weights(m) for m in (first.ids, first.mlp, second)],
                [weights(m) for m in (job.model.items, job.model.head, job.model.bags)],
            )
    with pytest.raises(MismatchError, match="'ids' is not in the store"):
        Follower(first, url, version=1).refresh()


def quant_plan(model, precision):
    pooled = hasattr(model.sparse, "embedding_bags")
    sharder = (QuantEmbeddingBagCollectionSharder if pooled else QuantEmbeddingCollectionSharder)()
    places = {
        "a": plans.row_wise(compute_kernel="quant"),
        "b": plans.table_wise(1, compute_kernel="quant"),
        "c": plans.table_wise(0, compute_kernel="quant"),
    }
    if precision == "fp16":  # TorchRec splits only tables that have a scale and a bias.
        places["a"] = places["c"]
    return ShardingPlan(
        {"sparse": plans.construct_module_sharding_plan(model.sparse, places, sharder, 2, 2, "cpu")}
    )


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("plan", [None, quant_plan], ids=["unsharded", "sharded"])
def test_a_quantized_follower_equals_quantizing_again(url, precision, pooled, plan):
    server = quantized(recommender.Job(None, pooled=pooled, seed=4).model, precision, plan)
    job, follower = recommender.Job(None, pooled=pooled), Follower(server, url)
    with job.attach(url) as checkpointer:
        for step in range(3):
            run(job, checkpointer, [2 * step, 2 * step + 1])
            follower.refresh()
            assert_same(answers(server), answers(quantized(job.model, precision)))
    with pytest.raises(UnsupportedError, match="is quantized"):
        Checkpointer(server, url)


@pytest.mark.parametrize("precision", ["int8", "int4", "fp16"])
def test_published_codes_are_not_quantized_twice(url, precision):
    server = quantized(recommender.Job(None, seed=4).model, precision)
    job, follower = recommender.Job(None), Follower(server, url)
    with Publisher(job.model, url, precision=precision) as publisher:
        for step in range(3):
            job.train(step)
            publisher.publish(step).result()
            follower.refresh()
            assert_same(answers(server), answers(quantized(job.model, precision)))


def follow_on_ranks(url):
    job, server = recommender.Job("column+row+data"), recommender.Job("row+column3+table", seed=4)
    follower = Follower(server.model, url)
    with job.attach(url) as checkpointer:
        for step in range(3):
            job.train(step)
            if torch.distributed.get_rank() == 1:  # So that the column shards save different rows.
                checkpointer.mark_dirty("sparse.embedding_bags.a", [step, 900])
            checkpointer.save(step).result()
            follower.refresh()
            assert_same(assemble(server.model.state_dict()), assemble(job.model.state_dict()))


def test_a_sharded_model_follows_one_sharded_otherwise(url):
    on_ranks(2, follow_on_ranks, url)


@pytest.mark.parametrize("kind", ["mpzch", "quantized mpzch", "mch"])
@pytest.mark.parametrize("published", [False, True])
def test_identities_and_rows_change_together(url, one_rank, kind, published):
    make = partial(zch.Job, zch.mch if kind == "mch" else zch.mpzch, pooled=False)
    job, server, reference = make(), make(sharded=False, seed=4), make(sharded=False, seed=5)

    def serving(source):
        if kind == "quantized mpzch":
            return quantized(source.model, "int8")
        source.collisions.reset_inference_mode()
        return source.model.eval()

    model, ids = serving(server), zch.features(torch.cat([zch.raw_ids(step) for step in range(8)]))
    follower = Follower(model, url)
    with Publisher(job.model, url) if published else job.attach(url) as writer:
        for step in range(8):
            job.train(step)
            (writer.publish if published else writer.save)(step).result()
            follower.refresh()
            reference.model.load_state_dict(assemble(job.model.state_dict()), strict=False)
            with torch.no_grad():
                assert_same(model.vectors(ids), serving(reference).vectors(ids))
    turnovers = [DeltaStore(url).turnover(job.table, n, n + 1) for n in range(1, 8)]
    came_back = {*turnovers[-1].admitted, *turnovers[-2].admitted, *turnovers[-3].admitted}
    assert (
        came_back & {key for turnover in turnovers[:4] for key in turnover.evicted} or kind == "mch"
    )


def test_it_sees_what_another_process_commits_to_s3(s3_server):
    url, job, options = s3_server.url(), Job(), {"storage_options": s3_server.options}
    with job.attach(url, **options) as checkpointer:
        run(job, checkpointer, [0])
    follower = Follower(model := Net(), url, **options)
    assert follower.refresh().number == 1
    assert follower.refresh() is None
    code = f"""
from tests.support.plain import Job
job = Job()
with job.attach({url!r}, **{options!r}) as checkpointer:
    checkpointer.restore()
    job.model.items.weight.detach().fill_(3)
    checkpointer.save(1)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert follower.refresh().number == 2
    assert model.items.weight.unique().tolist() == [3]


def test_a_tied_table_may_be_served_untied_or_under_its_second_name(url):
    def build():
        return nn.ModuleDict({"e": nn.Embedding(99, 8), "out": nn.Linear(8, 99, bias=False)})

    trainer, untied, second = build(), build(), nn.ModuleDict({"out": nn.Embedding(99, 8)})
    trainer.out.weight = trainer.e.weight
    followers = [Follower(untied, url), Follower(second, url, tables=iter(["out"]))]
    with Checkpointer(trainer, url) as checkpointer:
        for step in range(3):
            trainer.e.weight.data[step] += 1
            checkpointer.save(step).result()
            untied.load_state_dict(weights(untied), assign=True)
            assert all(follower.refresh() for follower in followers)
            assert_same(weights(untied), weights(trainer))
            assert_same(weights(second.out), weights(trainer.e))


def test_a_pin_by_step_passes_over_an_abandoned_version(url):
    job, follower = Job(), Follower(Net(), url)
    with job.attach(url) as checkpointer:
        run(job, checkpointer, range(3))
        follower.refresh()
        checkpointer.restore(2)
        run(job, checkpointer, [2])
    follower.pin(step=2)
    assert follower.refresh().number == 4


def test_the_lock_may_be_left_on_another_thread(url):
    follower = Follower(Net(), url)
    (thread := threading.Thread(target=follower.lock.__enter__)).start()
    thread.join()
    follower.lock.__exit__()
    with Job().attach(url) as checkpointer:
        checkpointer.save(0)
    assert follower.refresh().number == 1


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantized_column_shards_get_the_whole_rows_scale(url, monkeypatch, precision):
    monkeypatch.setattr(recommender, "DIM", 128)

    def by_columns(model, precision):
        plan = quant_plan(model, "fp16")
        table = plan.plan["sparse"]["a"]
        halves = [ShardMetadata([0, 64 * n], [1001, 64], f"rank:{n}/cpu") for n in range(2)]
        table.sharding_type, table.ranks = "column_wise", [0, 1]
        table.sharding_spec = EnumerableShardingSpec(halves)
        return plan

    job, server = (
        recommender.Job(None),
        quantized(recommender.Job(None, seed=4).model, precision, by_columns),
    )
    follower = Follower(server, url)
    with job.attach(url) as checkpointer:
        for step in range(2):
            run(job, checkpointer, [step])
            follower.refresh()
            assert_same(answers(server), answers(quantized(job.model, precision)))


def test_the_rows_of_a_refresh_are_freed_once_they_are_applied(url):
    job, follower = Job(), Follower(Net(), url)
    with job.attach(url) as checkpointer:
        for step in range(2):
            job.train(step)
            checkpointer.save(step, full=True).result()
            follower.refresh()
    gc.collect()
    assert [each for each in gc.get_objects() if type(each) is LoadPlan] == []
