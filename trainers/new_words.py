"""Gives a word-level model the words of new captions. Each starts from the known words that mean the same."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from dataset_scripts.word_vectors import word_vectors
from modeling_captioning.model_folder import BRIDGE_NAME, NGRAMS_NAME
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.vocabulary import (
    SPECIAL_TOKENS,
    frequent,
    frequent_words,
    is_turkish,
    is_unspaced,
    learn_style,
    split_typed,
    tokens_of,
    typed_tokenizer,
    usual_ending,
    with_new_words,
)
from modeling_captioning.words import spelling_of, split_words
from trainers.text_bridge import TextBridge, bridge_of

logger = logging.getLogger(__name__)

_NEIGHBOURS = 8
_SHARPNESS = 20.0
# Until it is trained, a new word must not push out the known words that it is like.
_NEW_WORD_HANDICAP = 3.0
# The output layer's cost grows with it. Rarer words are spelt from these and from single characters.
_MOST_TYPED_TOKENS = 20000

Groups = Sequence[Sequence[str]]


class TokenRows(NamedTuple):
    """The weights of a vocabulary's tokens, and where each lies in the text tower."""

    weights: dict[str, Tensor]
    bridge: TextBridge | None


def learn_new_words(model: Captioner, backbone: str, groups: Groups, min_count: int | None) -> None:
    """Words are counted in each group of captions apart, so that many sentences do not drown a few captions' terms."""
    processor, bridge = model.processor, bridge_of(model)
    known = processor.tokenizer.get_vocab()
    wanted = dict.fromkeys(word for captions in groups for word in frequent_words(captions, min_count)[0])
    if words := [word for word in wanted if word not in known]:
        logger.info("Adding %d words to the model's %d, such as %s.", len(words), len(known), ", ".join(words[:5]))
        rows = _with_blends(_rows_of(model, bridge), words, backbone)
        _install(model, with_new_words(processor.tokenizer, words, is_turkish(groups[0])), rows)


def learn_typed_words(
    model: Captioner, backbone: str, groups: Groups, min_count: int | None, keep_others: bool
) -> None:
    """The vocabulary comes to hold words and marks as they were typed. `keep_others` keeps those the captions lack."""
    processor, bridge = model.processor, bridge_of(model)
    known, turkish, kind = tokens_of(processor.tokenizer), is_turkish(groups[0]), processor.vocabulary_kind
    if kind != "typed":
        style = processor.style or learn_style(groups[0])
        known = [token if token in SPECIAL_TOKENS.values() else _spaced(spelling_of(token, style)) for token in known]
    counts = [Counter(token for caption in captions for token in split_typed(caption)) for captions in groups]
    wanted = [token for group in counts for token in frequent(group, min_count or 1)[0][:_MOST_TYPED_TOKENS]]
    wanted += sorted({" ", *(character for group in counts for token in group for character in token)})

    def word_in(token: str) -> str:
        return "".join(split_words(token, turkish))

    # "Dog" starts as "dog". A mark, or a word too rare to be worth the text tower's time, starts as the mean word.
    first_text = len(SPECIAL_TOKENS)
    row_of_word = {word_in(token): row for row, token in reversed(list(enumerate(known))) if row >= first_text}
    row_of_word.pop("", None)
    usual = dict.fromkeys(word_in(token) for group in counts for token in frequent(group, min_count)[0])
    if words := [word for word in usual if word and word not in row_of_word]:
        logger.info("Adding %d words, such as %s.", len(words), ", ".join(words[:5]))
    row_of_word |= {word: len(known) + place for place, word in enumerate(words)}
    rows = _with_mean_word(_with_blends(_rows_of(model, bridge), words, backbone, is_new_language=not keep_others))

    row_of_token = {token: row for row, token in reversed(list(enumerate(known)))}
    tokens = list(dict.fromkeys([*(known if keep_others else known[:first_text]), *wanted]))
    sources = [row_of_token.get(token, row_of_word.get(word_in(token), -1)) for token in tokens]
    rows = TokenRows(
        {name: part[sources] for name, part in rows.weights.items()}, rows.bridge and rows.bridge.of_tokens(sources)
    )
    if keep_others:
        is_respelling = [
            token not in row_of_token and 0 <= row < len(known) for token, row in zip(tokens, sources, strict=True)
        ]
        rows.weights["bias"] -= _NEW_WORD_HANDICAP * torch.tensor(is_respelling).to(rows.weights["bias"])
    elif bridge:
        rows.weights["bias"] += _NEW_WORD_HANDICAP * torch.tensor([row not in range(len(known)) for row in sources]).to(
            rows.weights["bias"]
        )
        model.keep_what_it_sees()
    for name in ("non_final_tokens", "suppress_tokens"):
        if listed := getattr(model.generation_config, name, None):
            setattr(model.generation_config, name, [token for token, row in enumerate(sources) if row in listed])
    if kind != "typed":
        model.attach(NGRAMS_NAME, None)  # It counted other tokens.
    processor.style = None
    _install(model, typed_tokenizer(tokens, usual_ending(groups[0])), rows)


def _spaced(word: str) -> str:
    return word if word.lower() == "'s" or is_unspaced(word) else f" {word}"


def _rows_of(model: Captioner, bridge: TextBridge | None) -> TokenRows:
    return TokenRows({name: weight.detach() for name, weight in model.token_weights().items()}, bridge)


def _with_blends(rows: TokenRows, words: list[str], backbone: str, is_new_language: bool = False) -> TokenRows:
    """Each word starts as a blend of its nearest known words in the text tower, or with no bridge of all of them."""
    if not words:
        return rows
    if (bridge := rows.bridge) is None:
        return TokenRows(_extended(rows, _means(rows, len(words))), None)
    vectors = word_vectors(backbone, words)
    if is_new_language and len(words) > _NEIGHBOURS:  # What all its words share says only which language it is.
        vectors = vectors - vectors.mean(0) + bridge.centre
    grown = bridge.with_new_words(vectors)
    likeness = grown.directions[len(bridge.weights) :] @ bridge.directions.T
    nearest = likeness.masked_fill(bridge.weights == 0, -torch.inf).topk(min(_NEIGHBOURS, len(bridge.weights)))
    shares = (_SHARPNESS * nearest.values).softmax(1)  # (new words, neighbours)
    blends = {
        name: torch.einsum("wn,wn...->w...", shares.to(part), part[nearest.indices])
        for name, part in rows.weights.items()
    }
    return TokenRows(_extended(rows, blends), grown)


def _with_mean_word(rows: TokenRows) -> TokenRows:
    """In the bridge it is like padding, which says nothing of a picture."""
    bridge = rows.bridge and rows.bridge.of_tokens([*range(len(rows.bridge.weights)), 0])
    return TokenRows(_extended(rows, _means(rows, 1)), bridge)


def _means(rows: TokenRows, count: int) -> dict[str, Tensor]:
    return {name: part.mean(0).expand(count, *part.shape[1:]) for name, part in rows.weights.items()}


def _extended(rows: TokenRows, new: dict[str, Tensor]) -> dict[str, Tensor]:
    new = new | {"bias": new["bias"] - _NEW_WORD_HANDICAP}
    return {name: torch.cat([part, new[name]]) for name, part in rows.weights.items()}


def _install(model: Captioner, tokenizer: PreTrainedTokenizerFast, rows: TokenRows) -> None:
    description = model.description()
    model.replace_token_weights(rows.weights)
    if rows.bridge:
        model.attach(BRIDGE_NAME, rows.bridge.to_bytes())
    model.processor.tokenizer = tokenizer
    model.attach_processor(model.processor)
    model.attach_description(description)  # The record of its training so far still holds.
