import contextlib
import gc
import json
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from deltastore.cli import main
from tests.support.needs import has_torchrec

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
pytest.register_assert_rewrite("tests.support.states", "tests.support.processes")

if not has_torchrec("1.5"):  # TrackerStore needs it.
    collect_ignore = ["interop/test_tracker_store.py"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Tests leave gloo groups behind as garbage. A forked loader worker that collected one would hang,
# waiting for threads that it does not have.
os.register_at_fork(after_in_child=gc.freeze)


_s3_stack, _s3_running = contextlib.ExitStack(), []


def server_of(item):
    """The server that a test needs, or "". Some ask for one only under a parameter of its name."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {each for each in parameters if isinstance(each, str)}
    needed = (
        s
        for s in ("s3", "azure", "gcs", "sftp")
        if s in names or f"{s}_server" in item.fixturenames
    )
    return next(needed, "")


def pytest_configure():
    gc.set_threshold(20_000)  # Collections would take a fifth of the time that imports do.
    # A script starts `make test &` with SIGINT ignored, and our child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests of one server run in a row, on one worker. The slowest must not be last."""
    items.sort(key=lambda item: (server_of(item), item.path.parent.name != "tools"))
    for item in filter(server_of, items):
        item.add_marker(pytest.mark.xdist_group(server_of(item)))


def pytest_runtest_teardown(nextitem):
    if nextitem is None or server_of(nextitem) != "s3":
        _s3_running.clear()
        _s3_stack.close()


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all that torch and TorchRec have imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def url(tmp_path):
    return tmp_path / "store"


@pytest.fixture(params=[1, 3], ids=["format1", "format3"])
def each_format(request):
    """The format of the stores that this process creates."""
    from tests.support.layers import new_stores_in

    with new_stores_in(request.param):
        yield request.param


@pytest.fixture
def no_gaps(monkeypatch):
    """Stops reads from taking in the small chunks that lie between those that they need."""
    monkeypatch.setattr("deltastore.store.read.fetching._GAP_BYTES", 0)


@pytest.fixture
def disk():
    """A filesystem whose operations can be watched, delayed and made to fail."""
    from tests.support.faults import Disk

    with Disk() as disk:
        yield disk


@pytest.fixture
def s3_server(tmp_path_factory):
    """One for all the tests that need it, which run in a row.

    It is not kept after them: SeaweedFS 4.18 can take a whole core once it has been idle.
    """
    from tests.support.s3 import serve

    if not _s3_running:
        _s3_running.append(_s3_stack.enter_context(serve(tmp_path_factory.mktemp("s3"))))
    return _s3_running[0]


@pytest.fixture
def one_rank():
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def real_data():
    if "DELTASTORE_TEST_DATA" not in os.environ:
        pytest.skip("DELTASTORE_TEST_DATA does not name a folder of real data")
    return Path(os.environ["DELTASTORE_TEST_DATA"])


@pytest.fixture
def cli(capsys):
    def run(*arguments, code=0):
        assert main([str(argument) for argument in arguments]) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return run
