"""Teaches a model to name colours, from a reward alone. The pictures need no captions.

    python examples/own_reward.py my-captioner bare-photos --output-dir colourful

The step is that of Chen et al. (2021), whose reward is CIDEr. This reward is in no paper, and it is easily pleased: it
does not ask whether a colour is right. `kl_weight` holds the model near its start, which knows that.
"""

import argparse
from pathlib import Path

from datasets import Dataset

import captioner

COLOURS = {"black", "blue", "brown", "green", "grey", "orange", "pink", "purple", "red", "white", "yellow"}


def names_a_colour(completions: list[str], **columns: list) -> list[float]:
    return [float(bool(COLOURS & set(captioner.split_words(caption)))) for caption in completions]


def length(completions: list[str], **columns: list) -> list[int]:
    return [len(caption.split()) for caption in completions]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--output-dir", required=True)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    files = sorted(str(file) for file in args.pictures.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    settings = captioner.RLOOTrainingArguments(
        args.output_dir,
        max_steps=args.steps,
        per_device_train_batch_size=8,
        num_samples=4,
        kl_weight=0.02,
        reward_weights=[1.0, -0.01],
        eval_strategy="no",
        save_strategy="no",
        logging_steps=0.1,
    )
    pictures = Dataset.from_dict({"file": files})
    trainer = captioner.RLOOTrainer(args.model, settings, train_dataset=pictures, reward_funcs=[names_a_colour, length])
    trainer.train()
    trainer.save_model()
    print(captioner.caption(files[:5], model=args.output_dir))
