"""The supertagger's speed, and how often its tags for real captions fit together. Prints JSON.

    python benchmarks/supertags.py DATA [--gold FILE] [--split test] [--weights FILE]

Captions have no gold tags. But the right tags always combine into one sentence or noun phrase, and a wrong tag
usually prevents that, so the share of captions with a derivation is a check that needs no labels. `--gold` gives the
same share for gold tags, which shows what this small grammar misses, and the tagger's accuracy on that file.
"""

import argparse
import json
import os
import re
import tempfile
import time
from functools import cache
from pathlib import Path

import torch

from dataset_scripts.supertags import add_supertags
from dataset_scripts.supertags import captions as tagging
from dataset_scripts.supertags.parses import read_parses
from dataset_scripts.supertags.tagger import as_caption, score_tagger

REDUCED_CLAUSE = re.compile(r"S\[(ng|pss|adj|to)\]\\NP")


@cache
def parts(category: str) -> tuple[str, str, str]:
    """Result, slash and argument; an atom has neither slash nor argument."""
    depth = 0
    for index, character in reversed(list(enumerate(category))):
        depth += (character == ")") - (character == "(")
        if depth == 0 and character in "/\\":
            result, argument = (
                side[1:-1] if side[0] == "(" else side for side in (category[:index], category[index + 1 :])
            )
            return result, character, argument
    return category, "", ""


def joined(result: str, slash: str, argument: str) -> str:
    return slash.join(f"({side})" if parts(side)[1] else side for side in (result, argument))


@cache
def fits(wanted: str, given: str) -> bool:
    """A bare S stands for an S with any feature."""
    return re.fullmatch(re.sub(r"S(?!\\\[)", r"S(\\[\\w+\\])?", re.escape(wanted)), given) is not None


@cache
def combine(left: str, right: str) -> frozenset[str]:
    """Application, forward and backward crossed composition, and coordination."""
    found = set()
    (left_result, left_slash, left_argument), (right_result, right_slash, right_argument) = parts(left), parts(right)
    if left_slash == "/":
        if fits(left_argument, right):
            found.add(right if left_result == left_argument else left_result)
        if right_slash == "/" and fits(left_argument, right_result):
            found.add(right if left_result == left_argument else joined(left_result, "/", right_argument))
    if right_slash == "\\":
        if fits(right_argument, left):
            found.add(left if right_result == right_argument else right_result)
        if left_slash == "/" and right_result == right_argument and "S" in left and fits(right_argument, left_result):
            found.add(left)
    if left == "conj":
        found.add(joined(right, "\\", right))
    return frozenset(found)


def with_type_changes(categories: set[str]) -> set[str]:
    changed = {"NP"} if "N" in categories else set()
    if any(REDUCED_CLAUSE.fullmatch(category) for category in categories):
        changed |= {r"N\N", r"NP\NP", r"(S\NP)\(S\NP)"}
    return categories | changed


def has_derivation(tags: list[str]) -> bool:
    chart = {(start, start + 1): with_type_changes({tag}) for start, tag in enumerate(tags)}
    for width in range(2, len(tags) + 1):
        for start in range(len(tags) - width + 1):
            end = start + width
            pairs = ((a, b) for cut in range(start + 1, end) for a in chart[start, cut] for b in chart[cut, end])
            chart[start, end] = with_type_changes({category for pair in pairs for category in combine(*pair)})
    return not chart[0, len(tags)].isdisjoint({"NP", "S[dcl]"})


def derivable_percent(sentences: list[list[str]]) -> float:
    return round(100 * sum(map(has_derivation, sentences)) / len(sentences), 1)


def main() -> None:
    from dataset_scripts import load_captions

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--split", default="test")
    parser.add_argument("--gold", type=Path)
    parser.add_argument("--weights", type=Path, default=tagging.WEIGHTS, help="a rebuilt tagger to measure")
    args = parser.parse_args()
    tagging.WEIGHTS = args.weights
    dataset, tagger = load_captions(args.data)[args.split], tagging.load_tagger()

    report: dict = {"threads": torch.get_num_threads()}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CAPTIONER_CACHE"] = folder
        for name in ("uncached", "cached"):
            wall, cpu = time.perf_counter(), time.process_time()
            tagged, record = add_supertags(dataset)
            report[name] = {
                "captions_per_second": round(record["captions_tagged"] / (time.perf_counter() - wall)),
                "captions_per_cpu_second": round(record["captions_tagged"] / (time.process_time() - cpu)),
            }
    report["captions"] = record["captions_tagged"]
    report["derivable_percent"] = derivable_percent([tags for row in tagged["tags"] for tags in row if tags])
    if args.gold:
        gold = list(filter(None, read_parses(args.gold).parses))
        statements = [[tag for _, tag in as_caption(sentence)] for sentence in gold if sentence[-1][0] == "."]
        derivable = derivable_percent([tags for tags in statements if tags and all(tags)])
        report["gold"] = {**score_tagger(tagger.tag, gold), "derivable_percent": derivable}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
