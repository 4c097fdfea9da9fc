"""Draws the demo's pictures: two coloured shapes each, with captions that say which and where."""

import itertools
import json
import random
import shutil
from collections.abc import Iterable
from pathlib import Path

from PIL import Image, ImageDraw

SIZE = 64
_COLOURS = {"red": (220, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 220), "yellow": (235, 200, 30)}
_CORNERS = {"circle": 32, "square": 4, "triangle": 3}
_THINGS = list(itertools.product(_COLOURS, _CORNERS))


def draw_data_set(folder: Path, sizes: dict[str, int], seed: int = 0) -> None:
    """Writes an image folder with a metadata.jsonl. `sizes` gives the pictures in each split."""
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


def copy_pictures(files: Iterable[Path], folder: Path) -> None:
    """Replaces nothing, since the user has not named this folder."""
    folder.mkdir(exist_ok=True)
    for file in files:
        if not (folder / file.name).exists():
            shutil.copy(file, folder)


def _scene(rng: random.Random) -> tuple[Image.Image, list[str]]:
    picture = Image.new("RGB", (SIZE, SIZE), (rng.randint(235, 255),) * 3)
    stacked, things = rng.random() < 0.5, rng.sample(_THINGS, 2)
    for (colour, shape), along in zip(things, (SIZE // 4, 3 * SIZE // 4), strict=True):
        place = (SIZE // 2 + rng.randint(-3, 3), along + rng.randint(-2, 2))
        circle = (*(place if stacked else place[::-1]), rng.randint(11, 14))
        ImageDraw.Draw(picture).regular_polygon(circle, _CORNERS[shape], fill=_COLOURS[colour])
    first, second = (f"a {colour} {shape}" for colour, shape in things)
    relations = ("above", "on top of") if stacked else ("to the left of", "next to")
    return picture, [f"{first} {relation} {second}" for relation in relations]
