import json
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def test_the_server_follows_a_running_trainer(url, tmp_path):
    lines = [f"u{n % 7},m{n % 5},{n % 5 * 2}" for n in range(35)]
    (tmp_path / "ratings.csv").write_text("\n".join(["user_id,movie_id,rating", *lines]))
    train = [TOOLS / "train.py", url, "--data", tmp_path / "ratings.csv", "--steps", "999999"]
    serve = [TOOLS / "serve.py", url, *train[2:4], "--port", "0", "--interval", "0.1"]
    with (
        subprocess.Popen([sys.executable, *serve], stdout=subprocess.PIPE, text=True) as server,
        subprocess.Popen([sys.executable, *train]) as trainer,
    ):
        try:
            address, steps = server.stdout.readline().split()[1], set()
            while len(steps) < 3:
                assert trainer.poll() is None
                answer = json.load(fetch(f"{address}&count=3"))
                steps.add(answer["step"])
                time.sleep(0.1)
            assert answer["items"] == ["m4", "m3", "m2"]
            with pytest.raises(urllib.error.HTTPError, match="404"):
                fetch(f"{address}99")
        finally:
            server.kill()
            trainer.kill()


@pytest.mark.long
def test_a_quarter_of_the_rows_in_int4_keep_most_of_the_gain(real_data):
    data = real_data / "movietweetings/ratings_100k.csv.gz"
    command = [sys.executable, TOOLS / "tradeoff.py", data, "--seeds", "1", "--only", "6"]
    cells = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("|")[
        -6:
    ]
    assert [cell.strip() for cell in cells[:2]] == ["int4", "0.25"]
    assert float(cells[3].strip(" x")) >= 15
    assert float(cells[4].split("%")[0]) >= 90
