"""A resumed `Batches` gives the batches of an unbroken run, or says why it may not."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from deltastore import Batches, Checkpointer, InvalidInputError

GENERATORS = {
    "python": (random.Random, random.Random.random),
    "numpy": (np.random.default_rng, np.random.Generator.random),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda generator: torch.rand((), generator=generator).item(),
    ),
}


class Negatives:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 5

    def __getitem__(self, at):
        return at + self.draw()


class OwnGenerator(Negatives):
    def __init__(self, kind):
        make, draw = GENERATORS[kind]
        self.generator = make(0)
        super().__init__(lambda: draw(self.generator))


def train(batches, count=None):
    return [(float(b.sum()), batches.trained())[0] for b in itertools.islice(batches, count)]


def broken_run(make, at, make_again=None):
    first, second = Batches(make(), epochs=3), Batches((make_again or make)(), epochs=3)
    seen = train(first, at)
    second.load_state_dict(first.state_dict())
    return seen + train(second)


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("at", [3, 5, 8])
@pytest.mark.parametrize("stateful", [False, True])
def test_a_datasets_own_generator_resumes_exactly(caplog, kind, at, stateful):
    def make():
        return loader(ConcatDataset([OwnGenerator(kind)]), shuffle=True)

    loader = stateful_loader() if stateful else DataLoader
    assert broken_run(make, at) == train(Batches(make(), epochs=3))
    assert caplog.messages == []


def test_what_set_epoch_seeds_stays_seeded():
    class Reseeding(OwnGenerator):
        def set_epoch(self, epoch):
            self.generator.seed(epoch)

    generators = [random.Random(epoch) for epoch in range(3)]
    expected = [at + generator.random() for generator in generators for at in range(5)]
    for at in (0, 5, 7):
        assert broken_run(lambda: DataLoader(Reseeding("python")), at) == expected


def test_the_generator_of_a_datasets_helper_resumes_exactly():
    def make():
        dataset = Negatives(lambda: dataset.helper.draw())
        dataset.helper = OwnGenerator("numpy")
        return DataLoader(dataset)

    assert broken_run(make, 5) == train(Batches(make(), epochs=3))


def test_a_change_in_one_column_of_a_batch_draws_a_warning(caplog):
    triples = torch.zeros(512, 3)
    other = triples.index_fill(1, torch.tensor([2]), 1)
    broken_run(lambda: DataLoader(triples, 256), 1, lambda: DataLoader(other, 256))
    assert "Its data has changed" in caplog.text


def test_a_generator_that_training_shares_draws_a_warning(url, caplog):
    generator = torch.Generator()
    state = {"noise": generator, "data": Batches(DataLoader(range(5), generator=generator))}
    Checkpointer(torch.nn.Linear(1, 1), url, state=state).close()
    assert "['noise'] in state= are also a loader's" in caplog.text


def test_a_save_from_inside_the_loader_has_the_generators_of_training(url):
    expected = torch.get_rng_state()
    with Checkpointer(torch.nn.Identity(), url) as checkpointer:
        next(Batches(map(checkpointer.save, [0]))).result()  # As a signal handler might.
        checkpointer.restore()
    assert torch.equal(torch.get_rng_state(), expected)


def stateful_loader():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


def test_a_generator_out_of_reach_draws_a_warning(caplog):
    broken_run(lambda: DataLoader(Negatives(random.Random(0).random)), 8)
    assert "a random generator that Batches cannot reach" in caplog.text


def test_a_stateful_loader_with_workers_draws_a_warning(caplog):
    seen = broken_run(lambda: stateful_loader()(range(5), num_workers=1), 8)
    assert seen == [*range(5)] * 3
    assert "lacks the random generators of its workers" in caplog.text


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (DataLoader(range(6), 3), "batch size 2, which is now 3"),
        (DataLoader(range(8), 2), "dataset length 6, which is now 8"),
        (DataLoader(range(6), 2, shuffle=True), "type of sampler"),
        (DataLoader(range(1, 7), 2), "Its data has changed"),
    ],
)
def test_another_loader_draws_one_warning(caplog, other, cause):
    broken_run(lambda: DataLoader(range(6), 2), 2, lambda: other)
    (message,) = caplog.messages
    assert cause in message


@pytest.mark.parametrize(("left_out", "cause"), [(range(20), "never called"), ([7], "some steps")])
def test_a_forgotten_trained_draws_one_warning(caplog, left_out, cause):
    batches = Batches(range(20))
    for batch in batches:
        if batch not in left_out:
            batches.trained()
        batches.state_dict()
    (message,) = caplog.messages
    assert cause in message


def test_len_counts_all_epochs():
    assert len(Batches(DataLoader(range(5), 2), epochs=3)) == 9
    assert list(Batches(iter([1, 2]))) == [1, 2]
    with pytest.raises(InvalidInputError, match="has a length only if"):
        len(Batches([1], epochs=None))


def test_a_loop_by_epoch_resumes_wherever_it_saved():
    def run(state=None):
        events, batches = [], Batches(DataLoader(range(3), shuffle=True), epochs=2)
        if state:
            batches.load_state_dict(state)
        for epoch, rest in batches.by_epoch():
            for batch in rest:
                batches.trained()
                events.append(((epoch, int(batch)), batches.state_dict()))
            events.append(((epoch, "evaluate"), batches.state_dict()))
        return events

    unbroken = run()
    assert len(unbroken) == 8
    for at, (_, state) in enumerate(unbroken, 1):
        assert [event for event, _ in run(state)] == [event for event, _ in unbroken[at:]]
