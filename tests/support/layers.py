"""Looks inside layers of either format, with zipfile and zarr-python alone."""

import fnmatch
import io
import zipfile
from unittest import mock

import zarr

from deltastore.store.format import Identity
from deltastore.store.write import committer


def new_stores_in(format):
    return mock.patch.object(committer, "Identity", lambda _, *rest: Identity(format, *rest))


def members(data):
    """Maps the names in a bundle to the range of their bytes."""
    found = {}
    for member in zipfile.ZipFile(io.BytesIO(data)).infolist():
        start = member.header_offset + len(member.FileHeader())
        found[member.filename] = range(start, start + member.file_size)
    return found


def unbundled(url, pattern):
    """For each path that matches, as if there were no bundles: its file, and its range there."""
    found = {}
    for path in filter(lambda path: path.is_file(), sorted(url.glob("layers/**/*"))):
        name = str(path.relative_to(url))
        if path.suffix == ".zip":
            layer = name.rpartition("/")[0]
            found |= {f"{layer}/{k}": (path, at) for k, at in members(path.read_bytes()).items()}
        else:
            found[name] = path, range(path.stat().st_size)
    return {name: place for name, place in found.items() if fnmatch.fnmatch(name, pattern)}


def spoil(url, pattern):
    """Flips a bit in the first match. Doing so again mends it."""
    path, at = next(iter(unbundled(url, pattern).values()))
    data = bytearray(path.read_bytes())
    data[at[len(at) // 2]] ^= 1
    path.write_bytes(data)


def bundle_with(layer, array):
    paths = sorted(layer.glob("*.zip"))
    return next((p for p in paths if f"{array}/zarr.json" in members(p.read_bytes())), None)


def open_array(layer, array):
    bundle = bundle_with(layer, array)
    store = zarr.storage.ZipStore(bundle, mode="r") if bundle else layer
    return zarr.open_array(store, path=array, mode="r")


def flip(path, member=None):
    """Flips one bit in the middle of a file, or of a member of a bundle."""
    data = bytearray(path.read_bytes())
    at = members(bytes(data))[member] if member else range(len(data))
    data[(at.start + at.stop) // 2] ^= 1
    path.write_bytes(data)
