"""What kind of text a data set's captions are. The choice of a start goes by it."""

from collections import Counter
from collections.abc import Sequence
from statistics import mean
from typing import TypeVar

import regex
from datasets import Dataset

from caption_metrics import DocumentFrequencies, score
from caption_metrics.tokenizers import MAX_CAPTION_LENGTH, TYPED_TOKEN, as_typed
from dataset_scripts.model_captions import all_captions
from modeling_captioning import bundled
from modeling_captioning.words import split_words

_CAPTIONS_READ = 2000
_CAPTIONS_COMPARED = 60
_LEAST_KNOWN_SHARE = 0.45
_CODE = regex.compile(r"[\p{N}_#@|/()\[\]{}]|\p{Lu}{2}")
_CODED_SHARE = 0.3
_NEARLY_ALL = 0.9
_FORM_SHARE = 0.3
_OF_ANY_SENTENCE = regex.compile(r"(?i)[.!。]|an?|the|is|are|and|of|in|on|at|to|with")

Item = TypeVar("Item")


def first_captions(rows: Dataset) -> list[str]:
    """One caption of each input, from all over the data."""
    return spread([captions[0] for captions in all_captions(rows) if captions], _CAPTIONS_READ)


def is_foreign_text(captions: Sequence[str]) -> bool:
    """Whether it is prose of which the bundled model, which is English, lacks most of the words."""
    captions, known = spread(captions, _CAPTIONS_READ), bundled.bundled_words()
    words = [word for caption in captions for word in split_words(caption)]
    return sum(word in known for word in words) < _LEAST_KNOWN_SHARE * len(words) and not holds_codes(captions)


def holds_codes(captions: Sequence[str]) -> bool:
    """Whether many hold numbers, brands in capitals, tags or brackets: text that is read or spelt, and not chosen."""
    return sum(bool(_CODE.search(caption)) for caption in captions) > _CODED_SHARE * len(captions)


def follows_form(captions: Sequence[str]) -> bool:
    """Whether much of a caption is words and marks that nearly all captions have, at the same count."""
    counted = [Counter(TYPED_TOKEN.findall(caption)) for caption in spread(captions, _CAPTIONS_READ)]
    holders = Counter((token, nth) for counts in counted for token in counts for nth in range(counts[token]))
    shared = {place: count for place, count in holders.items() if count >= _NEARLY_ALL * len(counted)}
    # Short sentences share "A", "the" and their full stop, and perhaps their subject, without being a form.
    telling = [token for token, _ in shared if not _OF_ANY_SENTENCE.fullmatch(token)]
    return len(counted) > 1 and len(telling) > 1 and sum(shared.values()) >= _FORM_SHARE * holders.total()


def likeness_to_nearest(captions: Sequence[str]) -> float:
    """The mean CIDEr-D of each caption against the one most like it, in a sample."""
    sample = [caption[:MAX_CAPTION_LENGTH] for caption in spread(captions, _CAPTIONS_COMPARED)]
    if (count := len(sample)) < 2:
        return 0.0
    frequencies = DocumentFrequencies.from_references([[caption] for caption in sample], "words")
    captions = [caption for caption in sample for _ in sample[1:]]
    others = [[other] for row in range(count) for other in sample[:row] + sample[row + 1 :]]
    found = score(captions, others, "cider_d", document_frequencies=frequencies, per_item=True)
    scores = found["per_item"]["cider_d"]
    return mean(max(scores[start : start + count - 1]) for start in range(0, len(scores), count - 1))


def overlap_as_typed(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Each caption's ROUGE-L, with case and marks."""
    found = score(as_typed(captions), list(map(as_typed, references)), "rouge_l", tokenizer="whitespace", per_item=True)
    return found["per_item"]["rouge_l"]


def spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[place * len(items) // count] for place in range(count)]
