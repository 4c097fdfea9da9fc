"""What scores hide: short, repeated, copied and unfinished captions."""

import unicodedata
from collections.abc import Sequence

from caption_metrics.inputs import as_list
from caption_metrics.tokenizers import resolve_tokenizer, split_captions

# English words that all but never end a caption. Particles ("lying down", "a hat on", "passing by") often do.
DANGLING = frozenset("a an the and or but of with at to from into onto for their its while is are".split())  # noqa: SIM905


def exact_share(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The percentage of captions that equal one of their references, character for character."""
    pairs = zip(captions, references, strict=True)
    return 100 * sum(_as_shown(text) in map(_as_shown, group) for text, group in pairs) / max(1, len(captions))


def _as_shown(caption: str) -> str:
    return unicodedata.normalize("NFC", caption).strip()


def diagnose(
    captions: Sequence[str], training_captions: Sequence[str | Sequence[str]] | None = None, tokenizer: str = "auto"
) -> dict[str, float]:
    """`mean_length` in tokens, and the percentages of captions that are `distinct`, `dangling` and `copied`.

    Captions are compared by their tokens. `copied` needs `training_captions`, flat or by item, and reads them all.
    """
    captions = as_list(captions, "captions")
    groups = [] if training_captions is None else as_list(training_captions, "training_captions")
    training = [text for group in groups for text in ([group] if isinstance(group, str) else group)]
    tokenizer = resolve_tokenizer(tokenizer, training or captions)
    tokenized = list(map(tuple, split_captions(captions, tokenizer, independent=True)))
    size, distinct = max(1, len(tokenized)), set(tokenized)
    result = {
        "mean_length": sum(map(len, tokenized)) / size,
        "distinct": 100 * len(distinct) / size,
        "dangling": 100 * sum(tokens[-1].lower() in DANGLING for tokens in tokenized if tokens) / size,
    }
    if training_captions is not None:
        copied = distinct.intersection(map(tuple, split_captions(training, tokenizer, independent=True)))
        result["copied"] = 100 * sum(tokens in copied for tokens in tokenized) / size
    return result
