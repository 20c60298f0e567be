import gzip
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from deltastore import DeltaStore, DeltaStoreError
from tests.support.s3 import free_ports
from tools import ratings

TOOLS = Path(__file__).parents[2] / "tools"
CSV = "user_id,movie_id,rating,timestamp\n7,0111161,9,1\n3,42,7.5,2\n7,42,1,3\n"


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


def test_the_same_holds_on_movietweetings(real_data):
    full, delta = demo("--data", real_data / "movietweetings/ratings_100k.csv.gz")
    assert delta < full / 4


def test_raw_movie_ids_go_through_a_zch_table(real_data, url):
    options = ["--data", real_data / "movietweetings/ratings_100k.csv.gz", "--zch", "1000"]
    demo(*options)
    subprocess.run(
        [sys.executable, TOOLS / "train.py", url, "--steps", "200", *options], check=True
    )
    store, table = DeltaStore(url), "movies._embedding_module.embedding_bags.movie"
    popular = ratings.read(str(options[1])).raw_movies[:50_000].mode().values.item()
    assert store.read_raw(table, [popular, 1]).ids.tolist() == [popular]
    assert len(store.turnover(table, 1).evicted) > 0


def steps_in(url):
    try:
        return [version.step for version in DeltaStore(url).versions()]
    except DeltaStoreError:
        return []


def test_under_torchrun_sigterm_saves_and_one_process_goes_on(url, tmp_path):
    (tmp_path / "ratings.csv").write_text(CSV)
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
    subprocess.run([sys.executable, *train, "--steps", str(last + 1)], check=True)
    assert steps_in(url)[-2:] == [last, last + 1]


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode(),
        gzip.compress(CSV.encode()),
        CSV.replace(",", ";").encode(),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.upper().replace("\n", "\n\n,,,\n").encode(),
    ],
    ids=["plain", "gzip", "semicolons", "windows", "capitals and empty rows"],
)
def test_ratings_are_read_as_people_save_them(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    found = ratings.read(str(tmp_path / "file"))
    assert (found.users.tolist(), found.movies.tolist()) == ([0, 1, 0], [0, 1, 1])
    assert (found.raw_movies.tolist(), found.scores.tolist()) == ([111161, 42, 42], [9, 7.5, 1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "header must name"),
        (b"user_id,movie_id,rating\n", "no ratings"),
        (CSV.replace("7.5", "good").encode(), "line 3 needs"),
        (CSV.replace("7.5", "7,5").encode(), "line 3 has 5 fields"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CSV.encode())[:-9], "ended before"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        ratings.read(str(tmp_path / "file"))
