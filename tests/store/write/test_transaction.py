import pytest

from deltastore import DeltaStore
from tests.support.stores import contents, rows, small_store


@pytest.mark.parametrize(
    ("operation", "fragment", "when", "committed"),
    [
        ("put", ".zip", "before", False),
        ("create", "versions/", "after", True),
        ("put", "head.json", "before", True),
    ],
)
def test_an_interrupted_commit_removes_its_layer_only_if_no_record_can_name_it(
    disk, operation, fragment, when, committed
):
    store, _ = small_store(disk.url)
    disk.fail(operation, fragment, KeyboardInterrupt(), when)
    with pytest.raises(KeyboardInterrupt):
        store.commit({"user": rows([99])}, step=30)
    disk.heal()
    assert any("layers/4-" in key for key in disk.objects) == committed
    assert (99 in contents(DeltaStore(disk.url))["user"]) == committed
    assert store.commit({}, step=40).number == 4 + committed
    assert store.verify().ok
