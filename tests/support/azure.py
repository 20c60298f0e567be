"""Azurite, Microsoft's emulator of Azure Storage, on loopback."""

import base64
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.s3 import free_ports, wait_for_port

AZURITE = Path(__file__).parents[2] / ".servers/azurite/node_modules/.bin/azurite-blob"
KEY = base64.b64encode(b"dummy-secret").decode()


@contextlib.contextmanager
def serve(folder):
    """Yields the URL of a container, and the options that open it."""
    adlfs = pytest.importorskip("adlfs")
    program = str(AZURITE) if AZURITE.exists() else shutil.which("azurite-blob")
    if program is None:
        pytest.skip("needs Azurite: run tools/install-azurite.sh")
    (port,) = free_ports(1)
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    account = f"AccountName=dummy;AccountKey={KEY};BlobEndpoint=http://127.0.0.1:{port}/dummy"
    options = {"connection_string": f"DefaultEndpointsProtocol=http;{account}"}
    environment = os.environ | {"AZURITE_ACCOUNTS": f"dummy:{KEY}"}
    with open(folder / "server.log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            wait_for_port(port, server, folder / "server.log")
            adlfs.AzureBlobFileSystem(**options).mkdir("container")
            yield "az://container", options
        finally:
            server.kill()
            server.wait()
