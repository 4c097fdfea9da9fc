"""`captioner demo`: the whole job on synthetic pictures, with no download."""

import argparse
import logging
import shlex
import shutil
import tempfile
from pathlib import Path

from caption_cli.demo_data import SIZE, draw_data_set
from caption_common.messages import quiet_transformers
from captioner.training import train

logger = logging.getLogger(__name__)

_SPLITS = {"train": 1200, "validation": 60, "test": 100}
_SHOWN = 5
_SETTINGS = {
    "train_backbone": True,
    "batch_size": 32,
    "learning_rate": 4e-3,
    "backbone_learning_rate": 2e-3,
    "rl_learning_rate": 5e-5,
    "weight_decay": 0.0,
    "label_smoothing_factor": 0.0,
    "logging_strategy": "epoch",
    "xe_epochs": 10,
    "rl_epochs": 2,
    "captions_per_example": 2,
    "architecture": {
        "embedding_size": 32,
        "hidden_size": 128,
        "feature_dropout": 0,
        "embedding_dropout": 0,
        "dropout": 0,
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output-dir", type=Path, metavar="FOLDER", help="keep the model here, with some pictures to try it on"
    )


def run(args: argparse.Namespace) -> int:
    logger.info("Drawing synthetic pictures, then training a small captioner on them with XE and RL.")
    with quiet_transformers(), tempfile.TemporaryDirectory() as scratch:
        _demonstrate(Path(scratch), args.output_dir or Path(scratch, "model"))
    if args.output_dir:
        model, pictures = (shlex.quote(str(path)) for path in (args.output_dir, args.output_dir / "pictures"))
        print(f"\nTry the model:\n  captioner caption --model {model} {pictures}")
    print(
        "\nThese pictures are synthetic, so the scores say nothing about photos. To train on your own:\n"
        "  captioner train --data YOUR_FOLDER --output-dir my-captioner"
    )
    return 0


def _demonstrate(scratch: Path, output: Path) -> None:
    from caption_metrics import score
    from dataset_scripts import load_captions
    from modeling_captioning import pipeline

    data, backbone = scratch / "synthetic-shapes", scratch / "small-untrained-cnn"
    draw_data_set(data, _SPLITS)
    _save_backbone(backbone)
    if (result := train(data, output, backbone=backbone, **_SETTINGS)) is None:
        return

    test = load_captions(data)["test"]
    captions = [result[0]["generated_text"] for result in pipeline(output)(test["file"][:], batch_size=50)]
    print(f"{result}\n\nCaptions of pictures that the model has not seen:")
    (output / "pictures").mkdir(exist_ok=True)
    for row, caption in zip(test.select(range(_SHOWN)), captions, strict=False):
        shutil.copy(row["file"], output / "pictures")
        print(f"  {row['id']}  model: {caption:<48}  drawn: {row['captions'][0]}")
    scores = score(captions, test["captions"][:], ("bleu", "rouge_l", "cider_d"))
    print(
        "\nOn {count} such pictures: CIDEr-D {cider_d:.1f}, BLEU-4 {bleu_4:.1f}, ROUGE-L {rouge_l:.1f}".format(**scores)
    )


def _save_backbone(folder: Path) -> None:
    """A small CNN that the demo trains from scratch, in place of a pretrained backbone."""
    import torch
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    config = ResNetConfig(
        embedding_size=16,
        hidden_sizes=[16, 32, 64, 64],
        depths=[1] * 4,
        layer_type="basic",
        downsample_in_first_stage=True,
    )
    ResNetModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(f'{{"size": {SIZE}}}', encoding="utf-8")
