"""`history`, `diff`, `revert` and `erase`, and the files that their ids come from."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.stores import contents, files, small_store


def test_the_ids_of_a_diff_go_to_revert_and_erase(url, cli, tmp_path):
    store, history = small_store(url)
    first = store.versions()[0].time.isoformat()
    cli("diff", url, first, "--table", "user", "--ids-out", tmp_path / "ids.csv")
    cli("diff", url, 1, "--out", tmp_path / "changes")
    for ids in (tmp_path / "ids.csv", tmp_path / "changes"):
        said = cli("revert", url, "user", "--ids", ids, "--at", first, "--dry-run")
        assert "would write 4 rows back, for 6 ids" in said
    assert (
        cli("revert", url, "user", "--ids", ids, "--version", 1, "--json")["version"]["rows"] == 4
    )
    assert contents(store)["user"] == history[1]["user"]
    past = cli("history", url, "user", 5, "--json")
    assert [(each["version"]["number"], each["deleted"]) for each in past] == [
        (1, []),
        (2, []),
        (4, [5]),
    ]
    assert "5 has lost its row" in cli("history", url, "user", 5, "--since", "1h")
    assert "Would erase 1 rows" in cli("erase", url, "user", 5, 999, "--dry-run")
    assert cli("erase", url, "user", 5, "--json")["rows"] == {"user": 1}
    assert len(cli("history", url, "user", 5, "--json")) == 1


def ids_in(cli, url, file, *options):
    found = cli("history", url, "user", "--ids", file, "--until", 1, *options, "--json")
    return [row["id"] for row in found[0]["rows"]]


@pytest.mark.parametrize(
    "text",
    [
        "2\n4",
        "\ufeff# requests\r\n 2 \r\n\r\n4\r\n4\r\n",
        "user\n2.0\n4.0\n",
        'Reason;ID\n"spam; bot";2\nasked;"4"\n;\n',
        ",0\n0,2\n1,4\n",
        "id\tdistance\n2\t0.5\n4\t6\n",
    ],
)
def test_text_as_people_save_it(url, cli, tmp_path, text):
    small_store(url)
    (tmp_path / "ids").write_bytes(text.encode())
    assert ids_in(cli, url, tmp_path / "ids") == [2, 4]


def test_a_parquet_column_by_name(url, cli, tmp_path):
    small_store(url)
    parquet.write_table(pa.table({"item": [6, 8], "who": [2.0, 4.0]}), tmp_path / "ids")
    assert ids_in(cli, url, tmp_path / "ids", "--column", "who") == [2, 4]
    assert "--column" in cli("erase", url, "user", "--ids", tmp_path / "ids", code=2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no ids"),
        (b"2,4\n6,8\n", "no header"),
        (b"id\n2\n1,234\n", "Line 3"),
        (b"id\n2\n1.23457E+17\n", "rounded"),
        (b"2\nalice\n", "alice"),
        (b"user,item\n2,4\n", "--column"),
        ("2\n".encode("utf-16"), "UTF-8"),
        (b"PAR1 and no more", "truncated"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(url, cli, tmp_path, data, cause):
    small_store(url)
    stored = files(url)
    (tmp_path / "ids").write_bytes(data)
    assert cause in cli("erase", url, "user", "--ids", tmp_path / "ids", code=2)
    assert files(url) == stored
