"""Finds each caption's parse by its words, so that no failure or skipped line can shift a tag."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

from dataset_scripts.supertags.parses import Parse
from modeling_captioning.words import split_words


class ParseIndex:
    """Parses by their letters and digits alone, as tokenizers differ in case, punctuation and where they cut."""

    def __init__(self, parses: Iterable[Parse]) -> None:
        self._parses: dict[str, list[Parse]] = {}
        for parse in parses:
            if letters := "".join(_letters(token) for token, _ in parse):
                self._parses.setdefault(letters, []).append(parse)

    def tags(self, words: Sequence[str]) -> list[str]:
        """The tags of the parse that covers most of the words, the first such in the file; "" for the other words."""
        spans = _spans(words)
        candidates = []
        for parse in self._parses.get("".join(map(_letters, words)), []):
            # A word takes a tag only from a token with exactly its letters: "t - shirt" has none for "t-shirt".
            tag_at = dict(zip(_spans([token for token, _ in parse]), (tag for _, tag in parse), strict=True))
            candidates.append([tag_at.get(span, "") for span in spans])
        return min(candidates, key=lambda tags: tags.count(""), default=[""] * len(words))


def _spans(tokens: Sequence[str]) -> list[tuple[int, int]]:
    sizes = [len(_letters(token)) for token in tokens]
    return list(zip(accumulate(sizes), sizes, strict=True))


@lru_cache(maxsize=2**17)
def _letters(token: str) -> str:
    return "".join(character for word in split_words(token) for character in word if character.isalnum())
