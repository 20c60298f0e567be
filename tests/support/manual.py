"""Runs a page of the manual as a reader would."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import deltastore
from deltastore.cli import main
from tests.support.needs import has_torchrec
from tests.support.processes import context
from tests.support.s3 import free_ports

_RUN = ("deltastore ", "torchrun ", "python tools/serve.py ", "curl ")


def blocks(text, kind):
    return re.findall(rf"```{kind}\n(.*?)```", text, re.DOTALL)


def examples(text):
    """A page's Python blocks, and the lines of its shell blocks that a test can run."""
    lines = "".join(blocks(text, "sh")).splitlines()
    return blocks(text, "python"), [line for line in lines if line.startswith(_RUN)]


def run_page(text, folder):
    """Each block runs twice, as a job that resumes does. Then come the commands."""
    python, commands = examples(text)
    for code in python:
        if named := re.match(r"# (\w+\.py)\n", code):
            (folder / named[1]).write_text(code)
        elif "TrackerStore" not in code or has_torchrec("1.5"):
            for _ in range(2):
                process = context.Process(target=_run, args=(code, folder))
                process.start()
                process.join()
                assert process.exitcode == 0, code
    (folder / "tools").symlink_to(Path(__file__).parents[2] / "tools")
    port = str(free_ports(1)[0])
    with contextlib.chdir(folder), contextlib.ExitStack() as servers:
        for line in commands:
            program, *arguments = shlex.split(line.replace("8080", port).removesuffix("&"))
            if program == "deltastore":
                assert main(arguments) == 0, line
            elif program == "python":
                server = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE)
                servers.enter_context(server)
                servers.callback(server.kill)
                assert server.stdout.readline().startswith(b"Serving"), line
            elif program == "curl":
                assert build_opener(ProxyHandler({})).open(arguments[-1]).status == 200, line
            else:
                launcher = [sys.executable, "-m", "torch.distributed.run"]
                loopback = ["--master-addr", "127.0.0.1", "--master-port", str(free_ports(1)[0])]
                subprocess.run([*launcher, *loopback, *arguments], check=True)
    stores = [path.parent for path in folder.rglob("deltastore.json")]
    assert all(deltastore.DeltaStore(url).verify().ok for url in stores)


def _run(code, folder):
    os.chdir(folder)
    exec(code, {})
