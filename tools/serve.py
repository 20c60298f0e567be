"""Recommends movies over HTTP from a quantized model that follows a running train.py.

python tools/serve.py runs/example
curl 'http://127.0.0.1:8080/recommend?user=17&count=5'
"""

import argparse
import contextlib
import json
import logging
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

import torch
from torchrec.inference.modules import quantize_inference_model
from train import Recommender

import deltastore

DTYPES = {"int8": torch.qint8, "int4": torch.quint4x2, "fp16": torch.float16}
TABLES = ("users.embedding_bags.user", "movies.embedding_bags.movie")


def table_sizes(url: str) -> tuple[int, int, int]:
    """Users, movies and the dimension, once the trainer has saved."""
    while True:
        with contextlib.suppress(deltastore.NoStoreError, deltastore.NotFoundError):
            tables = deltastore.DeltaStore(url).tables()
            break
        logging.warning("Waiting for a first version at %s.", url)
        time.sleep(2)
    if tables.keys() != set(TABLES):
        sys.exit(f"This example serves the tables {TABLES}, which train.py writes without --zch.")
    users, movies = (tables[name] for name in TABLES)
    return users.rows or 0, movies.rows or 0, users.columns["weight"].shape[0]


def serve(args: argparse.Namespace) -> None:
    users, movies, dim = table_sizes(args.url)
    model = Recommender(users, movies, dim).to_empty(device="cpu").eval()
    model = quantize_inference_model(model, quantization_dtype=DTYPES[args.precision])
    follower = deltastore.Follower(model, args.url, interval=args.interval)
    follower.refresh()

    def recommend(user: int, count: int) -> dict[str, Any]:
        with follower.lock, torch.no_grad():  # One whole version answers the request.
            best = model(torch.full((movies,), user), torch.arange(movies)).topk(min(count, movies))
            step = follower.version.step if follower.version else None
        return {"step": step, "movies": best.indices.tolist(), "scores": best.values.tolist()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            query = {key: values[0] for key, values in parse_qs(url.query).items()}
            user, count = query.get("user", ""), query.get("count", "10")
            if (
                url.path == "/recommend"
                and user.isdecimal()
                and count.isdecimal()
                and int(user) < users
            ):
                status, answer = 200, recommend(int(user), int(count))
            else:
                status, answer = 400, {"error": f"Ask for /recommend?user=N, with N below {users}."}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode() + b"\n")

    with follower, ThreadingHTTPServer(("127.0.0.1", args.port), Handler) as server:
        print(f"Serving http://127.0.0.1:{server.server_port}/recommend?user=0", flush=True)
        server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="the store that train.py writes")
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one")
    parser.add_argument("--precision", choices=DTYPES, default="int8")
    parser.add_argument("--interval", type=float, default=1.0, help="seconds between refreshes")
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("deltastore").setLevel("INFO")
    try:
        serve(parser.parse_args())
    except (deltastore.DeltaStoreError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
