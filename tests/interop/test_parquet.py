import duckdb
import ml_dtypes
import numpy as np
import pandas as pd
import polars
import pytest
from pyarrow import parquet

from deltastore import DeltaStore, Rows, UnsupportedError
from deltastore.cli import main
from deltastore.interop import parquet_format
from tests.support import zch
from tests.support.plain import trained_and_saved
from tests.support.processes import on_ranks
from tests.support.stores import rows, small_store


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def with_duckdb(path):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        found = database.execute("select * from read_parquet(?)", [str(path)])
        names = [each[0] for each in found.description]
        return [dict(zip(names, row, strict=True)) for row in found.fetchall()]


READERS = {
    "pandas": lambda path: pd.read_parquet(path).to_dict("records"),
    "polars": lambda path: polars.read_parquet(path).to_dicts(),
    "duckdb": with_duckdb,
}


def apply(table, records):
    for row in records:
        if row["deleted"]:
            del table[row["id"]]
        else:
            table[row["id"]] = {n: np.float32(row[n]).tobytes() for n in ("weight", "momentum1")}
    return table


@pytest.mark.parametrize("reader", READERS)
def test_an_export_and_the_changes_since_give_the_newest_version(
    url, tmp_path, monkeypatch, reader
):
    monkeypatch.setattr(parquet_format, "_ROW_GROUP_BYTES", 100)
    _, history = small_store(url)
    assert cli("restore", url, tmp_path / "all.parquet", "--version", 1) == 0
    assert cli("diff", url, 1, 3, "--out", tmp_path / "changes") == 0
    assert parquet.ParquetFile(tmp_path / "all.parquet/user.parquet").num_row_groups > 2
    assert "fixed_size" not in str(parquet.read_schema(tmp_path / "changes/user.parquet"))
    for name in ("user", "item"):
        table = apply({}, READERS[reader](tmp_path / f"all.parquet/{name}.parquet"))
        assert table == history[1][name]
        changes = READERS[reader](tmp_path / f"changes/{name}.parquet")
        assert apply(table, changes) == history[3][name]


def test_rows_as_arrow():
    columns = {
        "half": np.array([[1.5, -2]], ml_dtypes.bfloat16),
        "cube": np.arange(4, dtype=np.uint8).reshape(1, 2, 2),
        "flag": np.array([True]),
    }
    assert Rows([7], columns, deleted=[3]).to_arrow().to_pylist() == [
        {"id": 7, "half": [1.5, -2], "cube": [[0, 1], [2, 3]], "flag": True, "deleted": False},
        {"id": 3, "half": None, "cube": None, "flag": None, "deleted": True},
    ]
    with pytest.raises(UnsupportedError, match="would hide the ids"):
        Rows([7], {"id": [1]}).to_arrow()


def test_a_tables_name_stays_inside_the_folder_and_nothing_is_overwritten(url, tmp_path):
    store, out = DeltaStore(url), tmp_path / "out"
    store.commit({"../a/b": rows([1]), "still": rows([1])}, step=0)
    store.commit({"../a/b": rows([2])}, step=1)
    assert [cli("diff", url, 1, "--out", out, *more) for more in ([], [], ["--force"])] == [0, 1, 0]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out", "store"]
    assert sorted(len(pd.read_parquet(each)) for each in out.glob("*.parquet")) == [0, 1]


def save(kind, url):
    job = trained_and_saved(lambda: zch.Job(kind), url)
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        job.train(*range(3, 12))
        checkpointer.save(12)
    return job.table


@pytest.mark.parametrize("kind", [zch.mpzch, zch.mch])
def test_a_zch_table_is_followed_by_raw_id(url, tmp_path, kind):
    table, _ = on_ranks(2, save, kind, url)

    def read(*command):
        assert cli(*command, tmp_path / "out.parquet", "--force") == 0
        return with_duckdb(tmp_path / f"out.parquet/{table}.parquet")

    def vectors(records):
        return {row["raw_id"]: row["weight"] for row in records if row["raw_id"] is not None}

    old, new = (vectors(read("restore", "--version", n, url)) for n in (1, 4))
    changes = read("diff", url, 1, 4, "--out")
    gone = {row["raw_id"] for row in changes if row["deleted"]}
    assert gone and gone == old.keys() - new.keys()
    assert {key: v for key, v in (old | vectors(changes)).items() if key not in gone} == new
    stored = DeltaStore(url).read_raw(table, sorted(new))
    assert stored.columns["weight"].tolist() == [list(new[key]) for key in sorted(new)]
