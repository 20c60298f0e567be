import threading
import time

import pytest

from deltastore import DeltaStore, DeltaStoreError, Follower
from tests.support.plain import Box, Job, Net


def test_a_futures_callback_may_call_back_in(disk):
    job, go, seen = Job(), threading.Event(), []
    follower = Follower(Net(), disk.url)
    with job.attach(disk.url) as checkpointer:
        disk.before = lambda operation, path: path.startswith("layers/") and go.wait()
        future = checkpointer.save(0)
        future.add_done_callback(lambda _: seen.append((checkpointer.wait(), follower.refresh())))
        threading.Timer(0.2, go.set).start()
    assert seen == [(None, future.result())]


def test_saves_from_several_threads_take_turns(url):
    with Job().attach(url) as checkpointer:
        threads = [threading.Thread(target=checkpointer.save, args=(n,)) for n in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(version.step for version in DeltaStore(url).versions()) == list(range(6))
    assert DeltaStore(url).verify().ok


def test_a_call_from_inside_another_is_refused(url):
    class Reentrant(Box):
        def state_dict(self):
            with pytest.raises(DeltaStoreError, match="middle of another"):
                checkpointer.save(99)
            return {"value": time.time()}

    with Job().attach(url, state={"box": Reentrant()}) as checkpointer:
        checkpointer.save(0)
    assert [version.step for version in DeltaStore(url).versions()] == [0]
