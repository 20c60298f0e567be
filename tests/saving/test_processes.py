"""Ranks that disagree or die, forked children, and the end of the interpreter."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

from deltastore import (
    Checkpointer,
    CoordinationError,
    DeltaStore,
    DeltaStoreError,
    InvalidInputError,
    MismatchError,
    Publisher,
)
from tests.support.plain import Job, Net, restored
from tests.support.processes import on_ranks
from tests.support.states import assert_same

BAD_ARGUMENTS = [
    (Checkpointer, {"keep_last": 0}),
    (Checkpointer, {"timeout": "long"}),
    (Checkpointer, {"state": 5}),
    (Checkpointer, {"codec": "zip"}),
    (Checkpointer, {"handle_signals": True}),
    (Publisher, {"fraction": 7}),
]


def make_with_bad_arguments(url):
    messages = []
    for writer, bad in BAD_ARGUMENTS:
        with pytest.raises(InvalidInputError, match=next(iter(bad))) as caught:
            writer(Net(), url, **(bad if dist.get_rank() else {}))
        messages.append(str(caught.value))
    with Job().attach(url) as checkpointer:
        assert checkpointer.save(0).result().number == 1
    return messages


def test_one_ranks_bad_argument_is_the_same_error_on_all(url):
    first, second = on_ranks(2, make_with_bad_arguments, url)
    assert first == second


def make_different_calls(url):
    with Job().attach(url) as checkpointer:
        with pytest.raises(DeltaStoreError, match=r"save.*restore|restore.*save"):
            checkpointer.restore() if dist.get_rank() else checkpointer.save(0)
        return checkpointer.save(0).result().number


def test_ranks_that_make_different_calls_are_told(url):
    assert on_ranks(2, make_different_calls, url) == [1, 1]


def save_to_memory():
    with Job().attach("memory://run") as checkpointer:
        for _ in range(2):
            with pytest.raises(MismatchError, match="must share the store"):
                checkpointer.save(0)
        return checkpointer.restore()


def test_ranks_that_do_not_share_the_store_are_refused():
    assert on_ranks(2, save_to_memory) == [None, None]


def die_and_leave_a_child(url, done):
    checkpointer = Job().attach(url, timeout=600)
    checkpointer.save(0).result()
    if dist.get_rank() == 1:
        if os.fork() == 0:
            deadline = time.monotonic() + 100
            while not done.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            done.with_name("child saw it").write_text(str(done.exists()))
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(CoordinationError):
        checkpointer.save(1).result()
    done.touch()
    time.sleep(0.5)


def test_a_dead_ranks_child_does_not_keep_the_others_waiting(url, tmp_path):
    on_ranks(2, die_and_leave_a_child, url, tmp_path / "done", may_die=[1])
    assert (tmp_path / "child saw it").read_text() == "True"


def fork_inside_with(url):
    job, child, refused = Job(), None, dist.get_world_size() == 1
    try:
        with job.attach(url) as checkpointer:
            checkpointer.save(0)
            child = os.fork()
            if child:
                assert os.waitpid(child, 0)[1] == 0
                job.train(1)
                checkpointer.save(1)
            elif not refused:
                with pytest.raises(DeltaStoreError, match="forked"):
                    checkpointer.save(5)
                refused = True
    finally:
        if child == 0:
            os._exit(0 if refused and sys.exception() is None else 1)
    assert_same(job.state(), restored(Job, url))


@pytest.mark.parametrize("size", [1, 2])
def test_a_forked_child_leaves_the_with_block_and_the_parent_goes_on(url, size):
    on_ranks(size, fork_inside_with, url)
    assert [version.step for version in DeltaStore(url).versions()] == [0, 1]


AT_EXIT = """
import atexit, json, sys
from tests.support.plain import Job
job = Job()
for url, options in json.loads(sys.argv[1]):
    checkpointer = job.attach(url, storage_options=options, keep_last=1)
    if "cold" not in url:
        checkpointer.save(0).result()
    atexit.register(checkpointer.save, 1)
job.train(0)
"""


def test_a_save_from_atexit_is_made(url, s3_server):
    by_name = s3_server.options["endpoint_url"].replace("127.0.0.1", "localhost")
    remote = s3_server.options | {"endpoint_url": by_name}
    places = [(str(url), {}), (f"{url}-cold", {}), (f"{s3_server.url()}-cold", remote)]
    command = [sys.executable, "-c", AT_EXIT, json.dumps(places)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Error" not in done.stderr, done.stderr
    job = Job()
    job.train(0)
    for place, options in places:
        assert_same(job.state(), restored(Job, place, storage_options=options))
