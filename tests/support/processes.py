"""Runs a function on real gloo processes, forked from a server that has imported TorchRec."""

import multiprocessing
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.preloaded"])


def on_ranks(size, function, *arguments, may_die=(), backend="gloo", fresh=False):
    """Returns each rank's result. Those in `may_die` give None if they do.

    `fresh` processes are not forked, which CUDA may not survive.
    """
    process = (multiprocessing.get_context("spawn") if fresh else context).Process
    call = pickle.dumps((function, arguments))  # So that tensors travel by value.
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            process(target=_run, args=(rank, size, folder, call, backend)) for rank in range(size)
        ]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(120)
        finally:
            for rank in ranks:
                rank.kill()
        files = [Path(folder, str(rank)) for rank in range(size)]
        results = [pickle.loads(f.read_bytes()) if f.exists() else None for f in files]
    failures = [result[1] for result in results if result and not result[0]]
    assert not failures, "\n".join(failures)
    assert all(result or rank in may_die for rank, result in enumerate(results)), "a rank died"
    return [result and result[1] for result in results]


def run_script(path, *arguments):
    """Like `subprocess.run` of Python with captured output, less the seconds that imports take."""
    command = [str(path), *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = context.Process(target=_run_script, args=(command, outputs))
        try:
            process.start()
            process.join()
        finally:
            process.kill()
        texts = [output.read_text() for output in outputs]
    return subprocess.CompletedProcess(command, process.exitcode, *texts)


def _run_script(command, outputs):
    for descriptor, output in enumerate(outputs, 1):
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv, sys.path[0] = command, str(Path(command[0]).parent)
    runpy.run_path(command[0], run_name="__main__")


def _run(rank, size, folder, call, backend):
    import torch.distributed as dist

    try:
        dist.init_process_group(
            backend, f"file://{folder}/group", timedelta(seconds=60), size, rank
        )
        function, arguments = pickle.loads(call)
        result = True, function(*arguments)
    except BaseException:
        result = False, f"Rank {rank}: {traceback.format_exc()}"
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
