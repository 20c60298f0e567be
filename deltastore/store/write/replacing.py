"""Replaces some chunks of a committed layer. At every instant, its root describes sound objects."""

import contextlib
import hashlib
import io
import secrets
import zipfile
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

import msgspec
from msgspec.structs import replace

from deltastore.storage import MAX_CHUNK_BYTES, Array, Stamp, ZarrArray, stamp_of
from deltastore.store.format import (
    IndexRef,
    Manifest,
    Pack,
    Part,
    RankIndex,
    bundle_path,
    id_ranges_of,
    index_path,
    pack_array,
    rewritten_root,
)
from deltastore.store.read import MOVED, Layer, contents_of
from deltastore.store.write.bundle import Bundle
from deltastore.store.write.output import Output

Owner = TypeVar("Owner", Part, Pack)


class Replacement:
    """Takes new chunks, and puts them in force with one write.

    A bundle is written again under a new name. Any other object has a path that Zarr prescribes,
    so it is first written beside that, and is `moved` until it has been copied over the old one.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer, self._folder = layer, layer.folder
        self._indexes = layer.indexes(layer.manifest.indexes)
        self._new: dict[int, Part | Pack] = {}  # By the `id` of the old.
        self._bundles: dict[str, Stamp] = dict(layer.manifest.bundles)
        self._members: dict[str, dict[str, bytes]] = {}
        self._moved: set[str] = set()

    def replace_block(
        self, table: str, part: Part, index: int, arrays: Mapping[str, Array], ids: Array | None
    ) -> None:
        """`arrays` have whole chunks. `ids` are those left, if some have been taken out."""
        new = self._new.get(id(part), part)
        assert isinstance(new, Part)
        block, stamps = new.blocks[index], list(new.blocks[index].stamps)
        for name, values in arrays.items():
            at, array = list(part.arrays).index(name), self._layer.array(table, part, name)
            sizes = [each.stamps[at][0] for each in new.blocks]
            stamps[at] = self._replace_chunk(part.bundle, array, index, values, sizes)
        block, erased = replace(block, stamps=stamps), dict(new.erased)
        if ids is not None:
            erased[index] = erased.get(index, 0) + part.rows_in(index) - len(ids)
            first, last = (int(ids[0]), int(ids[-1])) if len(ids) else (0, 0)
            block = replace(block, first=first, last=last)
        blocks = [*new.blocks[:index], block, *new.blocks[index + 1 :]]
        self._new[id(part)] = replace(new, blocks=blocks, erased=erased)

    def replace_dense_chunk(self, pack: Pack, index: int, values: Array) -> None:
        new = self._new.get(id(pack), pack)
        assert isinstance(new, Pack)
        array, stamps = (
            pack_array(self._layer.path, self._layer.manifest.codec, pack),
            list(new.stamps),
        )
        stamps[index] = self._replace_chunk(
            pack.bundle, array, index, values, [s for s, _ in stamps]
        )
        self._new[id(pack)] = replace(new, stamps=stamps)

    def commit(self) -> Manifest | None:
        """Returns the new manifest, if anything has changed. Call `settle` next."""
        if not self._new:
            return None
        old, offsets = self._layer.manifest, {name: self._rebundle(name) for name in self._members}

        def updated(item: Owner) -> Owner:
            return _in_new_bundle(cast(Owner, self._new.get(id(item), item)), offsets)

        refs = []
        for ref, index in zip(old.indexes, self._indexes, strict=True):
            parts = {table: list(map(updated, some)) for table, some in index.parts.items()}
            new = RankIndex(parts, list(map(updated, index.packs)))
            refs.append(ref if new == index else self._write_index(ref, new))
        manifest = replace(
            old,
            tables={
                n: replace(e, parts=list(map(updated, e.parts))) for n, e in old.tables.items()
            },
            packs=list(map(updated, old.packs)),
            bundles=self._bundles,
            indexes=refs,
            moved=self._moved,
        )
        write_root(self._layer, manifest)
        return manifest

    def _replace_chunk(
        self, bundle: str, array: ZarrArray, index: int, values: Array, sizes: list[int]
    ) -> Stamp:
        """`sizes` are those of all of the array's chunks, as they are now."""
        pieces, stamp = array.encode(values)
        path, data = array.chunk_path(index), b"".join(pieces)
        if bundle:
            self._members.setdefault(bundle, {})[path] = data
            return stamp
        if array.chunks_per_object:
            first = index - index % array.chunks_per_object
            own, at = sizes[first : first + array.chunks_per_object], index - first
            now = path + MOVED if self._inside(path) in self._moved else path
            stored = self._folder.require_range(now, 0, sum(own))
            data = stored[: sum(own[:at])] + data + stored[sum(own[: at + 1]) :]
            data += array.object_index([*own[:at], stamp[0], *own[at + 1 :]])
        self._put_beside(path, data)
        return stamp

    def _put_beside(self, path: str, data: bytes) -> None:
        self._folder.replace(path + MOVED, data)
        self._folder.sync([path + MOVED])
        self._moved.add(self._inside(path))

    def _inside(self, path: str) -> str:
        return path.removeprefix(f"{self._layer.path}/")

    def _rebundle(self, name: str) -> tuple[str, dict[int, int]]:
        """Returns its new name, and maps its members' old offsets to their new ones."""
        layer, new_members = self._layer.path, self._members[name]
        path = bundle_path(layer, name)
        data = self._folder.require(path, self._bundles[name][0])
        if stamp_of(data) != self._bundles.pop(name):
            raise self._folder.damaged(path, "fails its checksum: it was altered or swapped")
        with contextlib.closing(Output(self._folder)) as output:
            new_name = f"{name.partition('-')[0]}-{secrets.randbelow(9 * 10**8) + 10**8}"
            bundle, offsets = Bundle(layer, new_name, output), {}
            for member in zipfile.ZipFile(io.BytesIO(data)).infolist():
                start = member.header_offset + len(member.FileHeader())
                if member.filename != "zarr.json":
                    own = f"{layer}/{member.filename}"
                    content = new_members.get(own) or data[start : start + member.file_size]
                    offsets[start] = bundle.add(own, content)
            self._bundles[new_name] = bundle.finish({})
            output.finish()
        return new_name, offsets

    def _write_index(self, ref: IndexRef, index: RankIndex) -> IndexRef:
        data = msgspec.json.encode(index)
        self._put_beside(index_path(self._layer.path, ref.rank), data)
        ranges = id_ranges_of(index.parts, sorted(self._layer.tables))
        return replace(ref, size=len(data), sha256=hashlib.sha256(data).hexdigest(), ranges=ranges)


def _in_new_bundle(item: Owner, bundles: Mapping[str, tuple[str, dict[int, int]]]) -> Owner:
    if item.bundle not in bundles:
        return item
    name, offsets = bundles[item.bundle]
    if isinstance(item, Pack):
        return replace(item, bundle=name, offsets=[offsets[at] for at in item.offsets])
    blocks = [replace(each, offsets=[offsets[at] for at in each.offsets]) for each in item.blocks]
    return replace(item, bundle=name, blocks=blocks)


def write_root(layer: Layer, manifest: Manifest) -> None:
    path = f"{layer.path}/zarr.json"
    layer.folder.replace(path, rewritten_root(manifest, layer.ref))
    layer.folder.sync([path])


def settle(layer: Layer, note_step: Callable[[], None]) -> None:
    """Brings what is `moved` to its own path, and deletes every object that the layer does not use.

    It calls `note_step` after each change of the root, before the objects of the old one go.
    """
    folder, paths = layer.folder, [f"{layer.path}/{each}" for each in sorted(layer.manifest.moved)]
    if paths:
        for path in paths:
            folder.replace(path, folder.require(path + MOVED, 2 * MAX_CHUNK_BYTES))
        folder.sync(paths)
        write_root(layer, replace(layer.manifest, moved=set()))
        note_step()
        layer = Layer.open(folder, layer.ref)
    contents = contents_of(layer)
    unused = folder.sizes(layer.path).keys() - {
        *contents.indexes,
        *(o.path for o in contents.objects),
    }
    for path in unused:
        folder.remove(path)
    if unused:
        folder.sync(sorted(unused))
