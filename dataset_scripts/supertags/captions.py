"""Gives captions their tags, from a parser's output or the bundled tagger, and writes them to a tag file."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from caption_common.progress import progress_bar
from dataset_scripts.cache import Memory
from dataset_scripts.schema import with_column
from dataset_scripts.supertags.parses import TAG_FILE_FORMAT, TAG_FILE_VERSION, ParseIndex, read_parses
from modeling_captioning.words import split_words

if TYPE_CHECKING:
    from datasets import Dataset

    from dataset_scripts.supertags.tagger import Supertagger

logger = logging.getLogger(__name__)

_LEAST_MATCHED_SHARE = 0.5

WEIGHTS = Path(__file__).parent / "bundled" / "tagger.safetensors"
_CACHE_VERSION = 1  # Raise it when the same weights would give other tags.
_CHUNK = 8192

Words = tuple[str, ...]


def add_supertags(dataset: "Dataset", tag_file: str | Path | None = None) -> tuple["Dataset", dict[str, Any]]:
    """Adds a column `tags`: for each caption, a tag for each word of `split_words(caption)`, or "" for none.

    The tags come from `tag_file`, which may cover more captions in any order, or else from the bundled tagger.
    Also returns their source and the counts of tagged and masked captions and words, for a run's record.

    Example:
        >>> rows, record = add_supertags(load_captions("flickr8k", split="train"))
    """
    from datasets import List, Value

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


@cache
def load_tagger() -> "Supertagger":
    from dataset_scripts.supertags.tagger import Supertagger  # Cached tags need no model.

    return Supertagger.load(WEIGHTS)


def weights_fingerprint() -> str:
    return xxhash.xxh3_64_hexdigest(WEIGHTS.read_bytes())


def tag_with_cache(sentences: Sequence[Words]) -> dict[Words, list[str]]:
    """The bundled tagger's tags, which are remembered on disk for each caption."""
    with Memory(f"supertags-{_CACHE_VERSION}-{weights_fingerprint()}") as memory:
        known = {words: memory.recall(" ".join(words), "") for words in sentences}
        tagged = {words: tags.split(" ") for words, tags in known.items() if tags is not None}
        missing = sorted((words for words in sentences if words not in tagged), key=len)  # Like lengths fill a batch.
        with progress_bar(total=len(missing), desc="Supertagging", unit="caption", delay=2, disable=None) as progress:
            for start in range(0, len(missing), _CHUNK):
                tagger, chunk = load_tagger(), missing[start : start + _CHUNK]
                readable = list(filter(tagger.can_read, chunk))
                tagged.update(zip(readable, tagger.tag(readable), strict=True))
                for words in chunk:
                    tags = tagged.setdefault(words, [""] * len(words))
                    memory.remember(" ".join(words), "", " ".join(tags))
                progress.update(len(chunk))
    return tagged


def sentence_lines(captions: Iterable[str]) -> list[str]:
    """Each distinct caption once, as our words. None is empty or starts with `#`, which parsers would skip."""
    return list(filter(None, dict.fromkeys(" ".join(split_words(caption)) for caption in captions)))


def tag_file_lines(
    captions: Sequence[Mapping[str, str]], tags: Sequence[list[str]], record: Mapping[str, Any]
) -> Iterator[str]:
    """JSON Lines: a header with the record, then each caption's fields, words and tags."""
    yield json.dumps({"format": TAG_FILE_FORMAT, "version": TAG_FILE_VERSION, **record})
    for fields, own in zip(captions, tags, strict=True):
        yield json.dumps({**fields, "words": split_words(fields["caption"]), "tags": own})
