"""What kind of text a data set's captions are, and what kind of inputs it has. The choice of a start goes by it."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import TypeVar

import regex
from datasets import Dataset, DatasetDict

from caption_metrics import score
from caption_metrics.tokenizers import TYPED_TOKEN, as_typed
from dataset_scripts.cache import is_folder_of_views
from dataset_scripts.schema import all_captions
from modeling_captioning import bundled
from modeling_captioning.media import MediaError, frame_files, is_clip
from modeling_captioning.words import split_words

_CAPTIONS_READ = 2000
_CAPTIONS_COMPARED = 60
_LEAST_KNOWN_SHARE = 0.45
_CODE = regex.compile(r"[\p{N}_#@|/()\[\]{}]|\p{Lu}{2}")
_INNER_CAPITAL = regex.compile(r"[\p{L},] \p{Lu}")
_CODED_SHARE = 0.3
_NEARLY_ALL = 0.9
_FORM_SHARE = 0.3
_OF_ANY_SENTENCE = regex.compile(r"(?i)[.!。]|an?|the|is|are|and|of|in|on|at|to|with")

Item = TypeVar("Item")

_FILES_TRIED = 20
_FEWEST_FRAMES = 8  # A folder of fewer pictures more likely holds views of one thing.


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


def must_be_spelt(captions: Sequence[str]) -> bool:
    """Whether they follow a form, hold codes, or mostly have a capital inside a sentence, as names and titles do."""
    with_names = sum(bool(_INNER_CAPITAL.search(caption)) for caption in captions)
    return 2 * with_names > len(captions) or holds_codes(captions) or follows_form(captions)


def repeat_each_other(captions: Sequence[str]) -> bool:
    """Whether most pairs of neighbouring words are in another caption too. A sample keeps the data's size out of it."""
    pairs = [set(pairwise(split_words(caption))) for caption in spread(captions, _CAPTIONS_COMPARED)]
    holders = Counter(chain(*pairs))
    return 2 * sum(count for count in holders.values() if count > 1) > holders.total()


def overlap_as_typed(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Each caption's ROUGE-L, with case and marks."""
    found = score(as_typed(captions), list(map(as_typed, references)), "rouge_l", tokenizer="whitespace", per_item=True)
    return found["per_item"]["rouge_l"]


def spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[place * len(items) // count] for place in range(count)]


def has_several_frames(rows: Dataset) -> bool:
    """Whether most inputs are clips, or sets of views."""
    return _holds_for_most(rows, _is_clip)


def has_ordered_frames(rows: Dataset) -> bool:
    return _holds_for_most(rows, lambda file: _is_clip(file) and not _is_set_of_views(file))


def _holds_for_most(rows: Dataset, holds: Callable[[str], bool]) -> bool:
    files = rows["file"][:]
    tried = files[:: 1 + len(files) // _FILES_TRIED]
    return 2 * sum(map(holds, tried)) > len(tried)


def _is_clip(file: str) -> bool:
    try:
        return is_clip(file)
    except MediaError:  # The plan lists all such files.
        return False


def _is_set_of_views(file: str) -> bool:
    return is_folder_of_views(file) or (Path(file).is_dir() and len(frame_files(Path(file))) < _FEWEST_FRAMES)


def is_foreign_data(data: DatasetDict) -> bool:
    parts = [data[split] for split in ("train", "uncaptioned") if split in data]  # A teacher may have written all.
    return bool(parts) and is_foreign_text([caption for rows in parts for caption in first_captions(rows)])
