from functools import partial

import pytest

from tests.support.accelerated import train
from tests.support.processes import on_ranks
from tests.support.states import assert_same


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (1, {"accumulate": 3, "scaler": True}),
        (1, {"use_stateful_dataloader": True, "use_seedable_sampler": True}),
        (2, {"accumulate": 2}),
        (2, {"dispatch_batches": True}),
    ],
    ids=str,
)
def test_a_prepared_job_saves_small_deltas_and_resumes_exactly(tmp_path, ranks, options):
    job = partial(train, **options)
    unbroken = on_ranks(ranks, job, tmp_path / "unbroken")
    on_ranks(ranks, partial(job, stop=4), tmp_path / "broken")
    resumed = on_ranks(ranks, job, tmp_path / "broken")
    for (expected, before, _), (state, versions, warnings) in zip(unbroken, resumed, strict=True):
        assert_same(state, expected)
        assert all("keep restores fast" in each for each in warnings), warnings
        assert len(versions) == len(before) - 4
        assert 0 < max(version.rows for version in versions) <= 32
        assert max(version.bytes for version in versions) < before[0].bytes / 4
