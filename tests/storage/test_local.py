import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from deltastore import DeltaStore, StorageError
from deltastore.storage.folder import Folder
from tests.support.stores import rows


@pytest.mark.parametrize("hard_links", [True, False])
def test_racing_creates_have_exactly_one_winner(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    folder = Folder(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        for race in range(40):
            won = list(pool.map(folder.create, [f"d/{race}"] * 4, [b"0", b"1", b"2", b"3"]))
            assert won.count(True) == 1
            assert folder.get(f"d/{race}", 9) == b"%d" % won.index(True)


def test_a_whole_layer_is_synced_before_its_record_appears(tmp_path, monkeypatch, each_format):
    synced, fsync, link = set(), os.fsync, os.link
    url = tmp_path / "new" / "store"

    def remember(descriptor):
        fsync(descriptor)
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        synced.add(("data", path))
        synced.update(("name", child) for child in (path.iterdir() if path.is_dir() else ()))

    def check_then_link(source, target):
        assert ("data", Path(source)) in synced
        if "versions" in target:
            for path in [url.parent, url, url / "layers", *url.glob("layers/**/*")]:
                assert ("name", path) in synced
                assert path.is_dir() or ("data", path) in synced
        link(source, target)

    monkeypatch.setattr(os, "fsync", remember)
    monkeypatch.setattr(os, "link", check_then_link)
    DeltaStore(url).commit({"t": rows(range(9))}, step=0)
    assert {("name", url / "versions"), ("name", url / "versions/000000000001.json")} <= synced


@pytest.mark.parametrize("failing", [10, 600])
def test_a_failed_fsync_fails_the_commit_soon(url, monkeypatch, failing, each_format):
    store, chunks, fsync = DeltaStore(url, chunk_bytes=16), [], os.fsync
    count = 200 if each_format == 1 else 16 * 200  # For 600 objects.

    def fail_once(descriptor):
        if "/c." in (path := os.readlink(f"/proc/self/fd/{descriptor}")):
            chunks.append(path)
            if chunks[failing - 1 : failing] == [path]:
                raise OSError(errno.EIO, "Input/output error")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(StorageError, match="Input/output"):
        store.commit({"t": rows(range(count))}, step=0)
    assert len(chunks) < failing + 300
    assert store.versions() == []


def test_a_folder_that_cannot_be_reached_is_neither_empty_nor_removed(tmp_path):
    (tmp_path / "mount").symlink_to("mount")
    folder = Folder(tmp_path / "mount/store")
    for call in (folder.sizes, folder.remove):
        with pytest.raises(StorageError):
            call("layers")
