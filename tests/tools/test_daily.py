import re
from pathlib import Path

from tests.support.processes import run_script

TOOLS = Path(__file__).parents[2] / "tools"


def test_days_grow_a_bad_one_is_rolled_back_and_optimizer_state_helps(real_data):
    data = real_data / "movietweetings/ratings_100k.csv.gz"
    done = run_script(TOOLS / "daily.py", data, "--days", "8")
    assert done.returncode == 0, done.stderr
    printed = done.stdout
    lines = printed[printed.index("day   users") :].splitlines()  # Gloo may have printed first.
    days = [line.split(maxsplit=5) for line in lines[1:10]]
    users = [int(day[1].replace(",", "")) for day in days]
    assert users == sorted(set(users))
    assert days[4][5] == "rolled back to day 3" and float(days[5][3]) < 5
    assert "4" not in [day[4] for day in days] and days[-1][4] != "0"
    kept, dropped = map(float, re.findall(r": ([\d.]+)", "\n".join(lines)))
    assert kept < dropped
