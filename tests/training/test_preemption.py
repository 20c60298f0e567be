"""Real processes get real signals, while a DataLoader's workers are running."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from deltastore import Batches, DeltaStore
from tests.support.plain import Job, restored
from tests.support.s3 import free_ports
from tests.support.states import assert_same


def family(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [pid, *(each for child in children for each in family(int(child)))]


def preempt(folder, launcher, ranks, number, send, start="fork"):
    job = ["-m", "tests.training.preempted_job", folder, number.name, start]
    command = [sys.executable, *launcher, *job]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while len(list(folder.glob("started-*"))) < ranks:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.02)
            send(process.pid)
            errors = process.communicate(timeout=100)[1]  # So the workers have ended too.
        finally:
            process.kill()
    assert len(list(folder.glob("last-*"))) == ranks, errors
    step, state = torch.load(folder / "last-0.pt")
    assert DeltaStore(folder / "store").versions()[-1].step == step < 10_000
    assert_same(restored(Job, folder / "store", state={"batches": Batches([])}), state)


def test_torchrun_passes_sigterm_to_whole_process_groups(tmp_path):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(*free_ports(1))]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    preempt(tmp_path, torchrun, 2, signal.SIGTERM, lambda pid: os.kill(pid, signal.SIGTERM))


@pytest.mark.parametrize(
    ("number", "start"),
    [
        (signal.SIGUSR1, "fork"),
        (signal.SIGTERM, "fork"),
        (signal.SIGTERM, "forkserver"),
        (signal.SIGTERM, "spawn"),
    ],
)
def test_slurm_signals_every_process_of_the_job(tmp_path, number, start):
    def send(pid):
        for each in family(pid):
            os.kill(each, number)

    preempt(tmp_path, [], 1, number, send, start)


AROUND_WORKERS = """
import logging, signal, subprocess, sys, torch, deltastore

class Decoding:
    def __len__(self):
        return 100

    def __getitem__(self, at):
        child = subprocess.Popen(["sleep", "200"])
        child.terminate()
        return child.wait()

class Signalled(logging.Handler):
    def emit(self, record):
        if record.msg == "training":
            signal.raise_signal(signal.SIGUSR1)

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, handlers=[Signalled()])
    with deltastore.Checkpointer(torch.nn.Linear(1, 1), "store", handle_signals=True) as saver:
        loader = torch.utils.data.DataLoader(
            Decoding(), num_workers=1, multiprocessing_context=sys.argv[1]
        )
        assert next(still_running := iter(loader)) == -signal.SIGTERM
        signal.signal(signal.SIGUSR1, lambda *_: (saver.save(1), saver.wait()))
        logging.info("training")
"""


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_neither_workers_nor_a_save_inside_logging_make_a_job_hang(tmp_path, start):
    (tmp_path / "job.py").write_text(AROUND_WORKERS)
    subprocess.run([sys.executable, "job.py", start], cwd=tmp_path, check=True, timeout=100)
    assert DeltaStore(tmp_path / "store").versions()[-1].step == 1
