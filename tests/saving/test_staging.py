import threading
import weakref

import pytest
from torch import nn

from deltastore import Checkpointer
from deltastore.ranks import Ranks
from deltastore.saving import staging
from tests.support.plain import Job
from tests.support.processes import on_ranks

GIB = 1 << 30


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 4096, "job/memory.current": 3000}),
        (
            "7:memory:/job",
            {"memory/job/memory.limit_in_bytes": 4096, "memory/job/memory.usage_in_bytes": 3000},
        ),
    ],
    ids=["version 2, on a group above", "version 1"],
)
def test_free_memory_honours_a_containers_limit(tmp_path, monkeypatch, line, files):
    for name, number in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{number}\n")
        (tmp_path / name).with_name("memory.stat").write_text(
            "inactive_file 500\ntotal_inactive_file 500\n"
        )
    (tmp_path / "own").write_text(f"3:cpu:/job\n{line}\n")
    monkeypatch.setattr(staging, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(staging, "_ROOT", tmp_path)
    assert staging.free_memory() == 4096 - 3000 + 500


def budget(url):
    staging.free_memory = lambda: 8 * GIB
    with Checkpointer(nn.Embedding(4, 2), url) as checkpointer:
        return checkpointer._saver._context.staging.budget


def test_the_ranks_on_a_host_share_half_of_its_free_memory(url):
    assert on_ranks(2, budget, url) == [2 * GIB] * 2


@pytest.mark.parametrize(("free", "blocks"), [(GIB, False), (1 << 20, True)])
def test_a_first_save_waits_for_storage_only_if_it_does_not_fit(disk, monkeypatch, free, blocks):
    monkeypatch.setattr(staging, "free_memory", lambda: free)
    with Checkpointer(nn.Embedding(100_000, 16), disk.url) as checkpointer:
        reserved, reserve = [], staging.Staging.reserve

        def note(self, size, **options):
            reserve(self, size, **options)
            reserved.append((size, weakref.ref(self._buffer)))

        monkeypatch.setattr(staging.Staging, "reserve", note)
        checkpointer.save(0).result()
        assert any(size > 100_000 * 64 for size, _ in reserved) != blocks
        assert all(buffer() is None for _, buffer in reserved)  # It has been given back.


def test_a_save_makes_one_exchange_before_it_returns_and_two_after(url, monkeypatch):
    job, threads, agree = Job(), [], Ranks.agree
    with job.attach(url) as checkpointer:
        checkpointer.save(0).result()
        job.train(1)

        def note(*arguments):
            threads.append(threading.current_thread())
            return agree(*arguments)

        monkeypatch.setattr(Ranks, "agree", note)
        checkpointer.save(1).result()
    assert [thread is threading.main_thread() for thread in threads] == [True, False, False]
