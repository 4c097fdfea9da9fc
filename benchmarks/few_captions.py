"""What the bare command learns from 120 captions: the one yardstick for its defaults.

    python benchmarks/few_captions.py DATA --work-dir FOLDER [--sets footwear ucm] [--seeds 1 2 3] [--split test]

DATA holds the folders footwear, ucm-captions, flickr8k, flickr8k-cn and msrvtt-clips. For each set and seed, this draws
training inputs with one caption each, trains on them from an empty cache, and scores up to 250 other inputs. It prints
a line of JSON for each draw, and then a table of means. Finished work in FOLDER is not repeated.

A fact is the percentage of captions that have it right. `brand` is a title's first word, and is in no table that
training sees. Copying takes the caption of the nearest drawn input by SigLIP 2, whichever model the command picks.

The catalogue is drawn here, with titles such as `KIRA bottle (purple), 500 ml - pack of 1`, and half of the scored
brands are new. With `--sets known-facts` its titles also name a material and a code, which the model is given and no
picture shows. Every scored code is new, half of the materials are, and a tenth of them are blank.

--warm trains from the cache that scoring uses, which saves time while tuning. Its times are then of no use.
--checkout names another version of the package to train and caption with, so that two versions meet one yardstick.
Flags that this script does not know go to `captioner train`.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import pandas

import captioner
from caption_cli.demo import write_catalogue
from caption_common.messages import quiet_transformers
from caption_metrics.diagnostics import exact_share
from dataset_scripts.readers.annotations import read_annotations
from trainers.loading import as_captioner
from trainers.stage_record import nearest

SETS = ("footwear", "ucm", "flickr8k", "chinese", "clips", "catalogue")
KNOWN_FACTS = "known-facts"
FOLDERS = {"footwear": "footwear", "ucm": "ucm-captions", "flickr8k": "flickr8k", "clips": "msrvtt-clips"}
COLUMNS = {"footwear": ("gender", "type", "colour"), KNOWN_FACTS: ("material", "code")}
MOST_SCORED = 250


def splits_of(name: str, data: Path, work: Path) -> dict[str, list[dict]]:
    """Each split's rows, with a `file`, its `captions` and any columns of facts."""
    if name == "chinese":
        annotations = read_annotations(data / "flickr8k-cn", media=data / "flickr8k" / "images")
        captions = {item.file: item.captions for item in annotations.splits["train"]}
        return {
            split: [row | {"captions": captions[row["file"]]} for row in rows]
            for split, rows in splits_of("flickr8k", data, work).items()
        }
    source = data / FOLDERS[name] if name in FOLDERS else work / name
    if name not in FOLDERS and not source.exists():
        write_catalogue(source, {"train": 600, "validation": 60, "test": 60}, with_facts=name == KNOWN_FACTS)
    return {
        split: [{"file": item.file, "captions": item.captions, **(item.context or {})} for item in items]
        for split, items in read_annotations(source, context_column=COLUMNS.get(name)).splits.items()
    }


def write_rows(table: Path, rows: list[dict]) -> None:
    table.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_draw(rows: list[dict], count: int, seed: int, folder: Path) -> list[dict]:
    """A folder as a user would have it: the drawn inputs, and a table with one caption of each and no splits."""
    rng = random.Random(seed)
    drawn = [row | {"captions": [rng.choice(row["captions"])]} for row in rng.sample(rows, count)]
    folder.mkdir(parents=True, exist_ok=True)
    for row in drawn:
        shutil.copyfile(row["file"], folder / Path(row["file"]).name)
    write_rows(folder / "captions.jsonl", [row | {"file": Path(row["file"]).name} for row in drawn])
    return drawn


def run(checkout: Path, cache: Path, log: Path, *arguments: object) -> dict[str, float]:
    """Runs a command of `checkout`, and returns its cost. Processor time is the steadier on a shared machine."""
    command = [sys.executable, "-m", "caption_cli", *map(str, arguments)]
    environment = os.environ | {"CAPTIONER_CACHE": str(cache), "PYTHONPATH": str(checkout)}
    began, before = time.perf_counter(), os.times()
    with log.open("w") as output:
        subprocess.run(command, cwd=checkout, env=environment, stdout=output, stderr=output, check=True)
    after = os.times()
    used = after.children_user + after.children_system - before.children_user - before.children_system
    return {"seconds": time.perf_counter() - began, "processor_seconds": used}


@cache
def bundled_model() -> object:
    with quiet_transformers():
        return as_captioner(captioner.pipeline().model)


def vectors_of(rows: list[dict]) -> object:
    return bundled_model().embed([row["file"] for row in rows])


def facts_in(name: str, rows: list[dict]) -> dict[str, list[str]]:
    titles = [row["captions"][0] for row in rows]
    facts = {column: [row[column] for row in rows] for column in COLUMNS.get(name, ())}
    if name in ("footwear", "catalogue", KNOWN_FACTS):
        facts["brand"] = [title.split()[0] for title in titles]
    if name == "catalogue":
        facts["colour"] = [title[title.index("(") + 1 : title.index(")")] for title in titles]
    return facts


def figures(name: str, captions: list[str], scored: list[dict], drawn: list[dict]) -> dict[str, float]:
    references = [row["captions"] for row in scored]
    found = {"cider_d": captioner.score(captions, references, "cider_d")["cider_d"]}
    facts = captioner.Facts(facts_in(name, scored), references, facts_in(name, drawn))
    for column, counts in facts.count(captions).items():
        found[column] = 100 * counts["right"] / (len(captions) - counts["skipped"])
    return found | {"exact": exact_share(captions, references)}


def one_draw(name: str, seed: int, args: argparse.Namespace, flags: list[str]) -> dict:
    splits, folder = splits_of(name, args.data, args.work_dir), args.work_dir / f"{name}-{seed}"
    drawn = write_draw(splits["train"], args.captions, seed, folder / "data")
    model, cost = folder / "model", folder / "cost.json"
    if not cost.exists():
        for unfinished in (model, folder / "cache"):  # A resumed run would be timed too kindly.
            shutil.rmtree(unfinished, ignore_errors=True)
        training = ["train", "--data", folder / "data", "--output-dir", model, "--seed", seed, *flags]
        if name == KNOWN_FACTS:
            training += [f"--context-column={column}" for column in COLUMNS[name]]
        own_cache = (args.work_dir if args.warm else folder) / "cache"
        cost.write_text(json.dumps(run(args.checkout, own_cache, folder / "train.log", *training)))
    scored = random.Random(0).sample(splits[args.split], min(MOST_SCORED, len(splits[args.split])))
    table, predictions = folder / f"{args.split}.jsonl", folder / f"{args.split}-predictions.jsonl"
    if not predictions.exists():
        write_rows(table, scored)
        captioning = ["evaluate", "--model", model, "--data", table, "--whole-split", "--metrics", "cider_d"]
        log = folder / f"{args.split}.log"
        run(args.checkout, args.work_dir / "cache", log, *captioning, "--write-predictions", predictions)
    written = [json.loads(line)["caption"] for line in predictions.read_text(encoding="utf-8").splitlines()]
    copied = [drawn[row]["captions"][0] for row in nearest(vectors_of(scored), vectors_of(drawn))]
    copying = {f"copying_{key}": value for key, value in figures(name, copied, scored, drawn).items()}
    return figures(name, written, scored, drawn) | copying | json.loads(cost.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--work-dir", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--checkout", type=lambda path: Path(path).resolve(), default=Path(__file__).parents[1])
    parser.add_argument("--sets", nargs="+", choices=(*SETS, KNOWN_FACTS), default=SETS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--split", choices=("validation", "test"), default="validation")
    parser.add_argument("--captions", type=int, default=120)
    parser.add_argument("--warm", action="store_true")
    args, flags = parser.parse_known_args()
    os.environ["CAPTIONER_CACHE"] = str(args.work_dir / "cache")
    results = []
    for name in args.sets:
        for seed in args.seeds:
            found = {key: round(value, 1) for key, value in one_draw(name, seed, args, flags).items()}
            results.append({"set": name, "seed": seed, **found})
            print(json.dumps(results[-1]), flush=True)
    means = pandas.DataFrame(results).drop(columns="seed").groupby("set", sort=False).mean()
    print(means.T.round(1).to_string(na_rep=""))


if __name__ == "__main__":
    main()
