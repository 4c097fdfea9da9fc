"""Gold sentences, with their capitals, punctuation and `~`, as the words of a caption."""

from collections.abc import Callable, Sequence

from dataset_scripts.supertags.parses import Parse
from modeling_captioning.words import split_words

_FUNCTION_WORDS = {"of", "the", "and", "a", "in", "on", "for", "to", "'s"}


def as_caption(sentence: Parse) -> Parse:
    """Drops punctuation, and gives the tag of a token of several words to the last of them.

    The words before it modify it (`bus~stop||N` gives N/N, N), or are masked where that is not certain.
    """
    caption = []
    for token, tag in sentence:
        if words := split_words(token):
            is_compound = tag in ("N", "N/PP", "N/N") and _FUNCTION_WORDS.isdisjoint(words)
            modifier = "N/N" if is_compound else "PP/PP" if tag == "PP/NP" else ""
            caption += [(word, modifier) for word in words[:-1]] + [(words[-1], tag)]
    return caption


def score_tagger(tag: Callable[[list[list[str]]], list[list[str]]], gold: Sequence[Parse]) -> dict[str, float]:
    """Accuracy in percent over the gold tokens that hold a letter or a digit, each judged at its last word."""
    predictions = tag([[word for word, _ in as_caption(sentence)] for sentence in gold])
    correct = tokens = 0
    for sentence, predicted in zip(gold, predictions, strict=True):
        position = 0
        for token, expected in sentence:
            width = len(split_words(token))
            position += width
            if width and expected:
                tokens += 1
                correct += predicted[position - 1] == expected
    return {"accuracy": 100 * correct / max(tokens, 1), "tokens": tokens}
