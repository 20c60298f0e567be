"""Small stores, and the trivial model that they are compared with."""

import numpy as np

from deltastore import DeltaStore, Rows


def rows(ids, seed=0, deleted=None, dim=4):
    random = np.random.default_rng(seed)
    columns = {
        "weight": random.normal(size=(len(ids), dim)).astype(np.float32),
        "momentum1": random.random(len(ids), np.float32),
    }
    return Rows(list(ids), columns, deleted)


def as_dict(found):
    return {
        int(key): {name: values[at].tobytes() for name, values in found.columns.items()}
        for at, key in enumerate(found.ids)
    }


def applied(tables, changes):
    tables = {name: dict(table) for name, table in tables.items()}
    for name, change in changes.items():
        table = tables.setdefault(name, {})
        table.update(as_dict(change))
        for key in change.deleted:
            table.pop(int(key), None)
    return tables


def contents(store, version=None):
    return {t: as_dict(store.read(t, version=version)) for t in store.tables(version=version)}


def small_store(url, chunk_bytes=128, **options):
    """Three versions of two tables. Returns the store, and what each version must hold."""
    store, history = DeltaStore(url, chunk_bytes=chunk_bytes, **options), [{}]
    for step, changes in enumerate(
        [
            {"user": rows(range(0, 24, 2)), "item": rows([7, 9], 1)},
            {"user": rows([2, 5, 40], 2, deleted=[4, 10])},
            {"user": rows([4, 8], 3), "item": rows([1], 4, deleted=[9])},
        ]
    ):
        store.commit(changes, step=step * 10)
        history.append(applied(history[-1], changes))
    return store, dict(enumerate(history[1:], 1))


def files(url):
    return {str(p.relative_to(url)): p.read_bytes() for p in sorted(url.rglob("*")) if p.is_file()}


def holders(objects, *values):
    """The objects, of a dict or a folder, in which the bytes of one of the values occur."""
    objects = objects if isinstance(objects, dict) else files(objects)
    needles = [np.asarray(value).tobytes() for value in values]
    return sorted(name for name, data in objects.items() if any(each in data for each in needles))


def without(tables, table, ids, *, keyed):
    """What `contents` must give after an erasure."""
    left = {key: row for key, row in tables.get(table, {}).items() if key not in ids}
    for key in () if keyed else set(ids) & tables[table].keys():
        left[key] = {name: bytes(len(value)) for name, value in tables[table][key].items()}
    return tables | {table: left} if table in tables else tables
