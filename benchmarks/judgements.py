"""How well image_match and CIDEr-D agree with Flickr8k's crowd judgements, by Kendall's tau ×100. Prints JSON.

    python benchmarks/judgements.py CrowdFlowerAnnotations.txt FLICKR8K

It uses every second photo by name; the others chose the method. Pairs of a photo and one of its own captions are left
out, since those are CIDEr-D's references.
"""

import json
import sys
from pathlib import Path

import numpy as np

import captioner


def kendall(scores: np.ndarray, ratings: np.ndarray) -> dict[str, float]:
    levels = [np.sort(scores[ratings == level]) for level in np.unique(ratings)]
    balance = sum(
        int((np.searchsorted(low, high) - (len(low) - np.searchsorted(low, high, "right"))).sum())
        for place, low in enumerate(levels)
        for high in levels[place + 1 :]
    )
    count = len(scores)
    untied = [(count**2 - (np.unique(own, return_counts=True)[1] ** 2).sum()) / 2 for own in (scores, ratings)]
    tau_c = 2 * balance / (count**2 * (len(levels) - 1) / len(levels))
    return {"tau_b": round(100 * balance / np.sqrt(np.prod(untied)), 1), "tau_c": round(100 * tau_c, 1)}


def main(judgements: Path, flickr: Path) -> None:
    texts = dict(line.split("\t") for line in (flickr / "Flickr8k.token.txt").read_text(encoding="utf-8").splitlines())
    rows = [line.split("\t")[:3] for line in judgements.read_text(encoding="utf-8").splitlines()]
    held_out = set(sorted({photo for photo, _, _ in rows})[1::2])
    photos, names, shares = zip(*(row for row in rows if row[0] in held_out and row[0] not in row[1]), strict=True)
    captions, references = [texts[name] for name in names], [[texts[f"{own}#{n}"] for n in range(5)] for own in photos]
    scores = {
        "image_match": captioner.image_match([flickr / "images" / photo for photo in photos], captions),
        "cider_d": captioner.score(captions, references, "cider_d", per_item=True)["per_item"]["cider_d"],
    }
    figures = {name: kendall(np.array(own), np.array(shares, float)) for name, own in scores.items()}
    print(json.dumps({"pairs": len(photos), **figures}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
