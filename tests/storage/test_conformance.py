"""Every kind of filesystem must pass the same tests."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from deltastore import ConflictError, DamagedStoreError, DeltaStore, Follower, NoStoreError
from deltastore.cli import main
from deltastore.storage.folder import Folder
from tests.support import azure, gcs, sftp
from tests.support.plain import Job, Net, assert_resumes_exactly
from tests.support.states import assert_same
from tests.support.stores import contents, rows, small_store


@pytest.fixture(scope="module")
def sftp_server(tmp_path_factory):
    with sftp.serve(tmp_path_factory.mktemp("sftp")) as server:
        yield server


@pytest.fixture(scope="module")
def azure_server(tmp_path_factory):
    with azure.serve(tmp_path_factory.mktemp("azure")) as server:
        yield server


@pytest.fixture(scope="module")
def gcs_server(tmp_path_factory):
    with gcs.serve(tmp_path_factory.mktemp("gcs")) as server:
        yield server


@pytest.fixture(params=["local", "memory", "s3", "sftp", "azure", "gcs"])
def place(request, tmp_path):
    """A URL with awkward characters, and its options."""
    root, options = f"file://{tmp_path}", {}
    if request.param == "memory":
        root = "memory://"
    elif request.param == "s3":
        root, options = "s3://bucket", request.getfixturevalue("s3_server").options
    elif request.param in ("sftp", "azure", "gcs"):
        root, options = request.getfixturevalue(f"{request.param}_server")
    return f"{root}/{uuid.uuid4().hex}/my run[1]", options


def as_flags(options):
    return [f"--storage-option={k}={'false' if v is False else v}" for k, v in options.items()]


def test_a_store_lives_its_whole_life(place):
    url, options = place
    with pytest.raises(NoStoreError):
        DeltaStore(url, storage_options=options).versions()
    neighbour, _ = small_store(url.replace("[1]", "1"), storage_options=options)
    store, expected = small_store(f"{url}/", storage_options=options)
    assert {number: contents(store, number) for number in expected} == expected
    store.compact(version=2)
    assert store.prune(keep_last=2).dropped == [1]
    assert [contents(store, v.number) for v in store.versions()] == [expected[2], expected[3]]
    assert store.verify().ok and store.verify(quick=True).ok and neighbour.verify().ok
    assert not any(name.startswith("layers/1-") for name in Folder(url, options).sizes("layers"))
    assert store.erase({"user": [2]}).rows == {"user": 1}
    assert store.copy(f"{url} mirror").number == 4
    assert 2 not in contents(DeltaStore(f"{url} mirror", storage_options=options), 2)["user"]


def test_the_command_line_prunes_again_and_again_and_leaves_no_empty_folder(place):
    url, options = place
    store, expected = small_store(url, storage_options=options)
    for command in ["compact", "prune --keep-last 2", "prune --keep-last 1", "verify", "log"]:
        assert main([*command.split(), url, *as_flags(options)]) == 0
    assert [contents(store, v.number) for v in store.versions()] == [expected[3]]
    folder = Folder(url, options)
    # SeaweedFS keeps empty folders of its own for a while.
    left = folder.sizes("layers") if url.startswith("s3") else folder.names("layers")
    assert {name.removeprefix("layers/")[:2] for name in left} == {"3-"}


def test_names_round_trip(place):
    store = DeltaStore(place[0], storage_options=place[1])
    store.commit({"a/b ü*": rows([1])}, step=0)
    assert store.read("a/b ü*").ids.tolist() == [1]
    assert store.verify(quick=True).ok


def test_racing_writers_have_one_winner(place):
    url, options = place
    DeltaStore(url, storage_options=options).commit({}, step=0)
    folder, barrier = Folder(url, options), threading.Barrier(4)

    def create(data):
        barrier.wait()
        return [folder.create(f"race/{n}", data) for n in range(5)]

    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(create, [b"0", b"1", b"2", b"3"]))
    assert [sum(race) for race in zip(*won, strict=True)] == [1] * 5
    first, second = (DeltaStore(url, storage_options=options) for _ in range(2))
    first.commit({}, step=1)
    second.commit({}, step=2)
    with pytest.raises(ConflictError):
        first.commit({}, step=3)


@pytest.mark.parametrize("data", [None, b"", b"short"])
def test_damage_is_named(place, data, each_format):
    store, _ = small_store(place[0], storage_options=place[1])
    folder = Folder(*place)
    name = "user/weight/c." if each_format == 1 else ".zip"
    path = min(path for path in folder.sizes("layers") if name in path)
    folder.remove(path) if data is None else folder.replace(path, data)
    with pytest.raises(DamagedStoreError, match=path):
        store.read("user")
    assert [problem.path for problem in store.verify(quick=True).problems] == [path]


def test_a_model_resumes_and_is_followed(place):
    url, options = place
    follower = Follower(model := Net(), url, storage_options=options)
    assert follower.refresh() is None
    assert_resumes_exactly(Job, url, storage_options=options)
    assert follower.refresh().number == 4
    job = Job()
    with job.attach(url, storage_options=options) as checkpointer:
        checkpointer.restore()
        job.train(9)
        checkpointer.save(9)
    assert follower.refresh().number == 5
    assert_same(model.state_dict(), job.model.state_dict())


@pytest.mark.parametrize("form", ["zarr", "safetensors", "torch", "dcp"])
def test_exports_and_imports_go_to_any_url(place, url, form):
    remote, options = place
    flags = as_flags(options)
    with Job().attach(url) as checkpointer:
        checkpointer.save(0)
    command = ["restore", str(url), remote, "--format", form, *flags]
    assert [main(command), main(command), main([*command, "--force"])] == [0, 1, 0]
    assert all(path.startswith("my run[1]") for path in Folder(remote, options).split()[0].sizes())
    assert main(["import", remote, f"{url}2", "--table", "items", *flags]) == 0
    assert (
        contents(DeltaStore(f"{url}2"))["items"][7]["weight"]
        == contents(DeltaStore(url))["items"][7]["weight"]
    )


def test_a_dropped_sftp_connection_is_made_again(sftp_server):
    store, expected = small_store(f"{sftp_server[0]}/dropped", storage_options=sftp_server[1])
    store._folder._backend()._fs.client.close()
    assert contents(store) == expected[3]
    files = store._folder.sizes()
    store._folder._backend()._fs.client.close()
    assert files and store._folder.sizes() == files


def test_a_deleted_store_leaves_room_for_a_new_one(place):
    small_store(place[0], storage_options=place[1])
    folder = Folder(*place)
    for path in folder.sizes():
        folder.remove(path)
    assert DeltaStore(place[0], storage_options=place[1]).commit({}, step=0).number == 1
