import gzip

import examples
import pytest

from tests.support.samples import BASKETS, RATINGS

FORMS = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "capitals and empty rows": lambda text: text.upper().replace("\n", "\n\n,,,\n").encode(),
    "pandas": lambda text: text.replace("17850", "17850.0").replace(",42,", ",42.0,").encode(),
    "a title": lambda text: f"Sales; all of them\n\n{text}".encode(),
    "a repeated header": lambda text: (text + text.partition("\n")[0]).encode(),
    "spaced names": lambda text: text.replace("_", " ").replace("rID", "r ID").encode(),
}


def load(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    return examples.load(str(tmp_path / "file"))


@pytest.mark.parametrize("form", FORMS)
def test_ratings_are_read_as_people_save_them(tmp_path, form):
    found = load(tmp_path, FORMS[form](RATINGS))
    assert (found.contexts.tolist(), found.items.tolist()) == ([0, 1, 0], [0, 1, 1])
    assert (found.raw_items().tolist(), found.scores.tolist()) == ([111161, 42, 42], [9, 7.5, 1])


@pytest.mark.parametrize("form", FORMS)
def test_baskets_are_read_as_people_save_them(tmp_path, form):
    found = load(tmp_path, FORMS[form](BASKETS))
    assert sorted(found.scores.tolist()) == [0] * 6 + [1] * 6
    bought = found.scores.nonzero()[:, 0]
    contexts, items = list(found.context_rows), list(found.item_rows)
    rows, lengths = found.bags(bought)
    assert {
        items[item] + ":" + ",".join(contexts[row][1] for row in bag)
        for item, bag in zip(found.items[bought], rows.split(lengths.tolist()), strict=True)
    } == {
        *("85123A:17850,71053,POST", "71053:85123A,17850,POST", "POST:85123A,17850,71053"),
        *("71053:", "22633:13047,85123A", "85123A:22633,13047"),
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "header must name"),
        (b"user_id,movie_id,rating\n", "a header and nothing else"),
        (RATINGS.replace("7.5", "good").encode(), "line 3 needs"),
        (RATINGS.replace("7.5", "7,5").encode(), "line 3 has 5 fields"),
        (BASKETS.replace("POST", "").encode(), "line 4 needs InvoiceNo and StockCode"),
        (RATINGS.encode("utf-16"), "not UTF-8"),
        (gzip.compress(RATINGS.encode(), mtime=0)[:-9], "ended before"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, data, message):
    with pytest.raises(SystemExit, match=message):
        load(tmp_path, data)
