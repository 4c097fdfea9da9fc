"""Find and replace across all captions of a review, and taking that back."""

import re
import time
from collections.abc import Iterator
from typing import Annotated

import xxhash
from pydantic import BaseModel, Field

from captioner.web.review_answers import Answers, Caption, Change
from dataset_scripts.readers.caption_log import Entry
from dataset_scripts.tables.table import checked_caption


class Replacement(BaseModel):
    find: Annotated[str, Field(min_length=1, max_length=1000)]
    replace: Annotated[str, Field(max_length=1000)]
    match_case: bool = True
    whole_words: bool = True

    def pattern(self) -> re.Pattern[str]:
        opening = r"(?<!\w)" * bool(self.whole_words and re.match(r"\w", self.find))
        closing = r"(?!\w)" * bool(self.whole_words and re.search(r"\w\Z", self.find))
        return re.compile(opening + re.escape(self.find) + closing, 0 if self.match_case else re.IGNORECASE)


def changes_of(answers: Answers, asked: Replacement) -> Iterator[Change]:
    """A model's caption stays a model's. The log keeps the old captions, so undoing outlives the server."""
    pattern, moment = asked.pattern(), time.time_ns() // 1000

    def replaced(text: str) -> str:
        new = pattern.sub(lambda _: asked.replace, text)
        return (
            text if new == text else checked_caption(new.strip() if asked.replace else re.sub(" +", " ", new).strip())
        )

    for index in range(len(answers.items)):
        revision, old = answers.revision(index), answers.captions(index)
        if (new := [Caption(replaced(text), by_model) for text, by_model in old]) != old:
            known = answers.origins(index)
            origins = known | {now: known.get(then, then) for (then, _), (now, _) in zip(old, new, strict=True)}
            unchecked = not answers.is_checked(index)
            notes = {"replaced_at": moment, "before": old, "origins": origins, "unchecked": unchecked}
            yield Change(index, revision, [caption for caption in new if caption.text], notes)


def digest_of(changes: list[Change]) -> str:
    return xxhash.xxh3_64_hexdigest(repr([(one.item, one.revision, one.captions) for one in changes]).encode())


def last_replaced(answers: Answers) -> tuple[dict[int, Entry], int]:
    """The entries of the last replacement that nobody has changed since, and how many others it had."""
    entries = answers.entries
    last = max((entry["replaced_at"] for entry in entries.values() if "replaced_at" in entry), default=0)
    replaced = {index: entry for index, entry in entries.items() if entry.get("replaced_at") == last}
    undoable = {index: entry for index, entry in replaced.items() if "before" in entry}
    return undoable, len(replaced) - len(undoable)


def undo(answers: Answers) -> dict[str, int]:
    undoable, kept = last_replaced(answers)
    if not undoable:
        raise ValueError("There is nothing to undo. Only the last replacement can be undone, and only once.")
    changes = [
        Change(index, one["revision"], list(map(Caption._make, one["before"])), {"unchecked": one.get("unchecked")})
        for index, one in undoable.items()
    ]
    answers.save_all(changes)
    return {"count": len(changes), "kept": kept}
