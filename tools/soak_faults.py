"""The faults that the soak brings about from outside its programs."""

import asyncio
import contextlib
import os
import random
import threading
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import fsspec


def flip_a_bit(url: str) -> str:
    """In any kind of object alike, and more often in a recent one. Returns its path."""
    fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
    while True:
        with contextlib.suppress(OSError, IndexError):  # Maintenance has removed or replaced it.
            found = fs.ls(random.choice([root, f"{root}/layers"]), detail=True)
            item = random.choice(found if len(found) < 12 else _recent(found))
            while item["type"] == "directory":
                item = random.choice(_recent(fs.ls(item["name"], detail=True)))
            data = bytearray(fs.cat_file(path := item["name"]))
            data[at := random.choice(range(len(data)))] ^= 1 << random.randrange(8)
            if "ETag" in item:
                fs.pipe_file(path, bytes(data), IfMatch=item["ETag"])
            else:
                with open(path, "r+b") as file:
                    os.pwrite(file.fileno(), data[at : at + 1], at)
            return str(path.removeprefix(f"{root}/"))


def _recent(items: list[dict[str, str]]) -> list[dict[str, str]]:
    def number(item: dict[str, str]) -> int:
        start = item["name"].rpartition("/")[2].replace(".", "-").partition("-")[0]
        return int(start) if start.isdigit() else 0

    return sorted(items, key=number)[-random.choice([3, 20, len(items)]) :]


class Mount:
    """A local folder behind a link. In an outage all paths through it fail, as on a lost mount."""

    def __init__(self, folder: str) -> None:
        self.url = f"{os.path.abspath(folder)}/mount"
        os.makedirs(f"{folder}/disk", exist_ok=True)
        self._point_to("disk")

    @contextlib.contextmanager
    def outage(self) -> Iterator[None]:
        self._point_to("mount")  # Itself.
        yield
        self._point_to("disk")

    def _point_to(self, name: str) -> None:
        link = Path(f"{self.url}.new")
        link.symlink_to(name)
        link.replace(self.url)


class Network:
    """A proxy to the S3 server. An outage cuts all connections, whatever they are in the middle of.

    Processes that start later go through it.
    """

    def __init__(self, url: str, endpoint: str) -> None:
        self.url = url
        self._server, self._is_down = urlsplit(endpoint), False
        self._open: set[asyncio.StreamWriter] = set()
        self._loop = asyncio.new_event_loop()
        listener = self._loop.run_until_complete(asyncio.start_server(self._link, "127.0.0.1", 0))
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @contextlib.contextmanager
    def outage(self) -> Iterator[None]:
        self._is_down = True
        self._loop.call_soon_threadsafe(self._cut)
        yield
        self._is_down = False

    def _cut(self) -> None:
        for writer in self._open:
            writer.transport.abort()

    async def _link(self, client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        async def pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._open.add(writer)
            with contextlib.suppress(OSError):
                while not self._is_down and (data := await reader.read(1 << 20)):
                    writer.write(data)
                    await writer.drain()
            self._open.remove(writer)
            writer.close()

        server, to_server = await asyncio.open_connection(self._server.hostname, self._server.port)
        await asyncio.gather(pass_on(client, to_server), pass_on(server, to_client))
