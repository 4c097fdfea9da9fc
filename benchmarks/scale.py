"""RL at the size of MSCOCO and at a tenth of it, and memory over a long run. Prints JSON. Needs Linux.

    python benchmarks/scale.py CAPTIONS.json --work-dir FOLDER [--device cuda]

Each run is a process of its own, with a warm cache. Memory is the process's own: mapped files are left out.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

COCO_INPUTS = 113_287


def own_megabytes() -> float:
    status = Path("/proc/self/status").read_text(encoding="ascii")
    return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) / 1024


def one_run(args: argparse.Namespace) -> dict[str, Any]:
    started, readings, after_steps = time.perf_counter(), [], []

    def watch() -> None:
        while True:
            readings.append(own_megabytes())
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    from workloads import StepTimer, Workload  # The imports count towards the first step.

    inputs, batch, steps = args.run
    work = Workload(args.captions, args.work_dir, args.device)
    trainer = work.trainer("gpc", work.model("lstm"), work.dataset(inputs), batch, steps, logging_steps=50)
    timer = StepTimer(lambda: after_steps.append((time.perf_counter() - started, own_megabytes())))
    trainer.add_callback(timer)
    trainer.train()
    part = max(1, steps // 5)
    return {
        "inputs": inputs,
        "seconds_to_first_step": after_steps[0][0],
        "step_ms": 1000 * statistics.median(timer.seconds),
        "peak_mb": max(readings),
        "mb_by_step": {
            end: round(statistics.median(megabytes for _, megabytes in after_steps[end - part : end]))
            for end in range(part, steps + 1, part)
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--work-dir", type=Path, required=True, help="keeps the model and 1 GB of features")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--run", type=int, nargs=3, metavar=("INPUTS", "BATCH", "STEPS"), help="just this run")
    args = parser.parse_args()

    def apart(*run: int) -> dict[str, Any]:
        command = [sys.executable, *sys.argv, "--run", *map(str, run)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    if args.run:
        print(json.dumps(one_run(args)))
        return
    apart(COCO_INPUTS, 64, 1)  # Warms the cache.
    runs = {"tenth": (COCO_INPUTS // 10, 64, 50), "full": (COCO_INPUTS, 64, 50), "long": (COCO_INPUTS, 4, 2000)}
    print(json.dumps({name: apart(*run) for name, run in runs.items()}, indent=2))


if __name__ == "__main__":
    main()
