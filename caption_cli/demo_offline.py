"""`captioner demo --offline`: both papers' models on drawn shapes, with no download."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import captioner
from caption_cli.demo_data import SIZE, copy_pictures, draw_data_set

logger = logging.getLogger(__name__)

_SPLITS = {"train": 1200, "validation": 60, "test": 100}
_SHOWN = 3
_PLAIN = {"weight_decay": 0.0, "label_smoothing_factor": 0.0, "captions_per_example": 2, "batch_size": 32}
_SIZES = {"embedding_size": 32, "hidden_size": 128, "feature_dropout": 0, "embedding_dropout": 0, "dropout": 0}
_SETTINGS: dict[str, Any] = {
    **_PLAIN,
    "objective": "gpc",
    "train_backbone": True,
    "learning_rate": 4e-3,
    "backbone_learning_rate": 2e-3,
    "rl_learning_rate": 5e-5,
    "xe_epochs": 10,
    "rl_epochs": 1,
    "architecture": _SIZES,
}
_MLAIC_SETTINGS: dict[str, Any] = {
    **_PLAIN,
    "model": "mlaic",
    "objective": "xe",
    "objects": "nouns",
    "train_backbone": False,
    "learning_rate": 8e-3,
    "xe_epochs": 6,
    "decoding": {"num_beams": 3},
    "architecture": _SIZES
    | {"attention_lstm_size": 64, "attention_size": 32, "tag_embedding_size": 8, "feature_scale": 1.0},
}


def demonstrate_papers(output: Path, shown: Path) -> Path | None:
    """The LSTM captioner goes into `output`, and MLAIC into its subfolder. Returns the former's report."""
    with tempfile.TemporaryDirectory() as scratch:
        data, backbone = Path(scratch, "synthetic-shapes"), Path(scratch, "small-untrained-cnn")
        draw_data_set(data, _SPLITS)
        _save_backbone(backbone)
        logger.info("Training a small LSTM captioner from nothing on synthetic pictures, with XE and then GPC.")
        trained = captioner.train(data, output, backbone=backbone, **_SETTINGS)
        logger.info("Training MLAIC, which also learns objects and syntax, on the backbone that the first has learnt.")
        _save_trained_backbone(output, backbone)
        captioner.train(data, output / "mlaic", backbone=backbone, **_MLAIC_SETTINGS)
        if trained is None:
            return None
        test = captioner.load_captions(data)["test"]
        for name, model in {"The LSTM captioner": output, "MLAIC": output / "mlaic"}.items():
            _show(name, model, test)
        copy_pictures(map(Path, test["file"][:_SHOWN]), shown)
        return captioner.report(output, data, noise_batches=0)


def _show(name: str, model: Path, test: Any) -> None:
    captions = [best["generated_text"] for (best,) in captioner.pipeline(model)(test["file"][:], batch_size=50)]
    scores = captioner.score(captions, test["captions"][:], "cider_d")
    print(f"{name} scores CIDEr-D {scores['cider_d']:.1f} on {len(test)} pictures that it has not seen:")
    for row, caption in zip(test.select(range(_SHOWN)), captions, strict=False):
        print(f"  {row['id']}  model: {caption:<48}  drawn: {row['captions'][0]}")


def _save_trained_backbone(model: Path, folder: Path) -> None:
    captioner.pipeline(model).model.encoder.backbone.save_pretrained(folder)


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
