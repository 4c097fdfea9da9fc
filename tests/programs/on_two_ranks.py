"""A user's script under `accelerate launch`: each rank trains each model with each objective, and reports."""

import json
import sys
from pathlib import Path

import torch

from dataset_scripts import load_captions
from dataset_scripts.feature_cache import weights_digest
from trainers import CaptionTrainer, CaptionTrainingArguments, GPCTrainer, SCSTTrainer


def run_short_of_memory(model, args, inputs):
    if model.training and len(inputs["features"]) > 4:
        raise torch.OutOfMemoryError


data, folder, report = load_captions(sys.argv[1]), Path(sys.argv[2]), {}
for kind in ("lstm", "mlaic", "transformer"):
    args = CaptionTrainingArguments(
        str(folder / f"{kind}-xe"),
        optim="sgd",
        learning_rate=0.3,
        warmup_steps=0,
        max_steps=4,
        per_device_train_batch_size=6,
        gradient_accumulation_steps=2,
        per_device_eval_batch_size=4,
    )
    trainer = CaptionTrainer(folder / kind, args, train_dataset=data["train"])
    if args.process_index == 1:  # One rank alone has to split its batches.
        trainer.model.register_forward_pre_hook(run_short_of_memory, with_kwargs=True)
    trainer.train()
    trainer.save_model()
    predicted = trainer.predict(data["validation"])
    report[kind] = {"predictions": predicted.predictions, "cider_d": predicted.metrics["test_cider_d"]}

    for trainer_class in (SCSTTrainer, GPCTrainer):
        samples = []

        def reward(captions, references, row, samples=samples):
            samples.append(captions[0])
            return [len(caption) / 10 for caption in captions]

        args = trainer_class.arguments_class(
            str(folder / f"{kind}-{trainer_class.objective}"), max_steps=3, per_device_train_batch_size=4
        )
        # Every row is the same picture, so only chance can tell the ranks' samples apart.
        same = data["train"].select([0] * 24)
        trainer = trainer_class(folder / f"{kind}-xe", args, train_dataset=same, reward=reward)
        before = weights_digest(trainer.model)
        trainer.train()
        report[kind][trainer.objective] = {
            "samples": samples,
            "weights": weights_digest(trainer.model),
            "weights_before": before,
        }

report["world_size"] = args.world_size
(folder / f"rank{args.process_index}.json").write_text(json.dumps(report))
