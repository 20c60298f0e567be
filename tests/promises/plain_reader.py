"""Rebuilds a table by following docs/format.md. It knows json and zarr, and not deltastore."""

import hashlib
import itertools
import json
import shutil
import uuid
from urllib.parse import quote

import numpy as np
import zarr


def document(path):
    data = path.read_bytes()
    body = data[: data.rindex(b',"checksum":"')]
    found = json.loads(data)
    assert found["checksum"] == hashlib.sha256(body).hexdigest()
    return found


def segment(name):
    text = quote(name, safe="")
    if name.startswith((".", "__")) or name == "zarr.json":
        text = f"%{ord(name[0]):02X}{text[1:]}"
    if len(text) > 200:
        text = f"{text[:128]}@{hashlib.sha256(name.encode()).hexdigest()}"
    return text or "%"


def kept_versions(root):
    assert document(root / "deltastore.json")["format"] in (1, 2, 3)
    newest = document(root / "head.json")["number"]
    while (root / f"versions/{newest + 1:012}.json").exists():
        newest += 1
    ranges = [pair for path in root.glob("expired/*.json") for pair in document(path)["ranges"]]
    ranges += [tuple(map(int, path.name.split("-")[1:])) for path in root.glob("expired-*")]
    return [n for n in range(1, newest + 1) if not any(a <= n <= b for a, b in ranges)]


def chain(root, number):
    """Each layer's folder and manifest, oldest first."""
    own = document(root / f"versions/{number:012}.json")
    spans = [*own.get("rests_on", ()), (own["base"], number)]
    numbers = [n for first, last in spans for n in range(first, last + 1)]
    compacted = [n for n in numbers if (root / f"full/{n:012}.json").exists()]
    numbers = [n for n in numbers if n >= max(compacted, default=0)]
    records = [document(root / f"versions/{n:012}.json") for n in numbers]
    for parent, child in itertools.pairwise(records):
        assert child["parent"] == parent["id"] or child["number"] > parent["number"] + 1
    if compacted:
        records[0] = document(root / f"full/{numbers[0]:012}.json")
    for record in records:
        folder = root / "layers" / record["layer"]["name"]
        attributes = root_attributes(folder / "zarr.json", record["layer"]["sha256"])
        manifest = attributes.get("manifest", attributes)
        folder = with_moved_objects(folder, manifest.get("moved", ()))
        for rank, _, sha256, *_ in manifest.get("indexes", ()):
            index = checked(folder / f"{rank}.json", sha256)
            manifest["packs"] += index["packs"]
            for name, parts in index["parts"].items():
                manifest["tables"][name]["parts"] += parts
        yield folder, manifest


def with_moved_objects(folder, paths):
    """zarr-python cannot be told to look elsewhere, so it gets a copy."""
    if paths:
        folder = shutil.copytree(folder, folder.parents[2] / uuid.uuid4().hex / folder.name)
    for path in paths:
        (folder / f"{path}.new").replace(folder / path)
    return folder


def root_attributes(path, sha256):
    data = path.read_bytes()
    attributes = json.loads(data)["attributes"]
    if "replaces" not in attributes:
        return checked(path, sha256)["attributes"]
    body = data[data.index(b'{"manifest"') : data.rindex(b',"checksum":"')]
    assert attributes["checksum"] == hashlib.sha256(body).hexdigest()
    assert attributes["replaces"] == sha256
    return attributes


def checked(path, sha256):
    assert hashlib.sha256(path.read_bytes()).hexdigest() == sha256
    return json.loads(path.read_bytes())


def array(folder, owner, path):
    """`owner` is the array's part or pack."""
    if "bundle" in owner:
        folder = zarr.storage.ZipStore(folder / f"{owner['bundle']}.zip", mode="r")
    return zarr.open_array(folder, path=path, mode="r")


def table(root, number, name):
    """Returns the ids, and each column. Types that Zarr lacks come as unsigned integers."""
    layers = [(folder, manifest["tables"].get(name)) for folder, manifest in chain(root, number)]
    start = max(at for at, (_, entry) in enumerate(layers) if entry and entry["whole"])
    columns, rows = layers[-1][1]["schema"]["columns"], {}
    for folder, entry in layers[start:]:
        for part in entry["parts"]:
            group = f"{segment(name)}/{part['group']}".rstrip("/")
            arrays = {n: array(folder, part, f"{group}/{segment(n)}")[...] for n in part["arrays"]}
            for block, count in sorted(part.get("erased", {}).items(), key=lambda b: -int(b[0])):
                end = min((int(block) + 1) * part["chunk_rows"], part["rows"])
                arrays = {n: np.delete(a, range(end - count, end), 0) for n, a in arrays.items()}
            for key in arrays.pop("deleted", ()):
                rows.pop(key, None)
            consecutive = (n for first, last, *_ in part["blocks"] for n in range(first, last + 1))
            ids = arrays.pop("ids") if "ids" in arrays else list(consecutive) if arrays else []
            for column, values in arrays.items():
                span = slice(*part["arrays"][column]) if part["arrays"][column] else ...
                for key, value in zip(ids, values, strict=True):
                    blank = np.zeros(columns[column]["shape"], values.dtype)
                    rows.setdefault(key, {}).setdefault(column, blank)[span] = value
    ids = sorted(rows)
    found = {n: decoded(np.stack([rows[key][n] for key in ids]), c) for n, c in columns.items()}
    return np.array(ids), found


def decoded(values, column):
    if not (bits := column.get("bits")):
        return values
    pieces = []
    for left, right in itertools.pairwise(column["splits"]):
        size = -(-(right - left) * bits // 8)
        codes, numbers, values = np.split(values, [size, size + 4], axis=1)
        codes = np.stack([codes >> at & (1 << bits) - 1 for at in range(0, 8, bits)], axis=2)
        scale, bias = numbers.copy().view("<f2").astype(np.float32).T[:, :, None]
        pieces.append(codes.reshape(len(codes), -1)[:, : right - left] * scale + bias)
    return np.concatenate(pieces, axis=1)


def dense_arrays(root, number, key):
    layers = list(chain(root, number))

    def entry_in(version):
        folder, manifest = next(e for e in layers if int(e[0].name.split("-")[0]) >= version)
        (own,) = [pack for pack in manifest["packs"] if pack["rank"] == 0]
        pack = array(folder, own, "@dense/0")
        return pack[...], pack.attrs["entries"][key]

    def at(pack, offset, dtype, shape):
        return np.frombuffer(pack, dtype, int(np.prod(shape)), offset).reshape(shape)

    _, entry = entry_in(number)
    pack, held = entry_in(entry.get("since", number))
    arrays = [at(pack, *place).copy() for place in held["arrays"]]
    for version in entry.get("patched_in", ()):
        pack, patched = entry_in(version)
        for position, ids, blocks in patched.get("patches", ()):
            raw = arrays[position].reshape(-1).view(np.uint8)
            for index, block in zip(at(pack, *ids), at(pack, *blocks), strict=True):
                target = raw[index * len(block) :][: len(block)]
                target[:] = block[: len(target)]
    return arrays


def dense_tensor(root, number, key):
    (tensor,) = dense_arrays(root, number, key)
    return tensor


def large_value(root, number, key):
    return json.loads(dense_arrays(root, number, key)[-1].tobytes())
