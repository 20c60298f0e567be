"""An fsspec filesystem in memory that runs a test's hooks around every operation."""

import io
import uuid

import fsspec

from tests.support.layers import members

_disks = {}


class Disk:
    """`before(operation, path)` and `after(operation, path)` may block or raise."""

    def __init__(self):
        self.name = uuid.uuid4().hex
        self.url = f"faulty://{self.name}/store"
        self.log = []
        self.objects = {}
        self.heal()

    def heal(self):
        self.before = self.after = lambda operation, path: None

    def fail(self, operation, fragment="", error=None, when="before"):
        """From now on, fails that operation on every path that holds `fragment`."""

        def hook(seen, path):
            if seen == operation and fragment in path:
                raise error or OSError(28, "No space left on device")

        setattr(self, when, hook)

    def paths(self, operation):
        return [path for seen, path in self.log if seen == operation]

    def fetched(self):
        """The paths of the logged reads. Those from a bundle are given as if there were none."""
        found = []
        for entry in filter(lambda entry: entry[0] == "get", self.log):
            (_, path), (start, end) = entry, entry.range
            if not path.endswith(".zip"):
                found.append(f"{path}@{start}" if start else path)
                continue
            for name, at in members(self.objects[f"store/{path}"]).items():
                if start <= at.start and at.stop <= end:
                    found.append(f"{path.rpartition('/')[0]}/{name}")
        return found

    def __enter__(self):
        _disks[self.name] = self
        return self

    def __exit__(self, *_):
        del _disks[self.name]


class _Entry(tuple):
    """An operation and its path. A read also has a `range`."""


class FaultyFileSystem(fsspec.AbstractFileSystem):
    """An object store: flat, with atomic writes and a conditional create."""

    protocol = ("faulty", "gs")  # The second makes deltastore treat it as an object store.
    async_impl = True  # Thread-safe, so that calls need not take turns.
    cachable = False

    def _run(self, operation, path, action, within=None):
        name, _, key = self._strip_protocol(path).partition("/")
        disk = _disks[name]
        short = key.removeprefix("store/")
        entry = _Entry((operation, short))
        entry.range = within
        disk.log.append(entry)
        disk.before(operation, short)
        result = action(disk.objects, key, name)
        disk.after(operation, short)
        return result

    def cat_file(self, path, start=None, end=None):
        def read(objects, key, _):
            if (data := objects.get(key)) is None:
                raise FileNotFoundError(path)
            return data[start:end]

        return self._run("get", path, read, (start, end))

    def pipe_file(self, path, value, mode="overwrite"):
        def write(objects, key, _):
            data = bytes(bytearray(value))
            if mode != "create":
                objects[key] = data
            elif objects.setdefault(key, data) is not data:
                raise FileExistsError(path)

        self._run("create" if mode == "create" else "put", path, write)

    def open(self, path, mode):
        filesystem = self

        class Upload(io.BytesIO):
            def close(self):
                if not self.closed:
                    filesystem.pipe_file(path, self.getvalue())
                super().close()

        return Upload() if mode == "wb" else io.BytesIO(self.cat_file(path))

    def size(self, path):
        return len(self.cat_file(path))

    def find(self, path, detail=True, withdirs=False):
        def find(objects, key, name):
            return {
                f"{name}/{k}": {"size": len(v), "type": "file"}
                for k, v in _below(objects, key).items()
            }

        return self._run("list", path, find)

    def ls(self, path, detail=True):
        def ls(objects, key, name):
            depth = key.count("/") + 2
            children = {"/".join(k.split("/")[:depth]) for k in _below(objects, key)}
            return [{"name": f"{name}/{c}", "size": len(objects.get(c, b""))} for c in children]

        return self._run("list", path, ls)

    def rm_file(self, path):
        self._run("remove", path, lambda objects, key, _: objects.pop(key, None))

    def cp_file(self, source, target):
        self.pipe_file(target, self.cat_file(source))


def _below(objects, key):
    return {k: v for k, v in objects.copy().items() if k == key or k.startswith(f"{key}/")}


fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)
