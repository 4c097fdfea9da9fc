"""Before training: fits the model's words, slots, length and repeats to the run's captions.

A caption is cut only if it is over 1,024 tokens and among the longest hundredth. A saved model bans repeated phrases by
a `no_repeat_ngram_size` that allows every training caption, and is never under 6. In the bundled model, a new word
starts as a blend of the eight known words nearest to it in SigLIP's text tower; rare words are spelt from others and
from characters. A column of facts gets a slot if its cells are in their own captions clearly more often than in
others', which takes about a dozen examples.
"""

import math
from collections import Counter
from collections.abc import Sequence

from datasets import Dataset, DatasetDict

from captioner.runs.settings import BUNDLED, Settings
from captioner.runs.traits import is_foreign_text, spread
from dataset_scripts.schema import all_captions, context_columns, model_captions
from modeling_captioning.model_folder import BRIDGE_NAME
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.processing_captioning import length_limit
from modeling_captioning.vocabulary import learn_style, whole_length
from modeling_captioning.words import fillings_of, known_facts, standing_alone
from trainers.likely_words import label_names
from trainers.new_words import learn_new_words, learn_typed_words
from trainers.text_bridge import fit_bridge

_USERS_OWN_BAN = range(1, 4)  # Neither the bundled model nor a run sets so tight a ban on repeats.
_TIGHTEST_BAN = 6  # A new name or number may repeat more than those that were trained on.
_INPUTS_READ = 1000
_DEVIATIONS = 3


def fit_wording(model: Captioner, data: DatasetDict, settings: Settings) -> None:
    # First come the captions as the model writes them. A slot may take more tokens than its fact.
    groups = [group for group in (fit_slots(model, data), *_caption_groups(data)) if group]
    processor, has_bridge = model.processor, BRIDGE_NAME in model.files
    if "text" in data and not has_bridge:
        fit_bridge(model, data["text"], data.get("train"), None if settings.init else settings.backbone)
    kind, backbone = processor.vocabulary_kind, str(settings.backbone)
    if not settings.tracks_inputs:
        _as_release_0_1(model, groups, settings, has_bridge)
    elif settings.has_supervised_stage:  # RL alone would never sample a new word.
        keeps_style = settings.keep_style or (not has_bridge and processor.style)
        is_typed = kind == "typed" or (kind == "word" and keeps_style)
        if is_typed:
            # The bundled model's English words would stray into captions in another language.
            is_foreign = settings.init == BUNDLED and is_foreign_text([text for group in groups for text in group])
            learn_typed_words(model, backbone, groups, settings.min_count, bool(settings.init) and not is_foreign)
        elif kind == "word" and (has_bridge or settings.init):
            learn_new_words(model, backbone, groups, settings.min_count)
            processor.style = None
        if is_typed or has_bridge or settings.init or model.is_pretrained:
            _lengthen_for(model, groups, settings)
            if "no_repeat_ngram_size" not in settings.decoding:
                ban_repeats(model, groups[0])


def _as_release_0_1(model: Captioner, groups: list[list[str]], settings: Settings, has_bridge: bool) -> None:
    """The checkpoints of a run that it began fit only a vocabulary of plain words, which a style then spells."""
    if has_bridge and settings.has_supervised_stage:
        learn_new_words(model, str(settings.backbone), groups, settings.min_count)
        _lengthen_for(model, groups, settings)
    if settings.keep_style or has_bridge:
        model.processor.style = learn_style(groups[0]) if settings.keep_style else None


def _caption_groups(data: DatasetDict) -> list[list[str]]:
    """People's captions of pictures, sentences without pictures, and models' captions: those that there are."""
    by_people = [data[name]["captions"][:] for name in ("train", "text") if name in data]
    by_models = [texts for name in ("train", "uncaptioned") if name in data for texts in model_captions(data[name])]
    if "uncaptioned" in data:  # Classes that no caption names yet are named in those that are borrowed for them.
        by_models += [[f"a {name}" for name in sorted(names)] for names in label_names(data["uncaptioned"])]
    return [texts for rows in (*by_people, by_models) if (texts := [text for row in rows for text in row])]


def _lengthen_for(model: Captioner, groups: list[list[str]], settings: Settings) -> None:
    """Raises the limit on a caption's length to suit each group of captions, unless the user has set it."""
    if settings.max_caption_length:
        return
    processor = model.processor
    lengths = [[len(ids) for ids in processor.token_ids(captions)] for captions in groups]
    usual = max(processor.max_caption_length, *map(length_limit, lengths))
    is_lossy = processor.vocabulary_kind == "word"
    processor.max_caption_length = usual if is_lossy else max(usual, *map(whole_length, lengths))
    if "max_new_tokens" not in settings.decoding:
        model.generation_config.max_new_tokens = model.steps_for(usual)


def ban_repeats(model: Captioner, captions: Sequence[str]) -> None:
    """After few captions, a model can say one phrase up to its limit.

    The ban allows every one of the captions. A tighter one makes the model misspell what it has to repeat.
    """
    if model.decoding()["no_repeat_ngram_size"] not in _USERS_OWN_BAN:
        longest = max(map(longest_repeat, model.processor.token_ids(captions)))
        model.set_decoding({"no_repeat_ngram_size": max(_TIGHTEST_BAN, longest + 1)})


def longest_repeat(tokens: Sequence[int]) -> int:
    """The length of the longest run of tokens that occurs twice."""
    size = 1
    while len({tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1)}) <= len(tokens) - size:
        size += 1
    return size - 1


def fit_slots(model: Captioner, data: DatasetDict) -> list[str]:
    """For a model that reads facts. Returns the training captions with their slots."""
    if not model.processor.context_columns:
        return []
    model.processor.context_slots = copied_slots(data["train"])
    rows = zip(all_captions(data["train"]), data["train"]["context"][:], strict=True)
    return [text for row in rows for text in model.processor.with_slots(*row)]


def copied_slots(train: Dataset) -> list[str]:
    """The slots whose text is in its own input's captions clearly more often than it is in those of other inputs.

    A caption may hold a fact by chance, as "a barn in winter" holds the state IN.
    """
    columns, rows = context_columns(train), list(zip(all_captions(train), train["context"][:], strict=True))
    inputs = [("\n".join(own), fillings_of(known_facts(columns, cells))) for own, cells in spread(rows, _INPUTS_READ)]
    found: Counter[str] = Counter()
    by_chance: dict[str, float] = {}
    for (slot, text), owners in Counter(pair for _, fillings in inputs for pair in fillings.items()).items():
        pattern = standing_alone([text])
        is_own = [fillings.get(slot) == text for own, fillings in inputs if text in own and pattern.search(own)]
        found[slot] += is_own.count(True)
        # Laplace's estimate, since there may be few other inputs, or none.
        chance = (is_own.count(False) + 1) / (len(inputs) - owners + 2)
        by_chance[slot] = by_chance.get(slot, 0) + owners * chance
    return sorted(slot for slot, mean in by_chance.items() if found[slot] > mean + _DEVIATIONS * math.sqrt(mean))
