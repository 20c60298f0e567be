"""Records that belong to no store, for the tests of pure functions."""

from datetime import UTC, datetime, timedelta

from deltastore.store.format import LayerRef, Record

START = datetime(2026, 1, 1, tzinfo=UTC)


def layer(size=0, objects=0, dense=0):
    return LayerRef("1-0123456789abcdef", "", 0, 0, size, objects, dense)


def record(number, base=1, step=None):
    """Saved `number` hours after START."""
    step, time = number if step is None else step, START + timedelta(hours=number)
    return Record("store", number, f"id{number}", None, base, None, step, time, None, layer())
