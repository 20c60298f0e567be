import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from prometheus_client import parser

from deltastore import DeltaStore
from tests.support.layers import flip, spoil
from tests.support.plain import Job
from tests.support.stores import files, rows, small_store


def test_log_lists_versions(url, cli):
    small_store(url)
    listed = cli("log", url, "--json")
    assert [(v["number"], v["step"], v["kind"], v["rows"]) for v in listed] == [
        (1, 0, "full", 14),
        (2, 10, "delta", 3),
        (3, 20, "delta", 3),
    ]
    assert cli("log", url).splitlines()[2].split()[:2] == ["2", "10"]


def test_show_reports_tables_and_a_cost_that_compaction_lowers(url, cli):
    _, expected = small_store(url)
    before = cli("show", url, "--json")
    assert before["tables"]["user"]["rows"] == len(expected[3]["user"])
    assert before["tables"]["user"]["columns"]["weight"] == {"dtype": "float32", "shape": [4]}
    assert "Version 3 (step 20)" in cli("compact", url)
    after = cli("show", url, "--json")["restore"]
    assert (before["restore"]["layers"], after["layers"]) == (3, 1)
    assert after["objects"] < before["restore"]["objects"]
    assert "from 2 layers" in cli("show", url, "--step", 10)
    cli("compact", url)
    assert len(list(url.glob("layers/*"))) == 4


def test_verify_names_the_damage_and_what_still_restores(url, cli):
    small_store(url)
    assert cli("verify", url).startswith("OK")
    spoil(url, "layers/3-*/user/weight/c.0.0")
    text = cli("verify", url, code=4)
    assert "0-0.zip holds user/weight/c.0.0, which fails its checksum" in text
    assert "Versions that restore: 1-2" in text
    assert cli("verify", url, "--json", code=4)["newest_restorable"] == 2
    assert "c.0.0" in cli("compact", url, code=4)
    assert "c.0.0" in cli("restore", url, url.parent / "out", code=4)
    assert [path.name for path in url.parent.iterdir()] == ["store"]
    assert len(list(url.glob("layers/*"))) == 3


def test_a_zarr_export_holds_whole_arrays(url, tmp_path, cli):
    job = Job()
    with job.attach(url) as checkpointer:
        for step in range(3):
            job.train(step)
            checkpointer.save(step)
    cli("restore", url, tmp_path / "out.zarr", "--format", "zarr")
    group = zarr.open_group(tmp_path / "out.zarr", mode="r")
    for key, tensor in job.model.state_dict().items():
        path = f"@model/{key}" if "head" in key else key.replace(".", "/")
        assert np.array_equal(group[path][...], tensor.numpy()), key
    assert np.array_equal(group["items/momentum1"][...], job.state()[1][0]["state"][0]["sum"])
    assert group["@model"].attrs["step"] == 2


def test_an_export_overwrites_only_with_force_and_never_a_store(url, tmp_path, cli):
    small_store(url)
    small_store(tmp_path / "runs/other")
    out = tmp_path / "out"
    out.write_text("precious")
    before = files(tmp_path)
    assert "--force" in cli("restore", url, out, code=1)
    for target in (url, url / "layers", tmp_path, tmp_path / "runs"):
        assert "store" in cli("restore", url, target, "--force", code=1)
    assert files(tmp_path) == before
    for version, count in ((1, 12), (2, 12), (3, 13)):
        cli("restore", url, out, "--force", "--version", version)
        assert zarr.open_array(out / "user/ids", mode="r").shape == (count,)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "runs", "store"]


@pytest.mark.parametrize("command", ["log", "show", "verify", "compact"])
def test_errors_are_one_line_with_their_own_exit_code(url, cli, command):
    assert cli(command, url, code=3).count("\n") == 1
    assert cli(command, url, "--json", code=3)["error"] == "NoStoreError"
    assert not url.exists()
    small_store(url)
    (url / "deltastore.json").write_text('{"format": 99}')
    assert "Upgrade" in cli(command, url, code=1)
    (url / "deltastore.json").unlink()
    assert "deltastore.json" in cli(command, url, code=4)


def test_names_stay_plain_text_in_the_terminal(url, cli):
    DeltaStore(url).commit({"\x1b[2J用户\n": rows([1])}, step=0)
    assert r"\x1b[2J用户\n" in cli("show", url)


def test_no_command_imports_torch(url, tmp_path):
    with Job().attach(url) as checkpointer:
        checkpointer.save(0)
        checkpointer.save(1)
    code = """
import sys
from deltastore.cli import main
for command in ("log", "show", "verify", "compact"):
    assert main([command, sys.argv[1]]) == 0
assert main(["restore", *sys.argv[1:]]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code, url, tmp_path / "out"], check=True)


def test_both_entry_points_agree(url):
    small_store(url)
    script = Path(sys.executable).with_name("deltastore")
    outputs = [
        subprocess.run([*command, "log", url], capture_output=True, check=True).stdout
        for command in ([script], [sys.executable, "-m", "deltastore"])
    ]
    assert outputs[0] == outputs[1] != b""
    assert subprocess.run([script, "log"], capture_output=True).returncode == 2


def test_prune_says_what_it_does(url, cli):
    small_store(url)
    text = cli("prune", url, "--keep-last", 1, "--keep-within", "0s", "--dry-run")
    assert "Would drop versions: 1-2" in text
    assert f"deltastore compact {url} --version 3" in text
    cli("compact", url)
    assert cli("prune", url, "--keep-last", 1, "--json")["layers"] == 2
    assert "was pruned" in cli("show", url, "--version", 1, code=1)
    assert "at least 1" in cli("prune", url, "--keep-last", 0, code=2)
    assert cli("verify", url, "--quick").startswith("OK. Versions: 1.")


def test_verify_prints_the_command_that_mends(tmp_path, cli):
    store, _ = small_store(url := tmp_path / "my run; $x")
    store.copy(tmp_path / "mirror")
    flip(*url.glob("layers/3-*/zarr.json"))
    command = re.search("To mend it: deltastore (.*)", cli("verify", url, code=4))[1]
    text = cli(*shlex.split(command), "--dry-run")
    assert "rolled back to version 2" in text and "--drop 3" in text
    assert "copied from the mirror" in cli(*shlex.split(command), "--from", tmp_path / "mirror")
    assert cli("verify", url).startswith("OK") and "Nothing to mend" in cli("repair", url)


def test_status(tmp_path, cli):
    small_store(url := tmp_path / 'a "quoted" run')
    assert "Version 3 (step 20)" in cli("status", url, "--max-age", "1h")
    assert "STALE" in cli("status", url, "--max-age", "0s", code=1)
    found = cli("status", url, "--json")
    assert found | {"stale": False, "version": 3, "layers": 3, "versions": 3} == found
    families = parser.text_string_to_metric_families(cli("status", url, "--prometheus"))
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["deltastore_step"].value == 20
    assert samples["deltastore_age_seconds"].labels == {"store": str(url)}
