import json
import os
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deltastore import DeltaStore, DeltaStoreError, Rows
from deltastore.cli import main
from deltastore.store.format import Manifest
from deltastore.store.read import keys
from deltastore.store.write import transaction, windows
from tests.support.layers import new_stores_in, open_array
from tests.support.stores import contents, rows, small_store


@pytest.fixture
def large(url, monkeypatch):
    """A chain that takes many windows."""
    monkeypatch.setattr(windows, "WINDOW_BYTES", 8000)
    monkeypatch.setattr(keys, "_IDS_AT_ONCE", 300)
    store, random = DeltaStore(url, chunk_bytes=200), np.random.default_rng(0)
    for step in range(4):
        ids = random.permutation(3000) * 1000 - 5000
        store.commit({"t": rows(ids[:900], step, ids[900:1200]), "u": rows([step])}, step=step)
    return store, contents(store)


def assert_compacted(url, store, expected):
    store.prune(keep_last=1)
    assert contents(store) == expected
    assert store.verify().ok
    (layer,) = url.glob("layers/*full*")
    assert open_array(layer, "t/ids")[:].tolist() == sorted(expected["t"])


@pytest.mark.parametrize("workers", [0, 3])
def test_windows_add_up_to_one_plain_array(url, each_format, large, workers):
    seen = []
    with ThreadPoolExecutor(3) as pool:
        large[0].compact(
            executor=pool if workers else None, progress=lambda *pair: seen.append(pair)
        )
    assert len(seen) > 5
    assert seen == sorted(seen)
    assert_compacted(url, *large)


def test_memory_follows_the_window_and_not_the_table(url, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 2 << 20)
    store, values = DeltaStore(url, chunk_bytes=128 << 10), np.ones((100_000, 256), np.float32)
    store.commit({"t": Rows(np.arange(100_000), {"weight": values})}, step=0)
    store.commit({"t": Rows(np.arange(0, 100_000, 2), {"weight": values[::2]})}, step=1)
    tracemalloc.start()
    store.compact()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 4


def test_a_failing_executor_is_a_clear_error_and_leaves_nothing(url, large):
    pool = ThreadPoolExecutor()
    pool.shutdown()
    with pytest.raises(DeltaStoreError, match="compaction task failed"):
        large[0].compact(executor=pool)
    assert not list(url.glob("layers/*full*"))


def die_in_the_middle_of_a_task(flag):
    from deltastore.store.write.output import Output

    put = Output.put

    def put_and_die(self, path, *pieces):
        put(self, path, *pieces)
        if path.endswith("/c.3") and not os.path.exists(flag):
            open(flag, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

    Output.put = put_and_die


def test_dask_survives_a_worker_killed_midway(url, large, tmp_path):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(die_in_the_middle_of_a_task, str(tmp_path / "died"))
        large[0].compact(executor=client.get_executor(pure=False))
        assert (
            main(["compact", str(url), "--version", "2", "--scheduler", cluster.scheduler_address])
            == 0
        )
    assert len(list(url.glob("full/*"))) == 2
    assert (tmp_path / "died").exists()
    assert_compacted(url, *large)


def test_watch_merges_and_compacts_only_where_a_prune_can_follow(url):
    store = DeltaStore(url)
    store.commit({"t": rows(range(4000), dim=64)}, step=0)
    command = [sys.executable, "-m", "deltastore", "compact", url, "--watch", "--json"]
    command += ["--interval", "0.05s"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            for step in range(1, 40):
                store.commit({"t": rows([step], dim=64)}, step=step)
            assert "version" in json.loads(watcher.stdout.readline())
            assert (url / "merged").exists() and not (url / "full").exists()
            store.prune(keep_last=1)
            while not list(url.glob("full/*.json")):
                assert watcher.stdout.readline()
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait(60) == 130
        finally:
            watcher.kill()
    assert [path.name for path in (url / "full").iterdir()] == ["000000000040.json"]


def test_compacting_twice_or_at_once_makes_one_layer(url):
    store, expected = small_store(url)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: DeltaStore(url).compact(), range(3)))
    store.compact()
    assert len(list(url.glob("layers/*full*"))) == 1
    assert contents(store) == expected[3]


def layout_of_compaction(url):
    array = open_array(*url.glob("layers/*full*"), "t/weight")
    settings = [codec.to_dict().get("configuration", {}) for codec in array.compressors]
    blosc = [each["cname"] for each in settings if "cname" in each]
    return blosc, array.chunks[0]


def three_commits(url, **options):
    store = DeltaStore(url, **options)
    for step, ids in enumerate([range(4096), [1], [2]]):
        store.commit({"t": rows(ids, step)}, step=step)


@pytest.mark.parametrize(("codec", "blosc"), [("none", []), ("lz4", ["lz4"]), ("zstd", ["zstd"])])
def test_the_command_keeps_the_codec_and_the_chunk_size(url, codec, blosc):
    three_commits(url, codec=codec, chunk_bytes=16 * 1500)
    assert main(["compact", str(url)]) == 0
    assert layout_of_compaction(url) == (blosc, 1366)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ([], 1366)),
        ({"codec": "zstd"}, (["zstd"], 1366)),
        ({"chunk_bytes": 4 << 20}, ([], 4096)),
    ],
)
def test_only_settings_given_on_purpose_replace_them(url, options, expected):
    three_commits(url, codec="none", chunk_bytes=16 * 1500)
    DeltaStore(url, **options).compact()
    assert layout_of_compaction(url) == expected


def test_a_layer_that_does_not_state_its_chunk_size_shows_it(url, monkeypatch):
    """As those of release 0.1 do not."""
    with monkeypatch.context() as patch, new_stores_in(1):
        patch.setattr(transaction, "Manifest", lambda chunk_bytes, **fields: Manifest(**fields))
        three_commits(url, codec="none", chunk_bytes=1 << 14)
    DeltaStore(url).compact()
    assert layout_of_compaction(url) == ([], 1024)
