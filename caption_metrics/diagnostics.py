"""What scores hide: short, repeated, copied and unfinished captions."""

from collections.abc import Sequence

from caption_metrics.inputs import as_list
from caption_metrics.tokenizers import split_captions

# English words that all but never end a caption. Particles ("lying down", "a hat on", "passing by") often do.
_DANGLING = frozenset("a an the and or but of with at to from into onto for their its while is are".split())  # noqa: SIM905


def diagnose(
    captions: Sequence[str], training_captions: Sequence[str | Sequence[str]] | None = None, tokenizer: str = "ptb"
) -> dict[str, float]:
    """`mean_length` in tokens, and the percentages of captions that are `distinct`, `dangling` and `copied`.

    Captions are compared by their tokens. `copied` needs `training_captions`, flat or by item, and reads them all.
    """
    tokenized = list(map(tuple, split_captions(as_list(captions, "captions"), tokenizer, independent=True)))
    size, distinct = max(1, len(tokenized)), set(tokenized)
    result = {
        "mean_length": sum(map(len, tokenized)) / size,
        "distinct": 100 * len(distinct) / size,
        "dangling": 100 * sum(tokens[-1].lower() in _DANGLING for tokens in tokenized if tokens) / size,
    }
    if training_captions is not None:
        groups = as_list(training_captions, "training_captions")
        training = [text for group in groups for text in ([group] if isinstance(group, str) else group)]
        copied = distinct.intersection(map(tuple, split_captions(training, tokenizer, independent=True)))
        result["copied"] = 100 * sum(tokens in copied for tokens in tokenized) / size
    return result
