"""How ready MLAIC models are to stop in mid-phrase. Prints a line of JSON for each.

    python benchmarks/unfinished.py DATA MODEL...

`dangling` is the percentage of a model's validation captions that end on a word such as "a" or "with". RL needs very
many samples to raise that above 0. `early_ends` shows the first signs: of 10,000 places where a person's caption has
such a word, at how many would the model end it? RL can learn to stop there only as often as it tries.
"""

import argparse
import json

import torch

import captioner
from caption_common.messages import quiet_transformers
from caption_metrics.diagnostics import DANGLING, diagnose
from trainers.loading import as_captioner
from trainers.rows import Rows


@torch.no_grad()
def chances_of_ending(model, features: torch.Tensor, labels: torch.Tensor, dangling: torch.Tensor) -> torch.Tensor:
    """After each dangling word of one input's captions, (captions, steps)."""
    state, chances = model.start(features).fan_out(len(labels)), []
    words, tags = torch.full((len(labels),), model.config.bos_token_id), None
    for following in labels.clamp(min=model.config.pad_token_id).T:
        logits, tag_logits, state = model.step(state, words, tags)
        chances.append(logits.softmax(-1)[torch.isin(words, dangling), model.config.eos_token_id])
        words, tags = following, None if tag_logits is None else model.choose_tags(tag_logits, following)
    return torch.cat(chances)


def figures(folder: str, rows) -> dict[str, float]:
    model = as_captioner(folder)
    model.eval()
    vocabulary, encoded = model.processor.tokenizer.get_vocab(), Rows(rows, model)
    dangling = torch.tensor([vocabulary[word] for word in DANGLING if word in vocabulary])
    captions, chances = [], []
    for row, references in enumerate(encoded.captions):
        inputs, labels = encoded.inputs([row]), model.processor(captions=references)["labels"]
        captions += model.caption(inputs)
        chances.append(chances_of_ending(model, inputs["features"], labels, dangling))
    return {
        "cider_d": captioner.score(captions, encoded.captions, "cider_d")["cider_d"],
        "dangling": diagnose(captions, None, "ptb")["dangling"],
        "early_ends": 10_000 * float(torch.cat(chances).mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    rows = captioner.load_captions(args.data)["validation"]
    for folder in args.models:
        with quiet_transformers():
            print(json.dumps({"model": folder, **figures(folder, rows)}), flush=True)


if __name__ == "__main__":
    main()
