"""Commands side by side on the same photos, start-up included; and the server under load. Prints JSON.

    python benchmarks/shipping.py commands DATA --photos 80 --command NAME "COMMAND" [--command ...]
    python benchmarks/shipping.py serve DATA --model MODEL --requests 80 --rounds 5
    python benchmarks/shipping.py limit DATA --model MODEL

A command gets the files of the test split after its own words, and prints a name, a tab and a caption for each. It
starts from an empty cache. The limit is the time that the model's matrix products alone would take on those photos.
"""

import argparse
import http.client
import json
import operator
import os
import shlex
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import captioner
from caption_metrics import score
from dataset_scripts import load_captions
from dataset_scripts.selection import keep_inputs
from modeling_captioning.layers import linear

CLIENTS, CAPTIONER = 16, [sys.executable, "-m", "caption_cli"]


def run(words: list[str], files: list[str]) -> tuple[list[str], float]:
    with tempfile.TemporaryDirectory() as cache:
        start, environment = time.perf_counter(), os.environ | {"CAPTIONER_CACHE": cache}
        output = subprocess.run([*words, *files], capture_output=True, text=True, check=True, env=environment).stdout
        return [line.partition("\t")[2] for line in output.splitlines()], time.perf_counter() - start


def commands(args: argparse.Namespace, rows: Any) -> None:
    first = None
    for name, command in args.command:
        captions, seconds = run(shlex.split(command), rows["file"][:])
        first = first or captions
        figures = score(captions, rows["captions"][:], "cider_d", baseline=first)
        same = sum(map(str.__eq__, captions, first))
        change = figures["comparison"]["cider_d"]["interval"]
        print(
            json.dumps({name: {"seconds": seconds, "cider_d": figures["cider_d"], "change": change, "same": same}}),
            flush=True,
        )


def serve(args: argparse.Namespace, rows: Any) -> None:
    """The command and the server take turns, since a shared machine's speed drifts by more than they differ."""
    files, model = rows["file"][:], ["--model", args.model]
    contents = [Path(file).read_bytes() for file in islice(cycle(files), args.requests)]
    with subprocess.Popen([*CAPTIONER, "serve", *model, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            ask = partial(served_caption, urlsplit(server.stdout.readline().strip()).netloc)
            ask(contents[0])  # The command's first photo counts as its start-up too.
            for _ in range(args.rounds):
                (expected, seconds), (_, start_up) = (
                    run([*CAPTIONER, "caption", *model], own) for own in (files, files[:1])
                )
                start = time.perf_counter()
                with ThreadPoolExecutor(CLIENTS) as pool:
                    right = sum(map(operator.eq, pool.map(ask, contents), cycle(expected)))
                rates = {"rate": len(contents) / (time.perf_counter() - start)}
                rates["caption_rate"] = (len(files) - 1) / (seconds - start_up)
                memory = psutil.Process(server.pid).memory_info().rss >> 20
                print(json.dumps({"requests": len(contents), "right": right, **rates, "mib": memory}), flush=True)
        finally:
            server.terminate()


def served_caption(address: str, content: bytes) -> str | None:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/caption", content)
        return json.load(connection.getresponse()).get("caption")


def limit(args: argparse.Namespace, rows: Any) -> None:
    pipe, files = captioner.pipeline(args.model, dtype="float32"), rows["file"][:4]
    # The counter knows only torch's plain products.
    with (
        patch("modeling_captioning.layers.is_usable", lambda: False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        pipe(files)
    operations, matrix = counter.get_total_flops() * len(rows) / len(files), torch.rand(1024, 1024)
    products = {torch.float32: linear, torch.bfloat16: linear, torch.int8: torch._int_mm}
    seconds = {}
    for dtype, product in products.items():
        own = matrix.to(dtype)
        best = min(timeit.repeat(partial(product, own, own.clone().T), number=1, repeat=20))
        seconds[str(dtype)] = operations * best / (2 * 1024**3)
    print(json.dumps({"operations": operations, "seconds": seconds}))


def main() -> None:
    measures = {"commands": commands, "serve": serve, "limit": limit}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=list(measures))
    parser.add_argument("data")
    parser.add_argument("--photos", type=int, default=80)
    parser.add_argument("--command", nargs=2, action="append", default=[])
    parser.add_argument("--model", default="bundled")
    parser.add_argument("--requests", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rows = keep_inputs(load_captions(args.data)["test"], args.photos, 0)
    measures[args.what](args, rows)


if __name__ == "__main__":
    main()
