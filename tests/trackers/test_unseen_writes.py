"""Writes that the marks do not see are saved all the same."""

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
from deltastore.trackers.fingerprints import row_fingerprints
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


WRITES = {
    "all rows": lambda job: job.model.items.weight.data.mul_(0.99),
    "a tenth, by NumPy": lambda job: job.model.items.weight.detach().numpy()[::10].fill(1),
    "the hot rows": lambda job: job.model.items.weight.data.index_fill_(0, plain.ids_at(1), 1),
    "momentum": lambda job: job.optimizers[0].state[job.model.items.weight]["sum"].data.add_(1),
}


@pytest.mark.parametrize("write", WRITES)
def test_the_spot_check_makes_that_very_save_exact_and_warns_once(url, caplog, write):
    job, states = Job(), []
    with job.attach(url) as checkpointer:
        for number in range(4):
            job.train(number)
            if number >= 2:
                WRITES[write](job)
            checkpointer.save(number)
            states.append(job.state())
    (message,) = caplog.messages
    assert "['items'] are compared" in message and "no hook saw" in message
    for number, state in enumerate(states, 1):
        assert_same(restored(Job, url, number), state)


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


def test_it_raises_no_false_alarm_and_draws_from_none_of_the_users_generators(disk, caplog):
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
    assert caplog.messages == []


@pytest.mark.parametrize("writer", [Checkpointer, Publisher])
def test_comparing_is_exact_under_a_write_to_one_row_and_needs_no_hook(url, caplog, writer):
    tbe = kernel()
    with writer(tbe, url, track="compare") as attached:
        save = getattr(attached, "save", None) or attached.publish
        save(0)
        tbe.weights_host.data[8 * 777] = 5
        step(tbe, [3, 4])
        assert save(1).result().rows == 3
        assert "forward" not in vars(tbe)
    assert caplog.messages == []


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


def test_several_threads_may_train_one_kernel_while_it_is_saved(url, caplog):
    tbe, errors = kernel(), []

    def train(seed):
        try:
            for ids in np.random.default_rng(seed).integers(ROWS, size=(400, 4)):
                step(tbe, ids)
        except Exception as error:
            errors.append(error)

    with Checkpointer(tbe, url) as checkpointer:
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
    with Checkpointer(tbe, url) as checkpointer:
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


def test_another_threads_write_inside_a_step_is_noticed(url, monkeypatch):
    def step_beside_a_write(*arguments, **options):
        job.model.items.weight.detach()[12345] = 0
        return update(*arguments, **options)

    job, module = Job(), sys.modules["torch.optim.adagrad"]
    update = module.adagrad
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        monkeypatch.setattr(module, "adagrad", step_beside_a_write)
        job.train(1)
        checkpointer.save(1)
    assert_same(job.state(), restored(Job, url))


def test_a_second_optimizer_is_noticed_even_if_it_writes_one_row(url, caplog):
    job = Job()
    weight = job.model.items.weight
    with job.attach(url) as checkpointer:
        checkpointer.save(0)
        weight.grad = torch.zeros_like(weight).index_fill_(0, torch.tensor([12345]), 1)
        torch.optim.Adam([weight], fused=True).step()
        checkpointer.save(1)
    assert "Adam steps them too" in caplog.text
    assert_same(restored(Job, url), job.state())


def test_torchrecs_wrappers_do_not_count_as_a_second_optimizer(url, caplog):
    from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper

    table = nn.Embedding(ROWS, 4, sparse=True)
    keyed = KeyedOptimizerWrapper({"w": table.weight}, partial(torch.optim.SGD, lr=1))
    optimizer = CombinedOptimizer([keyed])
    with Checkpointer(table, url, optimizer=optimizer) as checkpointer:
        checkpointer.save(0)
        table(torch.tensor([7])).sum().backward()
        optimizer.step()
        assert checkpointer.save(1).result().rows == 1
    assert caplog.messages == []


def test_a_forward_taken_before_attaching_is_noticed(url, caplog):
    tbe = kernel()
    forward = tbe.forward
    with Checkpointer(tbe, url) as checkpointer:
        checkpointer.save(0)
        for number in range(1, 4):
            step(tbe, [number])
            step(forward, [10_000 + number])
            rows = checkpointer.save(number).result().rows
            assert_stored(tbe, url)
    assert rows == 2
    assert "reference from before attaching" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8, torch.int64])
@pytest.mark.parametrize("shape", [(), (3,), (4,)])
def test_a_fingerprint_changes_with_any_bit_and_with_two_signs(dtype, shape):
    row = torch.ones((1, *shape), dtype=dtype).view(-1).view(torch.uint8)
    flips = torch.from_numpy(np.packbits(np.eye(8 * len(row), dtype=bool), axis=1))
    signs = torch.ones((1, *shape), dtype=dtype).neg().view(-1).view(torch.uint8)
    rows = torch.cat([row[None], row ^ flips, signs[None]]).unique(dim=0)
    assert len(row_fingerprints([rows.view(dtype).view(-1, *shape)]).unique()) == len(rows)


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
