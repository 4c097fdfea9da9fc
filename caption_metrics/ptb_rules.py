"""The kinds of token that the reference tokenizer tells apart."""

import re
from collections.abc import Callable
from functools import cache

FUSED = {"cannot", "gimme", "gonna", "gotta", "lemme", "wanna"}
SEES_NEIGHBOURS = re.compile(r"<")


def is_ordinary(word: str) -> bool:
    return word.lower().rstrip(".,") not in FUSED


def shape_of(character: str, category: str) -> str:
    return "é" if not character.isascii() and category[0] in "LM" else character


@cache
def rules() -> list[tuple[re.Pattern[str], Callable[[str], str]]]:
    patterns = [r"(?i)(can)not", r"(?i)([a-z]+)n't", r"(?i)n't|'(?:[smd]|re|ve|ll)\b", r"\w+(?:[-/.]\w+)*", r"[&$%#]"]
    return [(re.compile(pattern), str) for pattern in patterns]
