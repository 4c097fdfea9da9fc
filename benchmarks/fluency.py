"""The share of captions in which every run of three words also occurs in a corpus.

    python benchmarks/fluency.py CORPUS.json PREDICTIONS.jsonl...

CORPUS.json maps ids to lists of captions. The predictions are from `captioner evaluate --write-predictions`.
"""

import json
import sys
from pathlib import Path

from modeling_captioning.words import split_words


def trigrams(caption: str) -> set[tuple[str, ...]]:
    words = split_words(caption)
    return set(zip(words, words[1:], words[2:], strict=False))


def main(corpus: Path, *predictions: Path) -> None:
    known = {run for own in json.loads(corpus.read_bytes()).values() for caption in own for run in trigrams(caption)}
    for file in predictions:
        captions = [json.loads(line)["caption"] for line in file.read_text(encoding="utf-8").splitlines()]
        print(f"{file}\t{100 * sum(trigrams(caption) <= known for caption in captions) / len(captions):.1f}%")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
