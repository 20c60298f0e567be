"""Azurite, Microsoft's emulator of Azure Storage, on loopback."""

import base64
import contextlib
import os
import shutil
from pathlib import Path

import pytest

from tests.support.s3 import free_ports, running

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
    with running(command, port, folder, cwd=folder, env=environment):
        adlfs.AzureBlobFileSystem(**options).mkdir("container")
        yield "az://container", options
