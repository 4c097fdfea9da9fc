"""Writes a data set's captions for a parser to read, or with their tags."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dataset_scripts.supertags.parses import TAG_FILE_FORMAT, TAG_FILE_VERSION
from modeling_captioning.words import split_words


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
