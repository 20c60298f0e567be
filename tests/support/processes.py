"""Runs a function on real gloo processes, forked from a server that has imported TorchRec."""

import multiprocessing
import pickle
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.recommender", "torch._dynamo", "pytest"])


def on_ranks(size, function, *arguments, may_die=()):
    """Returns each rank's result. Those in `may_die` give None if they do."""
    call = pickle.dumps((function, arguments))  # So that tensors travel by value.
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_run, args=(rank, size, folder, call)) for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(120)
        finally:
            for process in ranks:
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(size)]
        results = [pickle.loads(f.read_bytes()) if f.exists() else None for f in files]
    failures = [result[1] for result in results if result and not result[0]]
    assert not failures, "\n".join(failures)
    assert all(result or rank in may_die for rank, result in enumerate(results)), "a rank died"
    return [result and result[1] for result in results]


def _run(rank, size, folder, call):
    import torch.distributed as dist

    try:
        dist.init_process_group("gloo", f"file://{folder}/group", timedelta(seconds=60), size, rank)
        function, arguments = pickle.loads(call)
        result = True, function(*arguments)
    except BaseException:
        result = False, f"Rank {rank}: {traceback.format_exc()}"
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
