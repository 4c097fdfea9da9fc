"""What the review page's order and the uncaptioned pictures are worth, with a data set's captions for a person's.

    python benchmarks/labelling.py DATA [--split test] [--seeds 1 2 3]

Each seed draws 1,000 of the same 1,200 training pictures, and one caption of each. Every model is the bundled one,
trained on for a fixed number of steps: this measures each part without the validation that `captioner train` adds.
Prints JSON.
"""

import argparse
import copy
import json
import tempfile

from datasets import Dataset, DatasetDict

from caption_common.messages import quiet_transformers
from caption_metrics import score
from captioner.runs.choice import choose_start
from captioner.runs.resolving import resolve_settings
from captioner.runs.settings import BUNDLED, Settings
from captioner.runs.starts import start_of
from captioner.runs.trainings import stage_arguments
from captioner.runs.user_settings import UserSettings
from captioner.runs.wording import fit_wording
from captioner.studies.experiment import captions_of
from captioner.web.review_advisor import POOL, teaching_order
from dataset_scripts import keep_captions, load_captions
from dataset_scripts.schema import with_more_rows
from dataset_scripts.selection import keep_inputs, split_off
from modeling_captioning import Captioner
from trainers import CaptionTrainer
from trainers.self_labelling import label_surest

FEW, STEPS, DRAWN_FROM = 120, 120, 1200


def bundled_settings(**flags: object) -> Settings:
    given = UserSettings.of({"init": BUNDLED, **flags})
    return resolve_settings(given, choose_start(given, DatasetDict()), DatasetDict())


def trained(model: Captioner, rows: Dataset, seed: int) -> Captioner:
    flags = {"seed": seed, "max_steps": STEPS, "eval_strategy": "no", "save_strategy": "no", "logging_strategy": "no"}
    settings = bundled_settings(**flags)
    with tempfile.TemporaryDirectory() as folder:
        fit_wording(model, DatasetDict(train=rows), settings)
        CaptionTrainer(model, stage_arguments(settings, "xe", folder), train_dataset=rows).train()
    return model


def one_seed(start: Captioner, train: Dataset, scored: Dataset, seed: int) -> dict[str, float]:
    def cider(model: Captioner) -> float:
        return score(captions_of(model, scored, 32), scored["captions"][:], "cider_d")["cider_d"]

    pool = keep_captions(keep_inputs(train, POOL, seed), 1, seed)
    features = start.encode(pool).inputs(range(len(pool)))["features"]
    scores = {f"random_{2 * FEW}": cider(trained(copy.deepcopy(start), keep_inputs(pool, 2 * FEW, seed), seed))}
    drawn = set(keep_inputs(pool, FEW, seed)["id"][:])
    choices = {
        "random": [row for row, name in enumerate(pool["id"][:]) if name in drawn],
        "ordered": teaching_order(features, features[:0])[:FEW],
    }
    for name, chosen in choices.items():
        bare, captioned = split_off(pool, chosen)
        model = trained(copy.deepcopy(start), captioned, seed)
        scores[f"{name}_{FEW}"] = cider(model)
        rows, labels = label_surest(model, bare, captioned)
        model = trained(model, with_more_rows(captioned, bare.select(rows), labels), seed)
        scores[f"{name}_{FEW}_and_uncaptioned"] = cider(model)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--split", default="test")
    parser.add_argument("--max-inputs", type=int, default=500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    data = load_captions(args.data)
    with quiet_transformers():
        start = start_of(bundled_settings()).load(BUNDLED, bundled_settings())
        for seed in args.seeds:
            scores = one_seed(
                start,
                keep_inputs(data["train"], DRAWN_FROM, 0),
                keep_inputs(data[args.split], args.max_inputs, 0),
                seed,
            )
            print(json.dumps({"seed": seed, **scores}), flush=True)


if __name__ == "__main__":
    main()
