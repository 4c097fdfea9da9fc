"""How well a model's confidence foretells its captions' CIDEr-D. Prints JSON.

    python benchmarks/confidence.py MODEL DATA [DATA...]

It uses the test split of each DATA, which no calibration has seen. MODEL may be `bundled`.
"""

import argparse
import json
from typing import Any

import pandas
import torch

from caption_common.messages import quiet_transformers
from caption_metrics import score
from captioner import pipeline
from dataset_scripts import load_captions
from dataset_scripts.schema import facts_of
from dataset_scripts.selection import keep_inputs
from modeling_captioning import Captioner
from trainers.calibration import are_good
from trainers.loading import as_captioner
from trainers.rows import Rows, in_batches


def captions_and_confidence(model: Captioner, rows: Any) -> tuple[list[str], list[float]]:
    def run(inputs: dict[str, torch.Tensor]) -> tuple[list[str], torch.Tensor]:
        written = model.write(inputs, num_return_sequences=1)
        return [captions[0].text for captions in written], model.confidence(inputs, written)

    captions, confidence = zip(
        *in_batches(Rows(rows, model), range(len(rows)), run, model.confidence_batch_size), strict=True
    )
    return [text for part in captions for text in part], torch.cat(confidence).flatten().tolist()


def figures_on(model: Captioner, rows: Any) -> dict[str, float]:
    captions, confidence = captions_and_confidence(model, rows)
    cider = score(captions, rows["captions"][:], "cider_d", per_item=True)["per_item"]["cider_d"]
    table = pandas.DataFrame({"confidence": confidence, "cider": cider}).sort_values("confidence", ascending=False)
    figures = {
        "inputs": len(table),
        "spearman": table.corr("spearman").loc["confidence", "cider"],
        "surest_half": table.cider[: len(table) // 2].mean(),
        "other_half": table.cider[len(table) // 2 :].mean(),
        "mean_confidence": table.confidence.mean(),
        "share_good": are_good(cider, facts_of(rows).wrong(captions)).float().mean(),
    }
    return {name: round(float(value), 3) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", nargs="+")
    parser.add_argument("--max-inputs", type=int, default=300)
    args = parser.parse_args()
    with quiet_transformers():
        model = as_captioner(pipeline(None if args.model == "bundled" else args.model).model)
    for source in args.data:
        figures = figures_on(model, keep_inputs(load_captions(source)["test"], args.max_inputs, 0))
        print(json.dumps({"data": source, "kind": model.confidence_kind(), **figures}), flush=True)


if __name__ == "__main__":
    main()
