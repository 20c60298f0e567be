"""Recommends items over HTTP from a quantized model that follows a running train.py.

python tools/serve.py runs/example [--data FILE.csv]
curl 'http://127.0.0.1:8080/recommend?user=17850&item=85123A&item=71053&count=5'
"""

import argparse
import contextlib
import json
import logging
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import examples
import torch
from recommender import TABLES, Recommender, quantized

import deltastore

DTYPES = {"int8": torch.qint8, "int4": torch.quint4x2, "fp16": torch.float16}


def dimension(url: str, data: examples.Examples) -> int:
    """Waits until the trainer has saved, and checks that it saved what is to be served."""
    store = deltastore.DeltaStore(url)
    while True:
        with contextlib.suppress(deltastore.NoStoreError, deltastore.NotFoundError):
            tables = store.tables()
            break
        logging.warning("Waiting for a first version at %s.", url)
        time.sleep(2)
    if tables.keys() != set(TABLES):
        sys.exit(f"This example serves the tables {TABLES}, which train.py writes without --zch.")
    data.check_store(url)
    return tables[TABLES[0]].columns["weight"].shape[0]


def serve(args: argparse.Namespace) -> None:
    data = examples.load(args.data)
    module = Recommender(*data.table_sizes, dimension(args.url, data))
    model = quantized(module, DTYPES[args.precision])
    follower = deltastore.Follower(model, args.url, interval=args.interval)
    follower.wait()
    names, items = list(data.item_rows), torch.tensor(list(data.item_rows.values()))

    def recommend(context: list[examples.Key], count: int) -> dict[str, Any]:
        rows = torch.tensor([data.context_rows[key] for key in context])
        with follower.lock, torch.no_grad():  # One whole version answers the request.
            scores = model(rows.repeat(len(items)), torch.full_like(items, len(rows)), items)
            step = follower.version.step if follower.version else None
        order = scores.argsort(descending=True)[: min(count + len(context), len(items))].tolist()
        best = [at for at in order if ("item", names[at]) not in context][:count]
        return {"step": step, "items": [names[at] for at in best], "scores": scores[best].tolist()}

    kind, name = next(iter(data.context_rows), ("user", ""))
    sample = f"/recommend?{urlencode({kind: name})}"

    def answer(path: str) -> tuple[int, dict[str, Any]]:
        url = urlsplit(path)
        query = list(dict.fromkeys(parse_qsl(url.query)))  # Without repeats.
        count = dict(query).get("count", "10")
        context = [key for key in query if key[0] != "count"]
        if url.path != "/recommend" or not context or not count.isdecimal():
            return 400, {"error": f"Ask for {sample}, with any more user=, item= and a count=."}
        if unknown := [key for key in context if key not in data.context_rows]:
            return 404, {"error": "The model knows no {} {!r}.".format(*unknown[0])}
        return 200, recommend(context, int(count))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            status, body = answer(self.path)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() + b"\n")

    try:
        server = ThreadingHTTPServer(("127.0.0.1", args.port), Handler)
    except OSError as error:
        sys.exit(f"Cannot listen on port {args.port} ({error.strerror}). Pass another --port.")
    with follower, server:
        print(f"Serving http://127.0.0.1:{server.server_port}{sample}", flush=True)
        server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="the store that train.py writes")
    parser.add_argument("--data", help="the file that it trains on, which gives each id its row")
    parser.add_argument("--port", type=int, default=8080, help="default: 8080; 0 picks a free one")
    parser.add_argument("--precision", choices=DTYPES, default="int8", help="default: int8")
    parser.add_argument(
        "--interval", type=float, default=1.0, help="seconds between refreshes; default: 1"
    )
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("deltastore").setLevel("INFO")
    try:
        serve(parser.parse_args())
    except deltastore.DeltaStoreError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
