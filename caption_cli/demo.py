"""`captioner demo`: draws pictures, and trains on them."""

import csv
import itertools
import json
import logging
import random
import shlex
import shutil
import string
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

import captioner
from caption_common.messages import printable, quiet_transformers

logger = logging.getLogger(__name__)

_USUAL_FOLDER = Path("captioner-demo")

# The bare command learns from a shop's products.
_PRODUCT_SPLITS = {"train": 40, "validation": 12}
_TUTORIAL_SPLITS = {"train": 40, "test": 20}
_PRODUCT_COLOURS = {
    "red": "#d22",
    "blue": "#25d",
    "green": "#2a3",
    "yellow": "#ed2",
    "purple": "#82b",
    "orange": "#f81",
    "black": "#222",
}
_UNITS = {"bottle": "ml", "box": "g", "jar": "g"}
_MATERIALS = {
    "train": ["glass", "steel", "oak", "recycled paper", "ceramic", "bamboo", "tin", "cork"],
    "validation": ["walnut", "brushed copper", "linen", "slate", "polypropylene"],
    "test": ["birch", "stoneware", "anodised aluminium", "felt", "borosilicate", "rattan"],
}
_AMOUNTS = range(50, 1000, 25)

# Offline, the papers' models learn from shapes.
_SHAPE_SPLITS = {"train": 1200, "validation": 60, "test": 100}
_SIDE = 64
_SHAPE_COLOURS = {"red": (220, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 220), "yellow": (235, 200, 30)}
_CORNERS = {"circle": 32, "square": 4, "triangle": 3}
_THINGS = list(itertools.product(_SHAPE_COLOURS, _CORNERS))
_SHOWN = 3
_PLAIN = {"weight_decay": 0.0, "label_smoothing_factor": 0.0, "captions_per_example": 2, "batch_size": 32}
_SIZES = {"embedding_size": 32, "hidden_size": 128, "feature_dropout": 0, "embedding_dropout": 0, "dropout": 0}
_LSTM_SETTINGS: dict[str, Any] = {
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


def demo_command(parser: ArgumentParser) -> Callable[[Namespace], None]:
    places = f"becomes the model folder, with its pictures and report beside it (default: {_USUAL_FOLDER})"
    parser.add_argument("--output-dir", type=Path, metavar="FOLDER", help=places)
    parser.add_argument("--offline", action="store_true", help="train the papers' models on shapes, with no download")
    parser.add_argument("--draw", type=Path, metavar="FOLDER", help="only draw the tutorial's shop, and train nothing")
    return _demo


def _demo(args: Namespace) -> None:
    from captioner.runs.folder import beside

    if args.draw:
        if args.output_dir or args.offline or args.draw.exists():
            raise ValueError("--draw makes a new folder, and takes no other flag. Name one that does not exist yet.")
        write_catalogue(args.draw, _TUTORIAL_SPLITS)
        print("Drew {train} products to learn from, and {test} to test on.".format(**_TUTORIAL_SPLITS))
        return
    output = args.output_dir or _USUAL_FOLDER.with_name(_USUAL_FOLDER.name + "-offline" * args.offline)
    shown = beside(output, "pictures")
    demonstrate = _demonstrate_papers if args.offline else _demonstrate_bare_command
    with quiet_transformers(), tempfile.TemporaryDirectory() as scratch:
        page = demonstrate(output, shown, Path(scratch))
    if page:
        model, pictures = (printable(shlex.quote(str(path))) for path in (output, shown))
        print(f"\nOpen this page to see the pictures beside their captions:\n  {page.resolve().as_uri()}")
        print(f"Try the model:\n  captioner caption --model {model} {pictures}")
        print(
            "These pictures are synthetic, so the scores say nothing about photos. To train on your own:\n"
            "  captioner train --data YOUR_FOLDER --output-dir my-captioner"
        )


def _demonstrate_bare_command(output: Path, shown: Path, scratch: Path) -> Path | None:
    logger.info(
        "Drawing %d products, captioned in a shop's house style, and %d more to check the model on. Half of those have "
        "brands that it will not have seen. Then this runs `captioner train` with no other flag.",
        *_PRODUCT_SPLITS.values(),
    )
    data = scratch / "drawn-products"
    write_catalogue(data, _PRODUCT_SPLITS)
    if captioner.train(data, output) is None:
        return None
    _copy_pictures((data / "validation").iterdir(), shown)
    logger.info("Writing the page.")
    return captioner.report(output, data)


def _demonstrate_papers(output: Path, shown: Path, scratch: Path) -> Path | None:
    """The LSTM captioner goes into `output`, and MLAIC into its subfolder. Returns the former's report."""
    data, backbone = scratch / "synthetic-shapes", scratch / "small-untrained-cnn"
    draw_data_set(data, _SHAPE_SPLITS)
    _save_backbone(backbone)
    logger.info("Training a small LSTM captioner from nothing on synthetic pictures, with XE and then GPC.")
    trained = captioner.train(data, output, backbone=backbone, **_LSTM_SETTINGS)
    logger.info("Training MLAIC, which also learns objects and syntax, on the backbone that the first has learnt.")
    captioner.pipeline(output).model.encoder.backbone.save_pretrained(backbone)
    captioner.train(data, output / "mlaic", backbone=backbone, **_MLAIC_SETTINGS)
    if trained is None:
        return None
    test = captioner.load_captions(data)["test"]
    _show("The LSTM captioner", output, test)
    _show("MLAIC", output / "mlaic", test)
    _copy_pictures(map(Path, test["file"][:_SHOWN]), shown)
    return captioner.report(output, data, noise_batches=0)


def _show(name: str, model: Path, test: Any) -> None:
    captions = [best["generated_text"] for (best,) in captioner.pipeline(model)(test["file"][:], batch_size=50)]
    scores = captioner.score(captions, test["captions"][:], "cider_d")
    print(f"{name} scores CIDEr-D {scores['cider_d']:.1f} on {len(test)} pictures that it has not seen:")
    for row, caption in zip(test.select(range(_SHOWN)), captions, strict=False):
        print(f"  {row['id']}  model: {caption:<48}  drawn: {row['captions'][0]}")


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
    (folder / "preprocessor_config.json").write_text(f'{{"size": {_SIDE}}}', encoding="utf-8")


def _copy_pictures(files: Iterable[Path], folder: Path) -> None:
    """Replaces nothing, since the user has not named this folder."""
    folder.mkdir(exist_ok=True)
    for file in files:
        if not (folder / file.name).exists():
            shutil.copy(file, folder)


def write_catalogue(folder: Path, sizes: dict[str, int], with_facts: bool = False) -> None:
    """Draws products, captioned in a house style such as `KIRA bottle (purple), 500 ml - pack of 1`.

    Each split is a subfolder. Outside `train`, half of the brands and of the materials are new.
    """
    rng = random.Random(0)
    brands = _made_up_brands(rng, 60)
    known, unseen = brands[:10], {"validation": brands[10:30], "test": brands[30:]}
    for split, count in sizes.items():
        (folder / split).mkdir(parents=True)
        rows = []
        for index in range(count):
            brand = rng.choice(unseen[split]) if split in unseen and index % 2 else known[index // 2 % len(known)]
            kind, colour, pack = rng.choice(list(_UNITS)), rng.choice(list(_PRODUCT_COLOURS)), rng.randint(1, 3)
            amount = f"{rng.choice(_AMOUNTS)} {_UNITS[kind]}"
            _draw_product(brand, kind, colour, amount, pack, rng).save(folder / split / f"{index}.png")
            row = {"file_name": f"{index}.png", "caption": f"{brand} {kind} ({colour}), {amount} - pack of {pack}"}
            if with_facts:
                material = rng.choice(_MATERIALS[split if index % 4 < 2 else "train"]) if index % 10 != 9 else ""
                code = f"{''.join(rng.choices(string.ascii_uppercase, k=2))}-{rng.randint(100, 99999)}"
                row["caption"] += f"{', in ' + material if material else ''} [{code}]"
                row |= {"material": material, "code": code}
            rows.append(row)
        with (folder / split / "metadata.csv").open("w", newline="", encoding="utf-8") as table:
            csv.writer(table).writerows([rows[0], *(row.values() for row in rows)])


def _made_up_brands(rng: random.Random, count: int) -> list[str]:
    names = (
        "".join(rng.choice("BDFGKLMNPRSTVZ") + rng.choice("AEIOU") for _ in range(rng.choice([2, 2, 3])))
        for _ in range(2 * count)
    )
    return list(dict.fromkeys(names))[:count]


def _draw_product(brand: str, kind: str, colour: str, amount: str, pack: int, rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (512, 512), (rng.randint(235, 255),) * 3)
    draw, fill = ImageDraw.Draw(picture), _PRODUCT_COLOURS[colour]
    for place in range(pack):
        x, y = 256 + 165 * (place - (pack - 1) / 2) + rng.randint(-4, 4), 290 + rng.randint(-20, 20)
        if kind == "bottle":
            draw.rectangle((x - 20, y - 210, x + 20, y - 100), fill)
            draw.rounded_rectangle((x - 70, y - 130, x + 70, y + 150), 40, fill)
        elif kind == "jar":
            draw.rectangle((x - 58, y - 115, x + 58, y - 80), "#999")
            draw.rounded_rectangle((x - 74, y - 85, x + 74, y + 95), 35, fill)
        else:
            draw.rectangle((x - 74, y - 130, x + 74, y + 130), fill)
        draw.rectangle((x - 64, y - 40, x + 64, y + 45), "white")
        draw.text((x, y - 15), brand, "black", ImageFont.load_default(28), "mm")
        draw.text((x, y + 22), amount, "black", ImageFont.load_default(24), "mm")
    return picture


def draw_data_set(folder: Path, sizes: dict[str, int], seed: int = 0) -> None:
    """Draws two coloured shapes in each picture, with captions that say which and where. `sizes` is by split."""
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for split, size in sizes.items():
        for index in range(size):
            picture, captions = _scene(rng)
            name = f"{split}-{index:04}.png"
            picture.save(folder / name)
            rows.append({"file_name": name, "captions": captions, "split": split})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def _scene(rng: random.Random) -> tuple[Image.Image, list[str]]:
    picture = Image.new("RGB", (_SIDE, _SIDE), (rng.randint(235, 255),) * 3)
    stacked, things = rng.random() < 0.5, rng.sample(_THINGS, 2)
    for (colour, shape), along in zip(things, (_SIDE // 4, 3 * _SIDE // 4), strict=True):
        place = (_SIDE // 2 + rng.randint(-3, 3), along + rng.randint(-2, 2))
        circle = (*(place if stacked else place[::-1]), rng.randint(11, 14))
        ImageDraw.Draw(picture).regular_polygon(circle, _CORNERS[shape], fill=_SHAPE_COLOURS[colour])
    first, second = (f"a {colour} {shape}" for colour, shape in things)
    relations = ("above", "on top of") if stacked else ("to the left of", "next to")
    return picture, [f"{first} {relation} {second}" for relation in relations]
