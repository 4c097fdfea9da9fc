"""Builds a tokenizer from training captions."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from .processing_captioning import length_limit
from .words import (
    ENDS_SENTENCE,
    POSSESSIVE,
    UNSPACED,
    WORD,
    Style,
    in_case,
    split_words,
    taken_apart,
    word_normalizer,
    word_splitter,
)

logger = logging.getLogger(__name__)

SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"}
_USUAL_MIN_COUNT, _TOLERABLE_UNKNOWN_SHARE = 5, 0.03
_SUBWORD_LIMIT = 8000
_SHARE_WITH_USUAL_ENDING = 0.8
LONGEST_CAPTION = 1024  # tokens

_CASES = ("lower", "upper", "title")
# Brackets and quotes are left out: they come in pairs, and a caption might have only one of their two places.
_MARKS = re.compile(r" ?[,.;:!?%，。、；：！？।،]{1,3} ?")
_CAPTIONS_READ = 20000


def build_tokenizer(captions: Sequence[str], kind: str, min_count: int | None) -> PreTrainedTokenizerFast:
    if min_count is not None and min_count < 1:
        raise ValueError(f"min_count is {min_count}, but it must be 1 or more.")
    if kind == "word":
        backend = _word_tokenizer(captions, min_count)
    elif kind == "subword":
        backend = _subword_tokenizer(captions, min_count or 2)
    else:
        raise ValueError(f"There is no tokenizer {kind!r}. Choose 'word' or 'subword'.")
    return _wrapped(backend)


def tokenizer_without_words() -> PreTrainedTokenizerFast:
    """For a captioner that only computes features."""
    return _wrapped(_word_level([*SPECIAL_TOKENS.values()], turkish=False))


def with_new_words(tokenizer: PreTrainedTokenizerFast, words: Sequence[str], turkish: bool) -> PreTrainedTokenizerFast:
    """A word tokenizer in which the known words keep their ids."""
    return _wrapped(_word_level([*tokens_of(tokenizer), *words], turkish))


def typed_tokenizer(tokens: Sequence[str], ending: str = "") -> PreTrainedTokenizerFast:
    """Writes text back as it was typed, in as few `tokens` as it can. Those begin with the special ones.

    The end token stands for the `ending`, which so can neither be forgotten nor come twice.
    """
    backend = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], tokens.index(SPECIAL_TOKENS["unk_token"])))
    without_ending = [normalizers.Strip(), normalizers.Replace(Regex(rf"(?<=.){re.escape(ending)}\z"), "")]
    with_ending = [decoders.Replace(Regex(r"(?<=[^.!?。！？])\z"), ending)]
    backend.normalizer = normalizers.Sequence([*(without_ending if ending else []), typed_normalizer()])
    backend.pre_tokenizer = typed_splitter()
    backend.decoder = decoders.Sequence(
        [decoders.Fuse(), decoders.Strip(" ", left=1), *(with_ending if ending else [])]
    )
    return _wrapped(backend)


def usual_ending(captions: Sequence[str]) -> str:
    """The mark that closes nearly all of the captions, with any space before it."""
    endings = Counter(
        found[0] if (found := re.search(r"(?<=[^.!?。！？ ]) ?[.!。]\Z", text.strip())) else "" for text in captions
    )
    ending, count = endings.most_common(1)[0]
    return ending if count >= _SHARE_WITH_USUAL_ENDING * len(captions) else ""


def tokens_of(tokenizer: PreTrainedTokenizerFast) -> list[str]:
    ids = tokenizer.get_vocab()
    return sorted(ids, key=ids.__getitem__)


def _wrapped(backend: Tokenizer) -> PreTrainedTokenizerFast:
    # A caption that holds "<eos>" holds five characters of text.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, split_special_tokens=True, clean_up_tokenization_spaces=False, **SPECIAL_TOKENS
    )


def _word_tokenizer(captions: Sequence[str], min_count: int | None) -> Tokenizer:
    words, min_count = frequent_words(captions, min_count)
    if not words:
        raise ValueError(f"No word occurs {min_count} times or more in the training captions. Lower min_count.")
    logger.info("Vocabulary: %d words, with a minimum count of %d.", len(words), min_count)
    if turkish := is_turkish(captions):
        logger.info("The captions look Turkish or Azerbaijani, so the lower case of I is ı.")
    return _word_level([*SPECIAL_TOKENS.values(), *words], turkish)


def frequent_words(captions: Sequence[str], min_count: int | None) -> tuple[list[str], int]:
    """The words to learn, most frequent first, and the count that they needed."""
    turkish = is_turkish(captions)
    return frequent(Counter(word for caption in captions for word in split_words(caption, turkish)), min_count)


def frequent(counts: Counter[str], min_count: int | None) -> tuple[list[str], int]:
    least = min_count or _min_count_for(counts)
    return sorted((word for word, count in counts.items() if count >= least), key=lambda w: (-counts[w], w)), least


def _word_level(tokens: list[str], turkish: bool) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=SPECIAL_TOKENS["unk_token"]))
    backend.normalizer = word_normalizer(turkish)
    backend.pre_tokenizer, backend.decoder = word_splitter(), word_joiner()
    return backend


def _min_count_for(counts: Counter[str]) -> int:
    """The usual cut-off, or a lower one where that would lose too much of a small data set."""
    for min_count in range(_USUAL_MIN_COUNT, 1, -1):
        if sum(count for count in counts.values() if count < min_count) <= _TOLERABLE_UNKNOWN_SHARE * counts.total():
            return min_count
    return 1


def _subword_tokenizer(captions: Sequence[str], min_count: int) -> Tokenizer:
    """Byte-level BPE, which can write any text back as it was typed."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Strip()])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    trainer = trainers.BpeTrainer(
        vocab_size=_SUBWORD_LIMIT,
        min_frequency=min_count,
        special_tokens=list(SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(captions, trainer)
    logger.info("Vocabulary: %d subwords.", backend.get_vocab_size() - len(SPECIAL_TOKENS))
    return backend


def whole_length(lengths: Sequence[int]) -> int:
    """A limit that keeps every caption whole, unless it is longer than a page."""
    return max(length_limit(lengths), min(max(lengths), LONGEST_CAPTION))


def learn_style(captions: Sequence[str]) -> Style:
    """What most captions do: how they begin and end, how they spell each word, and what they put between words."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    gaps: dict[str, Counter[str]] = defaultdict(Counter)
    capitals: Counter[bool] = Counter()
    endings: Counter[str] = Counter()
    turkish = is_turkish(captions)
    for caption in captions[:: 1 + len(captions) // _CAPTIONS_READ]:
        words, typed, after = taken_apart(caption, turkish)
        for place, word in enumerate(words):
            begins_sentence = place == 0 or ENDS_SENTENCE.search(after[place - 1])
            if begins_sentence:
                capitals[typed[place][0].isupper()] += 1
            if not (begins_sentence and typed[place] == in_case(word, "title", turkish)):
                spellings[word][typed[place]] += 1
            mark = after[place] if _MARKS.fullmatch(after[place]) else ""
            if place == len(words) - 1:
                endings[mark.rstrip()] += 1
            else:
                gaps[word][mark] += 1
                gaps[f"{word} {words[place + 1]}"][mark] += 1

    usual = {word: _most(counts) for word, counts in spellings.items()}
    case = max(_CASES, key=lambda name: sum(in_case(word, name, turkish) == typed for word, typed in usual.items()))
    # One sight of a word says too little of what follows it, but one sight of a pair will do.
    marks = {word: _most(counts) for word, counts in gaps.items() if " " not in word and counts.total() > 1}
    pairs = {pair: _most(counts) for pair, counts in gaps.items() if " " in pair}
    return {
        "case": case,
        "turkish": turkish,
        "capital": bool(capitals and _most(capitals)),
        "ending": _most(endings) if endings else "",
        "spellings": {word: typed for word, typed in usual.items() if typed != in_case(word, case, turkish)},
        "marks": {word: mark for word, mark in marks.items() if mark}
        | {pair: mark for pair, mark in pairs.items() if mark != marks.get(pair.split()[0], "")},
    }


def _most(counts: Counter) -> Any:
    return counts.most_common(1)[0][0]


def is_turkish(captions: Sequence[str]) -> bool:
    """Or Azerbaijani. In both, the lower case of I is ı."""
    return sum("ı" in caption or "ğ" in caption for caption in captions) > len(captions) / 3


def word_joiner() -> decoders.Decoder:
    """Puts a space between words, except where the language writes none."""
    unwanted_space = rf"\A |(?<=[{UNSPACED}]) (?=[{UNSPACED}])| (?={POSSESSIVE})"
    spaces = decoders.WordPiece(prefix="\0", cleanup=False)
    return decoders.Sequence([spaces, decoders.Fuse(), decoders.Replace(Regex(unwanted_space), "")])


def typed_normalizer() -> normalizers.Normalizer:
    """Puts a space before the first word too, in scripts that have spaces."""
    unwanted_space = normalizers.Replace(Regex(rf"\A (?=[{UNSPACED}])"), "")
    return normalizers.Sequence([normalizers.NFC(), normalizers.Strip(), normalizers.Prepend(" "), unwanted_space])


def typed_splitter() -> pre_tokenizers.PreTokenizer:
    """Words and marks, each with the space before it. Nothing is dropped."""
    return pre_tokenizers.Split(Regex(rf"(?: (?![{UNSPACED}]))?(?:{WORD}|\S)|\s"), behavior="isolated")


_TYPED_NORMALIZER, _TYPED_SPLITTER = typed_normalizer(), typed_splitter()


def split_typed(caption: str) -> list[str]:
    """ "A dog (wet)." gives " A", " dog", " (", "wet", ")", "."."""
    return [piece for piece, _ in _TYPED_SPLITTER.pre_tokenize_str(_TYPED_NORMALIZER.normalize_str(caption))]


def is_unspaced(word: str) -> bool:
    return not _TYPED_NORMALIZER.normalize_str(word).startswith(" ")
