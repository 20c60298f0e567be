"""However a row is written, the next save has it."""

import multiprocessing
import random
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from deltastore import Checkpointer, DeltaStore, Publisher, load
from deltastore.saving.selection import ChangedRows
from deltastore.trackers import scan
from tests.support import plain, recommender
from tests.support.plain import restored
from tests.support.processes import on_ranks
from tests.support.ssd_native import plain_tbe
from tests.support.states import assert_same

ROWS = 20_000
Job = partial(plain.Job, model=partial(plain.Net, rows=ROWS))


def kernel():
    tbe = plain_tbe([(ROWS, 8)], [0], torch.float32)
    tbe.init_embedding_weights_uniform(-1, 1)
    return tbe


def step(forward, ids):
    forward(torch.as_tensor(ids), torch.arange(len(ids) + 1)).square().sum().backward()


def assert_stored(tbe, url):
    (table,) = DeltaStore(url).tables()
    stored = DeltaStore(url).read(table).columns
    assert np.array_equal(stored["weight"], tbe.split_embedding_weights()[0])
    assert np.array_equal(stored["momentum1"], tbe.split_optimizer_states()[0][0])


def sums(job):
    return job.optimizers[0].state[job.model.items.weight]["sum"]


def assign(job):
    with torch.no_grad():
        job.model.items.weight[[7, 900]] = 3


WRITES = {
    ".data": (3, lambda job: job.model.items.weight.data[600:603].zero_()),
    "NumPy": (2000, lambda job: job.model.items.weight.detach().numpy()[::10].fill(1)),
    "signs": (1, lambda job: job.model.items.weight.data[-1].neg_()),
    "momentum": (2, lambda job: sums(job).numpy()[5:7, 3].fill(9)),
    "assigning": (2, assign),
    "the same values": (0, lambda job: job.model.load_state_dict(job.model.state_dict())),
}


@pytest.mark.parametrize("mark_dirty", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_the_next_save_has_just_the_rows_that_were_written(url, caplog, write, mark_dirty):
    job, (count, write) = Job(), WRITES[write]
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        job.train(1)
        checkpointer.save(1)
        write(job)
        if mark_dirty:
            checkpointer.mark_dirty("items")
        assert checkpointer.save(2).result().rows == count
        assert checkpointer.save(3).result().rows == 0
    assert caplog.messages == []
    assert_same(job.state(), restored(Job, url))


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_that_the_scan_copies_are_right_as_their_number_rises_and_falls(
    url, monkeypatch, threads
):
    monkeypatch.setattr(scan, "_PIECE_BYTES", 300_000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    job, random, gathered, of = Job(), np.random.default_rng(0), [], ChangedRows.only

    def note(change, *arguments):
        gathered.append(change.batches is not None)
        return of(change, *arguments)

    with job.attach(url, chunk_bytes=1000) as checkpointer:
        checkpointer.save(0)
        monkeypatch.setattr(ChangedRows, "only", note)
        for count in (500, 520, 3, 4000, 4000, ROWS, ROWS, 1):
            job.model.items.weight.data[random.choice(ROWS, count, replace=False)] += 1
            assert checkpointer.save(1).result().rows == count
            stored = DeltaStore(url).read("items").columns["weight"]
            assert np.array_equal(stored, job.model.items.weight.detach())
    assert gathered == [False, True, True, False, True, False, True, True]


@pytest.mark.parametrize("staging_bytes", [0, None])
def test_a_row_that_changes_after_the_scan_and_then_changes_back_is_not_lost(
    url, monkeypatch, staging_bytes
):
    """As when another thread swaps averaged weights in and out."""
    job, of = Job(), ChangedRows.only
    row = job.model.items.weight.data[5]
    with job.attach(url, staging_bytes=staging_bytes) as checkpointer:
        checkpointer.save(0)
        row.fill_(1)
        with monkeypatch.context() as patch:
            patch.setattr(ChangedRows, "only", lambda *a: (row.fill_(2), of(*a))[1])
            checkpointer.save(1).result()
        row.fill_(1)
        checkpointer.save(2)
    assert_same(job.state(), restored(Job, url))


def test_the_default_installs_no_hook_and_breaks_no_compiled_graph(url):
    def hooks():
        owners = [
            job.model,
            *job.model.modules(),
            *job.optimizers,
            sys.modules["torch.optim.optimizer"],
        ]
        found = [
            {k: len(v) if "hook" in k and hasattr(v, "__len__") else 0 for k, v in vars(o).items()}
            for o in owners
        ]
        return found, [
            (each._backward_hooks, each._post_accumulate_grad_hooks)
            for each in job.model.parameters()
        ]

    job = Job(torch.optim.SGD, model=partial(plain.Net, sparse=False))
    job.model.fused = kernel()
    job.forward = torch.compile(job.model, backend="eager", fullgraph=True)
    job.train(0)
    before = hooks()
    with job.attach(url) as checkpointer, torch.compiler.set_stance("fail_on_recompile"):
        for number in range(1, 3):
            job.train(number)
            checkpointer.save(number).result()
        assert hooks() == before


@pytest.mark.parametrize("track", ["auto", "marks"])
def test_a_fused_table_trains_under_compiled_autograd(url, track):
    tbe = kernel()
    with Checkpointer(tbe, url, track=track) as checkpointer:
        checkpointer.save(0)
        loss = tbe(torch.tensor([3, 4]), torch.arange(3)).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        assert checkpointer.save(1).result().rows == 2
    assert_stored(tbe, url)


def test_it_works_from_a_restore_on_and_for_fused_tables_and_publishers(url, tmp_path):
    tbe, server = kernel(), kernel()
    with Checkpointer(tbe, url) as checkpointer, Publisher(tbe, tmp_path / "stream") as publisher:
        checkpointer.save(0)
        checkpointer.restore()
        publisher.publish(0)
        tbe.weights_host.data.mul_(0.5)
        checkpointer.save(1)
        publisher.publish(1)
    assert_stored(tbe, url)
    load(server, tmp_path / "stream")
    assert torch.equal(server.weights_host, tbe.weights_host)


def test_a_save_draws_from_none_of_the_users_generators(disk):
    def generators():
        return [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()]

    job = Job()
    job.model.items.weight.data[600:] = float("nan")
    with job.attach(disk.url) as checkpointer:
        for number in range(12):
            job.train(number)
            disk.fail("create", "versions/") if number == 5 else disk.heal()
            before = generators()
            failed = checkpointer.save(number).exception()
            assert_same(generators(), before)
            if failed:
                with pytest.raises(type(failed)):
                    checkpointer.wait()


@pytest.mark.parametrize("track", ["auto", "compare"])
@pytest.mark.parametrize("writer", [Checkpointer, Publisher])
def test_a_write_to_one_row_of_a_fused_table_is_saved(url, caplog, writer, track):
    tbe = kernel()
    with writer(tbe, url, track=track) as attached:
        save = getattr(attached, "save", None) or attached.publish
        save(0)
        tbe.weights_host.data[8 * 777] = 5
        step(tbe, [3, 4])
        assert save(1).result().rows == 3
    assert caplog.messages == []


def test_marks_miss_such_a_write_until_mark_dirty_or_audit_and_plain_tables_do_not(url):
    model = nn.ModuleDict({"fused": kernel(), "plain": nn.Embedding(9, 2, sparse=True)})
    (weight,) = model.fused.split_embedding_weights()
    with Checkpointer(model, url, track="marks") as checkpointer:
        checkpointer.save(0)
        step(model.fused, [3, 4])
        weight[[10, 20, 30]] = model.plain.weight.data[1].fill_(1)[0]
        assert checkpointer.save(1).result().rows == 2 + 1
        (table,) = DeltaStore(url).tables().keys() - {"plain"}
        checkpointer.mark_dirty(table, [20])
        assert checkpointer.audit() == {table: 2}
        assert checkpointer.save(2).result().rows == 3
        checkpointer.mark_dirty(table)
        assert checkpointer.save(3).result().rows == ROWS


def test_marks_see_what_another_object_loads(url, tmp_path):
    tbe = kernel()
    with Checkpointer(kernel(), tmp_path / "other") as other:
        other.save(0)
    with Checkpointer(tbe, url, track="marks") as checkpointer:
        checkpointer.save(0)
        load(tbe, tmp_path / "other")
        checkpointer.save(1)
    assert_stored(tbe, url)


def hogwild(url, share_first):
    tbe = kernel()
    if share_first:
        tbe.share_memory()
    with Checkpointer(tbe, url) as checkpointer:
        checkpointer.save(0).result()
        tbe.share_memory()
        child = multiprocessing.get_context("fork").Process(target=step, args=(tbe, [5, 6, 7]))
        child.start()
        child.join()
        assert checkpointer.save(1).result().rows == 3
    assert_stored(tbe, url)


@pytest.mark.parametrize("share_first", [True, False])
def test_a_fused_table_in_shared_memory_is_compared(url, share_first):
    on_ranks(1, hogwild, url, share_first)


@pytest.mark.parametrize("track", ["auto", "marks"])
def test_several_threads_may_train_one_kernel_while_it_is_saved(url, track):
    tbe, errors = kernel(), []

    def train(seed):
        try:
            for ids in np.random.default_rng(seed).integers(ROWS, size=(400, 4)):
                step(tbe, ids)
        except Exception as error:
            errors.append(error)

    with Checkpointer(tbe, url, track=track) as checkpointer:
        checkpointer.save(0)
        threads = [threading.Thread(target=train, args=(seed,)) for seed in range(3)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            checkpointer.save(1)
        checkpointer.save(2)
    assert errors == []
    assert_stored(tbe, url)


def test_a_save_between_a_fused_rows_mark_and_its_update_loses_nothing(url):
    tbe = kernel()
    with Checkpointer(tbe, url, track="marks") as checkpointer:
        checkpointer.save(0)
        step(tbe, [1])
        output = tbe(torch.tensor([5, 6]), torch.arange(3))
        output.register_hook(lambda _: checkpointer.save(1).result() and None)
        output.square().sum().backward()
        assert checkpointer.save(2).result().rows == 2
    assert_stored(tbe, url)


def test_a_save_from_a_signal_handler_inside_a_step_loses_nothing(url, monkeypatch):
    def interrupted_step(*arguments, **options):
        signal.raise_signal(signal.SIGUSR1)
        return update(*arguments, **options)

    job, module = Job(), sys.modules["torch.optim.adagrad"]
    update = module.adagrad
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        previous = signal.signal(signal.SIGUSR1, lambda *_: checkpointer.save(1).result())
        with monkeypatch.context() as patch:
            patch.setattr(module, "adagrad", interrupted_step)
            job.train(1)
        signal.signal(signal.SIGUSR1, previous)
        assert 0 < checkpointer.save(2).result().rows <= 16
    assert_same(restored(Job, url), job.state())


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [
        (partial(torch.optim.SGD, weight_decay=0.1), "SGD has weight decay"),
        (torch.optim.Adam, "Adam's momentum"),
    ],
)
def test_deltas_that_are_not_small_draw_one_warning_with_the_cause(url, caplog, optimizer, cause):
    job = plain.Job(optimizer, model=partial(plain.Net, sparse=False))
    job.train(*range(80))
    with job.attach(url) as checkpointer:
        for number in range(8):
            job.train(number)
            checkpointer.save(number)
    (message,) = [each for each in caplog.messages if "not small" in each]
    assert "['items', 'bags']" in message and cause in message


def test_a_tiny_table_may_change_throughout(url, one_rank, caplog):
    job = recommender.Job()
    with job.attach(url) as checkpointer:
        for number in range(6):
            job.train(*range(3 * number, 3 * number + 3))
            checkpointer.save(number)
    assert len(DeltaStore(url).changes(5)["sparse.embedding_bags.c"]) > 3
    assert not [each for each in caplog.messages if "not small" in each]
