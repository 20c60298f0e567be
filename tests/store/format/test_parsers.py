"""Documents that pass their checksums, and yet hold nonsense."""

import hashlib
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltastore import DamagedStoreError, DeltaStore, DeltaStoreError, InvalidInputError
from deltastore.storage import stamp_of
from deltastore.store.format.records import MAX_RECORD_BYTES
from tests.support.faults import Disk
from tests.support.layers import new_stores_in
from tests.support.plain import Job
from tests.support.stores import rows, small_store

ODD = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        3,
        2**40,
        2**63,
        2**70,
        0.5,
        "",
        "../..",
        "float64",
        [],
        [0],
        [2**40],
        {},
        {"$": "x"},
    ]
)


def sealed(document):
    body = json.dumps({k: v for k, v in document.items() if k != "checksum"}).encode()[:-1]
    return body + b',"checksum":"%b"}\n' % hashlib.sha256(body).hexdigest().encode()


def mutate(node, data):
    key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 9)):
        mutate(node[key], data)
    else:
        node[key] = data.draw(ODD)


@pytest.fixture(scope="module", params=[("rows", 2), ("model", 1), ("model", 2)])
def objects(request):
    kind, format = request.param
    with Disk() as disk, new_stores_in(format):
        if kind == "rows":
            small_store(disk.url, chunk_bytes=16)
        else:
            with Job().attach(disk.url, chunk_bytes=8000) as checkpointer:
                for step in range(3):
                    checkpointer.save(step, full=step == 2)
        DeltaStore(disk.url).compact(version=2)
        DeltaStore(disk.url).prune(keep_last=2)
        return disk.objects


@settings(max_examples=170)
@given(data=st.data())
def test_any_altered_document_gives_a_result_or_a_clear_error(objects, data):
    with Disk() as disk:
        disk.objects = dict(objects)
        record_key = "store/versions/000000000003.json"
        record = json.loads(objects[record_key])
        root_key = f"store/layers/{record['layer']['name']}/zarr.json"
        root, pack_key = (
            json.loads(objects[root_key]),
            root_key.replace("zarr.json", "@dense/0/zarr.json"),
        )
        small = sorted(key for key in objects if "layers/" not in key)
        target = data.draw(st.sampled_from(["small", "root", "root", "pack"]))
        if target == "small":
            document = json.loads(objects[key := small[data.draw(st.integers(0, len(small) - 1))]])
            mutate(document, data)
            disk.objects[key] = sealed(document)
        else:
            if target == "pack" and pack_key in objects:
                mutate((pack := json.loads(objects[pack_key]))["attributes"], data)
                disk.objects[pack_key] = json.dumps(pack).encode()
                root["attributes"]["packs"][0]["header"] = stamp_of(disk.objects[pack_key])
            else:
                mutate(root["attributes"], data)
            text = disk.objects[root_key] = json.dumps(root).encode()
            record["layer"] |= {
                "sha256": hashlib.sha256(text).hexdigest(),
                "manifest_bytes": len(text),
            }
            disk.objects[record_key] = sealed(record)
        disk.log.clear()
        for use in (
            DeltaStore.versions,
            lambda store: [store.read(table) for table in store.tables()],
            lambda store: store.verify(quick=True),
            lambda store: store.prune(keep_last=1, dry_run=True),
            lambda store: Job().attach(disk.url).restore(),
        ):
            try:
                use(DeltaStore(disk.url))
            except DeltaStoreError as error:
                assert str(error)
        assert not any(".." in path.split("/") for _, path in disk.log)


def test_oversized_records_are_refused_without_being_read(url):
    store, _ = small_store(url)
    with pytest.raises(InvalidInputError, match="above 1 MiB"):
        store.commit({"t": rows([1])}, step=0, extra="x" * (1 << 20))
    with open(url / "versions/000000000003.json", "r+b") as file:
        file.truncate(1 << 40)
    with pytest.raises(DamagedStoreError, match=f"larger than {MAX_RECORD_BYTES:,} bytes"):
        store.versions()


def test_no_type_is_first_studied_while_threads_parse(tmp_path):
    """Older releases of msgspec crash if two threads meet a type at once."""
    with tarfile.open(Path(__file__).parents[2] / "promises/format-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    code = """
import pathlib, sys, threading
from deltastore import DeltaStore
studied = []
def watch(frame, *_):
    if frame.f_code.co_name == "get_class_annotations":
        studied.append(frame.f_locals["obj"])
sys.setprofile(watch), threading.setprofile(watch)
stores = [path.parent for path in pathlib.Path(sys.argv[1]).rglob("deltastore.json")]
assert stores and all(DeltaStore(url).verify().ok for url in stores)
assert not studied, studied
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
