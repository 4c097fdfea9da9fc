"""Commands side by side on the same photos, start-up included; and the server under load. Prints JSON.

    python benchmarks/shipping.py commands DATA --photos 80 --command NAME "COMMAND" [--command ...]
    python benchmarks/shipping.py serve DATA --model MODEL --requests 10000

A command gets the files of the test split after its own words, and prints a name, a tab and a caption for each.
"""

import argparse
import http.client
import json
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from caption_metrics import score
from dataset_scripts import load_captions
from dataset_scripts.selection import keep_inputs

CLIENTS, CAPTIONER = 16, [sys.executable, "-m", "caption_cli"]


def run(words: list[str], files: list[str]) -> tuple[list[str], float]:
    start = time.perf_counter()
    lines = subprocess.run([*words, *files], capture_output=True, text=True, check=True).stdout.splitlines()
    return [line.partition("\t")[2] for line in lines], time.perf_counter() - start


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
    files, model = rows["file"][:], ["--model", args.model]
    (expected, seconds), (_, start_up) = (run([*CAPTIONER, "caption", *model], own) for own in (files, files[:1]))
    contents = [Path(file).read_bytes() for file in files]
    with subprocess.Popen([*CAPTIONER, "serve", *model, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address, memory = urlsplit(server.stdout.readline().strip()).netloc, []

            def is_right(number: int) -> bool:
                connection = http.client.HTTPConnection(address)
                connection.request("POST", "/caption", contents[number % len(files)])
                answer = json.load(connection.getresponse())
                connection.close()
                if (number + 1) % max(1, args.requests // 5) == 0:
                    memory.append(psutil.Process(server.pid).memory_info().rss >> 20)
                return answer.get("caption") == expected[number % len(files)]

            start = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as pool:
                right = sum(pool.map(is_right, range(args.requests)))
            rate = args.requests / (time.perf_counter() - start)
        finally:
            server.terminate()
    own_rate = (len(files) - 1) / (seconds - start_up)
    print(
        json.dumps({"requests": args.requests, "right": right, "rate": rate, "caption_rate": own_rate, "mib": memory})
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["commands", "serve"])
    parser.add_argument("data")
    parser.add_argument("--photos", type=int, default=80)
    parser.add_argument("--command", nargs=2, action="append", default=[])
    parser.add_argument("--model", default="bundled")
    parser.add_argument("--requests", type=int, default=80)
    args = parser.parse_args()
    rows = keep_inputs(load_captions(args.data)["test"], args.photos, 0)
    (commands if args.what == "commands" else serve)(args, rows)


if __name__ == "__main__":
    main()
