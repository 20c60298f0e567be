"""An S3 server on loopback: SeaweedFS where it is installed, and else moto."""

import contextlib
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

WEED = Path(__file__).parents[2] / ".servers/seaweedfs/bin/weed"


def find_weed():
    return str(WEED) if WEED.exists() else shutil.which("weed")


@dataclass
class Server:
    options: dict

    @property
    def environment(self):
        names = {
            "key": "ACCESS_KEY_ID",
            "secret": "SECRET_ACCESS_KEY",
            "endpoint_url": "ENDPOINT_URL",
        }
        return {f"AWS_{names[name]}": value for name, value in self.options.items()}

    def url(self):
        return f"s3://bucket/{uuid.uuid4().hex}"


def free_ports(count):
    """SeaweedFS also takes each port + 10000. All stay below the ports that clients are given."""
    ports, choose = [], random.SystemRandom()
    while len(ports) < count:
        port = choose.randrange(12000, 22000)
        with contextlib.suppress(OSError), socket.socket() as low, socket.socket() as high:
            low.bind(("127.0.0.1", port))
            high.bind(("127.0.0.1", port + 10000))
            ports += [port] * (port not in ports)
    return ports


@contextlib.contextmanager
def running(command, port, folder, **options):
    """A server's process, from when it listens on that port."""
    with open(path := folder / "server.log", "w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, **options)
        try:
            for _ in range(600):
                assert server.poll() is None, path.read_text()[-2000:]
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield
        finally:
            server.kill()
            server.wait()


@contextlib.contextmanager
def serve(folder):
    import s3fs

    port, master, volume, filer = free_ports(4)
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
    options = {"key": "dummy", "secret": "dummy-secret", "endpoint_url": f"http://127.0.0.1:{port}"}
    with tempfile.TemporaryDirectory() as sockets:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if weed := find_weed():
            command = f"""
                -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
                -master.port={master} -volume.port={volume} -filer.port={filer}
                -master.volumeSizeLimitMB=256 -volume.max=64 -volume.preStopSeconds=0
                -s3 -s3.ip.bind=127.0.0.1 -s3.port={port} -s3.port.iceberg=0
                -filer.localSocket={sockets}/f.sock -s3.localSocket={sockets}/s.sock
            """.split()
            command = [weed, "server", f"-dir={folder}", *command]
        with running(command, port, folder, env=os.environ | keys):
            s3fs.S3FileSystem(**options).mkdir("bucket")
            yield Server(options)
