"""Gives captions their tags, and counts what was left masked."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from dataset_scripts.supertags.alignment import ParseIndex
from dataset_scripts.supertags.bundled_tagger import Words, tag_with_cache, weights_fingerprint
from dataset_scripts.supertags.parses import read_parses
from modeling_captioning.words import split_words

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

_LEAST_MATCHED_SHARE = 0.5


def add_supertags(dataset: "Dataset", tag_file: str | Path | None = None) -> tuple["Dataset", dict[str, Any]]:
    """Adds a column `tags`: for each caption, a tag for each word of `split_words(caption)`, or "" for none.

    The tags come from `tag_file`, which may cover more captions in any order, or else from the bundled tagger.
    Also returns their source and the counts of tagged and masked captions and words, for a run's record.
    """
    from datasets import List, Value

    from dataset_scripts.selection import with_column

    rows = dataset.with_format(None).select_columns("captions")[:]["captions"]
    tags, record = tag_captions([caption for row in rows for caption in row or []], tag_file)
    remaining = iter(tags)
    column = [[next(remaining) for _ in row or []] for row in rows]
    return with_column(dataset, "tags", column, List(List(Value("string")))), record


def tag_captions(captions: Sequence[str], tag_file: str | Path | None = None) -> tuple[list[list[str]], dict[str, Any]]:
    sentences = [tuple(map(sys.intern, split_words(caption))) for caption in captions]
    distinct = list(filter(None, dict.fromkeys(sentences)))
    if tag_file is None:
        tagged, record = tag_with_cache(distinct), {"source": "bundled tagger", "fingerprint": weights_fingerprint()}
        cause = "the bundled tagger reads only English"
    else:
        path = Path(tag_file).expanduser()
        tagged, record = _tags_from_file(path, distinct)
        _refuse_mismatch(path, [words for words in sentences if words], tagged)
        cause = f"{path} has no parse with their words"

    tags = [list(tagged.get(words, [])) for words in sentences]
    captions_tagged, words_masked = sum(map(any, tags)), sum(own.count("") for own in tags)
    if unparsed := [words for words, own in zip(sentences, tags, strict=True) if words and not any(own)]:
        logger.warning(
            f"{len(unparsed):,} of {len(tags):,} captions get no supertags, such as {_quoted(unparsed[0])}: {cause}."
        )
    return tags, record | {
        "captions_tagged": captions_tagged,
        "captions_masked": len(tags) - captions_tagged,
        "words_tagged": sum(map(len, tags)) - words_masked,
        "words_masked": words_masked,
    }


def _tags_from_file(path: Path, sentences: Sequence[Words]) -> tuple[dict[Words, list[str]], dict[str, Any]]:
    parsed = read_parses(path)
    index = ParseIndex(parsed.parses)
    return {words: index.tags(words) for words in sentences}, {
        "source": "tag file",
        "file": path.name,
        "format": parsed.format,
        "fingerprint": xxhash.xxh3_64_hexdigest(path.read_bytes()),
        "failed_parses": sum(not any(tag for _, tag in parse) for parse in parsed.parses),
    }


def _refuse_mismatch(path: Path, sentences: Sequence[Words], tagged: dict[Words, list[str]]) -> None:
    missing = [words for words in sentences if not any(tagged[words])]
    matched = len(sentences) - len(missing)
    if matched < _LEAST_MATCHED_SHARE * len(sentences):
        raise ValueError(
            f"The tag file {path} does not match these captions: it has tags for {matched:,} of {len(sentences):,}, "
            f"and at least half are needed. It has none for {_quoted(missing[0])}, for example. Parse the lines that "
            "`captioner supertag --data D --write-sentences FILE` writes, or leave it out to use the bundled tagger."
        )


def _quoted(words: Words) -> str:
    return repr(" ".join(words[:20])[:200])
