"""Hands a model over as a stock SmolVLM folder, with no code, no adapters and no classifier beside it.

Merging alone would lose much: our adapters have never acted on the picture's tokens, and the likely words would be
gone. So a student adapts its whole sequence, and learns from the user's captions and from the source model's.
"""

import json
import logging
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForImageTextToText, GenerationConfig, set_seed

from caption_common.messages import counted
from caption_metrics import score
from captioner.exports.adapters import published_processor
from captioner.exports.caption import FORMAT_VERSION
from captioner.runs.data import with_context_of
from captioner.runs.uncaptioned import bare_pictures, usable_and_unseen
from captioner.runs.wording import ban_repeats
from dataset_scripts.checking import problems_of
from dataset_scripts.fingerprints import prints_of
from dataset_scripts.loading import to_datasets
from dataset_scripts.readers.annotations import read_for_model
from dataset_scripts.schema import MODEL_CAPTIONS, all_captions, has_stored_features, with_column, with_more_rows
from dataset_scripts.selection import keep_inputs, rows_where, without_copies_of
from model_cards.usage import as_literal
from modeling_captioning import modeling_vlm
from modeling_captioning.model_folder import follow_umask, pinned, quiet_loading
from modeling_captioning.modeling_base import Captioner
from modeling_captioning.modeling_vlm import LORA_SCALE, VlmCaptionerForConditionalGeneration
from modeling_captioning.vocabulary import whole_length
from trainers import CaptionTrainer, CaptionTrainingArguments
from trainers.preparing import seen_by
from trainers.rows import Rows, in_batches

logger = logging.getLogger(__name__)

MOST_PICTURES = 2000
_HELD_OUT_SHARE = 0.1
_RANK, _BATCH, _EPOCHS, _FEWEST_STEPS, _LEARNING_RATE = 32, 8, 3, 90, 6e-4
_SEED = 0
_BEAMS = 4
# It takes the pictures and the facts from a message, and asks in the words that the model was trained with. Servers
# pass a message as one text or in parts, and llama.cpp marks a picture in the text itself.
_TEMPLATE = (Path(__file__).parent / "merged.jinja").read_text(encoding="utf-8")
_USAGE = """This is a standard SmolVLM, which runs no code of its own. Its chat template holds the request that it was
trained with, so any short request gives a caption.{facts}

```python
from transformers import pipeline

captioner = pipeline("image-text-to-text", model=".")
content = [{{"type": "image", "image": "photo.jpg"}}, {{"type": "text", "text": {request}}}]
print(captioner(text=[{{"role": "user", "content": content}}], return_full_text=False)[0]["generated_text"].strip())
```

It has learnt from {pictures}, with the captions that people gave them and the model-labelled captions of its source
model. {scores} The card below is of that source model."""


def write_merged(model: Captioner, folder: Path, source: Any, read_options: dict[str, Any], tried: int) -> Any:
    """Returns how to use the folder, and the facts about it. `model` is used up."""
    lessons, unseen = _pictures_of(model, source, read_options, tried)
    logger.info("The model captions %s, for its copy to learn from.", counted(len(lessons), "picture"))
    lessons = with_column(lessons, MODEL_CAPTIONS, [[text] if text else [] for text in _captions(model, lessons)])
    lessons = lessons.select([row for row, texts in enumerate(all_captions(lessons)) if texts])
    before = _captions(model, unseen)
    student = _student_of(model, [text for texts in all_captions(lessons) for text in texts])
    _teach(student, lessons)
    facts = {"pictures": len(lessons), **_scores(before, _captions(student, unseen), unseen)}
    facts["verdict"] = _in_words(facts)
    _save(student, folder)
    (folder / "export.json").write_text(json.dumps({"format_version": FORMAT_VERSION, "merged": facts}), "utf-8")
    columns = student.config.context_columns
    request = "\n".join(f"{name}: ..." for name in columns) if columns else "Describe it."
    usage = _USAGE.format(
        facts=" Known facts go in as lines of the message." if columns else "",
        request=as_literal(request),
        pictures=counted(len(lessons), "picture"),
        scores=facts["verdict"],
    )
    return usage, student.config.backbone_name, {"merged": facts, "decoding": student.set_decoding({})}


def _pictures_of(model: Captioner, source: Any, read_options: dict[str, Any], tried: int) -> tuple[Dataset, Dataset]:
    """Those to learn from, and those to score on, which neither model has learnt from."""
    columns = model.processor.context_columns
    annotations = read_for_model(source, with_context_of(columns, read_options), may_be_bare=True)
    data = to_datasets(annotations)
    if "train" not in data or has_stored_features(data):
        raise ValueError("A merged model learns from pictures, and --data has no training split of those.")
    train = data["train"]
    if columns:  # A picture that no table lists has no facts.
        lessons = train
    else:
        captioned = train.select([row for row, texts in enumerate(all_captions(train)) if texts])
        bare, spoken_for = bare_pictures(data, source, annotations.sources, read_options)
        bare = usable_and_unseen(keep_inputs(bare, max(0, MOST_PICTURES - len(captioned)), _SEED), data, spoken_for)
        lessons = with_more_rows(captioned, bare, [[]] * len(bare))
    scorable = data.get("validation") or data.get("test") or lessons
    scorable = rows_where(scorable, ~seen_by(model).has_learnt(scorable))
    if with_references := [row for row, texts in enumerate(scorable["captions"][:]) if texts]:
        scorable = scorable.select(with_references)
    if "validation" not in data and "test" not in data:
        tried = min(tried, int(_HELD_OUT_SHARE * len(lessons)))
    unseen = keep_inputs(scorable, tried, _SEED)
    if problems := problems_of([*lessons["file"][:], *unseen["file"][:]]):
        raise ValueError(f"{problems[0].file}: {problems[0].reason}")
    lessons = without_copies_of(lessons, prints_of(unseen)) if unseen else lessons
    return keep_inputs(lessons, MOST_PICTURES, _SEED), unseen


def _captions(model: Captioner, pictures: Dataset) -> list[str]:
    if not pictures:
        return []
    return [text for part in in_batches(Rows(pictures, model), range(len(pictures)), model.caption) for text in part]


def _student_of(model: Any, captions: list[str]) -> Any:
    """The model itself if it has adapters for a published SmolVLM, and else a new one."""
    if not model.has_published_base:
        vlm, name = VlmCaptionerForConditionalGeneration, modeling_vlm.DEFAULT_VLM
        device, columns = model.device, model.processor.context_columns
        model = vlm.from_backbone(name, vlm.processor_for(name, captions))
        model.to(device).set_decoding({"num_beams": _BEAMS, "length_penalty": 1.0})
        if columns:
            model.use_context(columns)
    processor = model.processor
    processor.context_slots = []  # Nothing would fill a slot, so it learns to copy a fact.
    processor.max_caption_length = whole_length(list(map(len, processor.token_ids(captions))))
    model.attach_likely_words(None)
    limit = {"max_new_tokens": model.steps_for(processor.max_caption_length)}
    model.set_decoding(limit | dict.fromkeys(("likely_word_bonus", "consensus_samples", "no_repeat_ngram_size"), 0))
    if not processor.context_columns:  # transformers counts the prompt's n-grams too, and would ban copying a fact.
        ban_repeats(model, captions)
    set_seed(_SEED)
    model.adapt_prefix(max(_RANK, model.config.lora_rank))
    return model


def _teach(student: Captioner, lessons: Dataset) -> None:
    steps = max(_FEWEST_STEPS, math.ceil(_EPOCHS * len(lessons) / _BATCH))
    logger.info("The copy trains for %d steps.", steps)
    with tempfile.TemporaryDirectory() as scratch:
        args = CaptionTrainingArguments(
            scratch,
            max_steps=steps,
            learning_rate=_LEARNING_RATE,
            warmup_steps=0.1,
            per_device_train_batch_size=_BATCH,
            captions_per_example=max(map(len, all_captions(lessons))),  # They share one reading of their picture.
            eval_strategy="no",
            save_strategy="no",
            report_to=[],
            seed=_SEED,
        )
        CaptionTrainer(student, args, train_dataset=lessons).train()


def _scores(source: list[str], merged: list[str], unseen: Dataset) -> dict[str, Any]:
    facts: dict[str, Any] = {"inputs": len(source), "same_captions": sum(map(str.__eq__, source, merged))}
    if len(source) > 1 and all(references := unseen["captions"][:]):
        facts["cider_d"] = score(merged, references, "cider_d", baseline=source)["comparison"]["cider_d"]
        facts["exact"] = [sum(map(list.__contains__, references, texts)) for texts in (source, merged)]
    return facts


def _in_words(facts: dict[str, Any]) -> str:
    if not facts["inputs"]:
        return "It has no score, since the source model has learnt from every picture. Add a few new ones to the data."
    found = (
        f"On {counted(facts['inputs'], 'unseen picture')}, {facts['same_captions']} of its captions are the source's."
    )
    if not (scores := facts.get("cider_d")):
        return f"{found} With captions for those pictures, both models would get a score."
    before, change, (low, high) = scores["baseline"], scores["difference"], scores["interval"]
    return (
        f"{found} CIDEr-D is {before:.1f} for the source and {before + change:.1f} for the merged model, a change of "
        f"{change:+.1f} ({low:+.1f} to {high:+.1f}). The source gets {facts['exact'][0]} captions exactly right, and "
        f"the merged model {facts['exact'][1]}."
    )


@torch.no_grad()
def _save(student: Any, folder: Path) -> None:
    config, options = student.config, student.decoding()
    base = pinned(config.backbone_name, revision=config.backbone_revision)
    with quiet_loading():
        stock = AutoModelForImageTextToText.from_pretrained(config.backbone_name, dtype=torch.bfloat16, **base)
    for name, layer in student.adapter_layers().items():
        stock.get_submodule(name).weight.copy_(layer.weight + LORA_SCALE * layer.lora_b @ layer.lora_a)
    stock.model.connector.modality_projection.proj.weight.copy_(student.adapted_projection())
    kept = ("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "num_beams")
    stock.generation_config = GenerationConfig(
        **{name: options[name] for name in kept + ("length_penalty",) * (options["num_beams"] > 1)},
        suppress_tokens=[*config.banned_token_ids, *(options["suppress_tokens"] or [])],
        eos_token_id=config.eos_token_id,
        pad_token_id=config.pad_token_id,
    )
    stock.config._name_or_path = ""
    stock.save_pretrained(folder)
    processor = published_processor(config, base)
    # As JSON, the user's words are never read as Jinja.
    told = {"prompt": config.prompt, "facts": [" ".join(name.split()) for name in config.context_columns or ()]}
    settings = (f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}\n" for name, value in told.items())
    processor.chat_template = "".join(settings) + _TEMPLATE
    processor.save_pretrained(folder)
    follow_umask(folder)
