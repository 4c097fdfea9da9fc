"""How fast captions are scored and rewarded. Prints JSON.

    python benchmarks/scoring.py CAPTIONS.json [--reference]

CAPTIONS.json maps ids to lists of captions. Each item's first caption plays the prediction. Every measurement runs in
a new process, so a first call pays for all its set-up. `--reference` also times pycocoevalcap, in turn with us, and
needs Java.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from caption_metrics import Facts, score
from caption_metrics.diagnostics import mistakes_in
from caption_metrics.facts import fact_columns
from caption_metrics.rewards import prepare_reward

# Inputs, and captions for each: samples and the greedy caption.
BATCHES = {"10x6": (10, 6), "64x2": (64, 2)}


def read_references(path: Path, items: int) -> list[list[str]]:
    """The file's captions, repeated as often as it takes."""
    groups = json.loads(path.read_text(encoding="utf-8")).values()
    return [[" ".join(caption.splitlines()) for caption in group] for group in islice(cycle(groups), items)]


def timed(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """Processor time includes that of child processes, such as Java."""
    wall, processor = time.perf_counter(), sum(os.times()[:4])
    result = work()
    return result, {"seconds": time.perf_counter() - wall, "cpu_seconds": sum(os.times()[:4]) - processor}


def corpus(path: Path, items: int) -> tuple[list[str], list[list[str]]]:
    groups = read_references(path, items)
    # The next item's caption stands in for the one taken out, to keep the number of references.
    references = [[*group[1:], other[1]] for group, other in zip(groups, [*groups[1:], groups[0]], strict=True)]
    return [group[0] for group in groups], references


def score_with_ours(path: Path, items: int) -> dict[str, float]:
    predictions, references = corpus(path, items)
    result, times = timed(lambda: score(predictions, references, ["bleu", "rouge_l", "cider_d"]))
    return times | {name: result[name] for name in ("bleu_4", "rouge_l", "cider_d")}


def score_with_reference(path: Path, items: int) -> dict[str, float]:
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    predictions, references = corpus(path, items)

    def work() -> dict[str, float]:
        truth, guesses = (
            PTBTokenizer().tokenize({item: [{"caption": text} for text in group] for item, group in enumerate(groups)})
            for groups in (references, [[text] for text in predictions])
        )
        bleu, rouge, cider = (metric.compute_score(truth, guesses)[0] for metric in (Bleu(), Rouge(), Cider()))
        return {"bleu_4": 100 * bleu[3], "rouge_l": 100 * rouge, "cider_d": 100 * cider}

    with contextlib.redirect_stdout(sys.stderr):
        result, times = timed(work)
    return times | result


def draw_batch(references: list[list[str]], inputs: int, each: int, rng: random.Random) -> tuple[list[int], list[str]]:
    """Captions that match in part, as samples do: the start of a reference, and the end of another input's."""
    items = [item for item in rng.sample(range(len(references)), inputs) for _ in range(each)]
    halves = ((rng.choice(references[item]).split(), rng.choice(rng.choice(references)).split()) for item in items)
    return items, [" ".join(start[:5] + end[5:]).lower().rstrip(".") for start, end in halves]


def reward_costs(path: Path, inputs: int, spec: str) -> dict[str, float]:
    references, rng = read_references(path, inputs), random.Random(0)
    reward, times = timed(lambda: prepare_reward(spec, references))
    costs = {f"setup_{name}": value for name, value in times.items()}
    for name, shape in BATCHES.items():
        durations = []
        for _ in range(200):
            items, captions = draw_batch(references, *shape, rng)
            start = time.process_time()
            reward(items, captions, [True] * len(items))
            durations.append(time.process_time() - start)
        costs[f"batch_{name}_cpu_ms"] = 1000 * statistics.median(durations)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return costs | {"peak_mb": peak / (2**20 if sys.platform == "darwin" else 2**10)}


def fact_costs(path: Path, rows: int) -> dict[str, float]:
    """Finding a column of 1,000 brands, and counting its mistakes and the words. Half of the brands have two words."""
    rng, brands = random.Random(0), [f"Brand{number // 2}" + " Sport" * (number % 2) for number in range(1000)]
    groups, cells = read_references(path, rows), rng.choices(brands, k=rows)
    references = [[f"{brand} {group[1]}"] for brand, group in zip(cells, groups, strict=True)]
    predictions = [f"{rng.choice(brands)} {group[0]}" for group in groups]

    def work() -> dict[str, Any]:
        (column,) = fact_columns([{"brand": cell} for cell in cells], references)
        return mistakes_in(predictions, references, Facts({column: cells}, references))

    return timed(work)[1]


def in_new_process(measure: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--items", type=int, default=10_000, help="to score")
    parser.add_argument("--inputs", type=int, nargs="*", default=[11_329, 113_287], help="sizes of training set")
    parser.add_argument("--reward", default="cider_d")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--reference", action="store_true")
    args = parser.parse_args()

    scorers = {"ours": score_with_ours} | ({"pycocoevalcap": score_with_reference} if args.reference else {})
    rounds = [
        {name: in_new_process(scorer, args.captions, args.items) for name, scorer in scorers.items()}
        for _ in range(args.repeats)
    ]
    scoring = {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in rounds[0][name]}
        for name in scorers
    }
    rewards = {inputs: in_new_process(reward_costs, args.captions, inputs, args.reward) for inputs in args.inputs}
    facts = {rows: in_new_process(fact_costs, args.captions, rows) for rows in (10_000, 100_000)}
    print(json.dumps({"items": args.items, "scoring": scoring, "reward": rewards, "facts": facts}, indent=2))


if __name__ == "__main__":
    main()
