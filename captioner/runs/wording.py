"""Before training: fits the model's words, length, style and repeats to the run's captions."""

from datasets import DatasetDict

from captioner.runs.caption_traits import is_foreign_text
from captioner.runs.repeats import ban_repeats
from captioner.runs.settings import BUNDLED, STOCK, VLM, Settings
from captioner.runs.slots import copied_slots
from dataset_scripts.model_captions import all_captions, model_captions
from trainers.adapters.base import Adapter
from trainers.class_captions import label_names


def fit_wording(adapter: Adapter, data: DatasetDict, settings: Settings) -> None:
    groups, has_bridge = _caption_groups(data), adapter.text_bridge() is not None
    if adapter.context_columns:
        adapter.use_context(list(adapter.context_columns), copied_slots(data["train"]))
        # First come the captions as the model writes them. A slot may take more tokens than its fact.
        rows = zip(all_captions(data["train"]), data["train"]["context"][:], strict=True)
        groups.insert(0, [text for row in rows for text in adapter.processor.with_slots(*row)])
    if "text" in data and not has_bridge:
        adapter.fit_text_bridge(data["text"], data.get("train"), None if settings.init else settings.backbone)
    kind, backbone = adapter.vocabulary_kind, str(settings.backbone)
    if not settings.tracks_inputs:
        _as_release_0_1(adapter, groups, settings, has_bridge)
    elif settings.stages[0] in ("text", "xe"):  # RL alone would never sample a new word.
        keeps_style = settings.keep_style or (not has_bridge and "keeps_style" in adapter.facts())
        if is_typed := kind == "typed" or (kind == "word" and keeps_style):
            # The bundled model's English words would stray into captions in another language.
            is_foreign = settings.init == BUNDLED and is_foreign_text([text for group in groups for text in group])
            adapter.learn_typed_words(groups, backbone, settings.min_count, bool(settings.init) and not is_foreign)
        elif kind == "word" and (has_bridge or settings.init):
            adapter.learn_words(groups, backbone, settings.min_count)
            adapter.learn_style(None)
        is_pretrained = bool(has_bridge or settings.init or settings.model == VLM)
        if (is_typed or is_pretrained) and not settings.max_caption_length:
            adapter.lengthen_for(groups, also_decoding="max_new_tokens" not in settings.decoding)
        if (is_typed or is_pretrained) and settings.model != STOCK and "no_repeat_ngram_size" not in settings.decoding:
            ban_repeats(adapter, groups[0])


def _as_release_0_1(adapter: Adapter, groups: list[list[str]], settings: Settings, has_bridge: bool) -> None:
    """The checkpoints of a run that it began fit only a vocabulary of plain words, which a style then spells."""
    if has_bridge and settings.stages[0] in ("text", "xe"):
        adapter.learn_words(groups, str(settings.backbone), settings.min_count)
        if not settings.max_caption_length:
            adapter.lengthen_for(groups, also_decoding="max_new_tokens" not in settings.decoding)
    if settings.keep_style or has_bridge:
        adapter.learn_style(groups[0] if settings.keep_style else None)


def _caption_groups(data: DatasetDict) -> list[list[str]]:
    """People's captions of pictures, sentences without pictures, and models' captions: those that there are."""
    by_people = [data[name]["captions"][:] for name in ("train", "text") if name in data]
    by_models = [texts for name in ("train", "uncaptioned") if name in data for texts in model_captions(data[name])]
    if "uncaptioned" in data:  # Classes that no caption names yet are named in those that are borrowed for them.
        by_models += [[f"a {name}" for name in sorted(names)] for names in label_names(data["uncaptioned"])]
    return [texts for rows in (*by_people, by_models) if (texts := [text for row in rows for text in row])]
