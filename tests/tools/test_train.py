import signal
import subprocess
import sys
import time
from pathlib import Path

import examples
import pytest

from deltastore import DeltaStore, DeltaStoreError
from tests.support.processes import run_script
from tests.support.s3 import free_ports
from tests.support.samples import RATINGS

TOOLS = Path(__file__).parents[2] / "tools"


def demo(*options):
    command = [sys.executable, TOOLS / "demo.py", "--steps", "120", "--save-every", "10", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Resumed from version" in done.stdout
    assert "equal, bit for bit" in done.stdout
    return [int(line.split()[2].replace(",", "")) for line in done.stdout.splitlines()[-2:]]


def test_a_killed_and_resumed_run_equals_an_unbroken_one():
    full, delta = demo("--dim", "8")
    assert delta < full / 50


@pytest.mark.long
def test_the_same_holds_on_movietweetings(real_data):
    full, delta = demo("--data", real_data / "movietweetings/ratings_100k.csv.gz")
    assert delta < full / 4


@pytest.mark.long
def test_the_same_holds_on_real_baskets(real_data):
    full, delta = demo("--data", real_data / "online_retail/online_retail.csv.gz", "--batch", "16")
    assert delta < full / 2


@pytest.mark.long
def test_raw_movie_ids_go_through_a_zch_table(real_data, url):
    options = ["--data", real_data / "movietweetings/ratings_100k.csv.gz", "--zch", "1000"]
    demo(*options)
    subprocess.run(
        [sys.executable, TOOLS / "train.py", url, "--steps", "200", *options], check=True
    )
    store, table = DeltaStore(url), "items._embedding_module.embedding_bags.item"
    popular = examples.load(str(options[1])).raw_items()[:50_000].mode().values.item()
    assert store.read_raw(table, [popular, 1]).ids.tolist() == [popular]
    assert len(store.turnover(table, 1).evicted) > 0


def steps_in(url):
    try:
        return [version.step for version in DeltaStore(url).versions()]
    except DeltaStoreError:
        return []


def test_under_torchrun_sigterm_saves_and_one_process_goes_on(url, tmp_path):
    (tmp_path / "ratings.csv").write_text(RATINGS)
    train = [TOOLS / "train.py", url, "--data", tmp_path / "ratings.csv"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--master-addr", "127.0.0.1", "--master-port", str(free_ports(1)[0])]
    with (
        open(tmp_path / "log", "w") as log,
        subprocess.Popen([*launch, *train, "--steps", "99999"], stderr=log) as job,
    ):
        try:
            while not steps_in(url):
                assert job.poll() is None, (tmp_path / "log").read_text()
                time.sleep(0.1)
        finally:
            job.send_signal(signal.SIGTERM)
    last = steps_in(url)[-1]
    assert f"Stopping at step {last}, on SIGTERM" in (tmp_path / "log").read_text()
    run_script(*train, "--steps", last + 1).check_returncode()
    assert steps_in(url)[-2:] == [last, last + 1]


def test_a_store_refuses_a_file_that_numbers_its_ids_otherwise(url, tmp_path):
    def train(text):
        (tmp_path / "ratings.csv").write_text(text)
        command = [TOOLS / "train.py", url, "--data", tmp_path / "ratings.csv", "--steps", "1"]
        return run_script(*command)

    assert train(RATINGS).returncode == 0
    assert "trained on other ids" in train(RATINGS.replace("7,", "8,")).stderr
