"""Trains, kills the trainer, resumes, compacts, and compares with a run that never broke."""

import argparse
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = [sys.executable, str(Path(__file__).with_name("train.py"))]
CLI = [sys.executable, "-m", "deltastore"]
SAVED = re.compile(r"Saved version (\d+) .*: (\w+), \d+ rows, (\d+) bytes, stall ([\d.]+) s")


def train(url: Path, options: list[str], kill_after: int | None = None) -> list[re.Match[str]]:
    """Returns the trainer's reports of its saves."""
    lines, saves = [], []
    command = [*TRAIN, str(url), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as trainer:
        assert trainer.stderr is not None
        for line in trainer.stderr:
            lines.append(line)
            if line.startswith("Resumed"):
                print(f"   {line}", end="")
            if saved := SAVED.match(line):
                saves.append(saved)
                if int(saved[1]) == kill_after:
                    trainer.kill()
    if trainer.returncode != (-signal.SIGKILL if kill_after else 0):
        sys.exit(f"The trainer ended with code {trainer.returncode}:\n{''.join(lines[-20:])}")
    return saves


def export(url: Path) -> dict[str, bytes]:
    """Every chunk of the newest version: rows, momentum, dense state and random generators."""
    out = url.with_suffix(".zarr")
    subprocess.run([*CLI, "restore", str(url), str(out)], check=True, stdout=subprocess.DEVNULL)
    chunks = {str(p.relative_to(out)): p.read_bytes() for p in out.rglob("*") if p.is_file()}
    shutil.rmtree(out)
    del chunks["@model/zarr.json"]  # Holds the version's number.
    return chunks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to train.py.")
    _, options = parser.parse_known_args()
    options = ["--steps", "400", "--save-every", "20", *options]
    with tempfile.TemporaryDirectory(prefix="deltastore-demo-") as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        print("1. Training without a break", flush=True)
        saves = train(unbroken, options)
        print("2. Training again, with SIGKILL halfway", flush=True)
        train(broken, options, kill_after=max(1, len(saves) // 2))
        print("3. Running the same command again", flush=True)
        train(broken, options)
        print("4. Compacting and verifying", flush=True)
        for command in ("compact", "verify"):
            subprocess.run([*CLI, command, str(broken)], check=True)
        print("5. Comparing the two runs", flush=True)
        if export(broken) != export(unbroken):
            sys.exit("The resumed run DIFFERS from the unbroken one.")
        print("   They are equal, bit for bit.\n")
    print(f"{'':16}{'bytes':>14}{'stall':>12}")
    for kind, title in (("full", "full checkpoint"), ("delta", "delta (median)")):
        size, stall = (
            statistics.median([float(save[at]) for save in saves if save[2] == kind] or [0])
            for at in (3, 4)
        )
        print(f"{title:16}{size:14,.0f}{stall * 1000:9.0f} ms")


if __name__ == "__main__":
    main()
