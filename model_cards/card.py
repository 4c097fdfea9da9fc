"""Renders a model card. Every figure and caption in it comes from the training record."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from model_cards.usage import stock_usage
from modeling_captioning.hub_upload import MODEL_PLACEHOLDER
from modeling_captioning.loading import ARCHITECTURES, architecture_of
from modeling_captioning.model_folder import our_base
from modeling_captioning.modeling_base import Captioner

_TEXT_SCORES = {"cider_d": "CIDEr-D", "bleu_4": "BLEU-4", "rouge_l": "ROUGE-L"}
_SCORES = _TEXT_SCORES | {"object_map": "Object mAP", "tag_accuracy": "Tag accuracy"}
LABEL_SOURCES = {"objects": "Object labels", "tags": "Source of the model-labelled supertags"}
_UNCHANGED = "keeps its starting weights, since training did not clearly improve on them"
_PLAIN_STYLE = "in lower case, without punctuation"
HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)
_USAGE = f"""```python
{{imports}}

captioner = pipeline({{task}}model="{MODEL_PLACEHOLDER}"{{trust}})
print(captioner({{example}})[0]["generated_text"])
```

"""
_WITH_REMOTE_CODE = """\
This runs the Python files in this repository, and needs `transformers`, `torch` and `pillow`, and `av` for video
files. With the `captioner` package installed, `captioner.pipeline(model)` does the same without them."""
_WITH_OWN_CODE = """\
The architecture's code is not in this repository. Install the `captioner` package, and pass the model's class to
`captioner.register_architecture` first."""
_HELD_OF_THE_DATA = """\
This folder holds no picture, and no picture's name, path or link. Of the data it holds the following, as far as it has
these files.

- The weights, which can write whole training captions again.
- The vocabulary and `ngram_frequencies.safetensors`: the captions' words, and their phrases of up to four tokens.
- `likely_words.safetensors`: the commonest words of the captions and labels, and a classifier for each.
- `seen_inputs.safetensors`: fingerprints, by which someone who has a picture can tell that it was used.
- `calibration.safetensors` and `text_bridge.safetensors`: statistics of the pictures' features.
- This card, `training_record.json` and `config.json`: scores, example captions, the prompt, the words and facts that
  the model most often gets wrong, and the names of labels, of columns, and of any starting model, teacher or tag file.
- `out_of_fold.json`, which is never pushed: a model's caption of each training picture, with its fingerprint.
- `logs/`, which is never pushed: TensorBoard's curves, with this folder's path and the machine's name."""

Record = dict[str, Any]

HEADING = "## Terms of the bundled model"
_BUNDLED_CARD = Path(__file__).parent / "bundled" / "README.md"


def render_card(record: Record) -> str:
    model, stages = record["model"], record["stages"]
    names = ["XE on sentences alone" if one["objective"] == "text" else stage_name(one) for one in kept_stages(stages)]
    objectives = " and then ".join(map(as_text, names))
    trained = f"was trained with {objectives}" if names else _UNCHANGED
    if "base_model" in model:
        title, usage = "Fine-tuned captioner", stock_usage(model)
        summary = f"This is {as_text(model['base_model'])}"
        summary += f", fine-tuned to caption pictures with {objectives}." if names else f". It {trained}."
    else:
        architecture = ARCHITECTURES.get(architecture_of(model["architecture"]) or "", Captioner)
        # A subclass is no longer what its parent's words describe.
        title = vars(architecture).get("card_title", Captioner.card_title)
        summary = vars(architecture).get("card_summary", Captioner.card_summary)
        usage = _usage(model, is_portable=our_base(architecture) is architecture)
        if _has_no_backbone(model):
            summary += (
                f" It has no backbone, and cannot read pictures: an input is one or more vectors of "
                f"{model['feature_size']:,} numbers, made as its training features were. It {trained}."
            )
        elif architecture.is_pretrained:
            summary += f" It started from {as_text(model['backbone'])}, and {trained}."
        else:
            summary += f" It reads its input with {as_text(model['backbone'])}, and {trained}."
    sections = [
        f"---\n{yaml.safe_dump(_metadata(record, title), sort_keys=False)}---",
        f"# {title}",
        summary,
        "## Use",
        usage,
        *_scores(record),
        *_data(record),
        "## What it holds of the data",
        _HELD_OF_THE_DATA,
        "## Model",
        _table(["Setting", "Value"], [[name.replace("_", " "), value] for name, value in model.items()]),
        "## Training",
        _training_table(stages),
        "Trained with " + as_text(", ".join(f"{name} {value}" for name, value in stages[-1]["versions"].items())) + ".",
        "## Limits",
        _limits(record),
        *([terms] if (terms := inherited_terms(record)) else []),
    ]
    return "\n\n".join(sections) + "\n"


def stage_name(stage: Record) -> str:
    return stage["objective"].upper() + (" with model-labelled captions" if "labelled_by" in stage["data"] else "")


def is_from_nothing(run: Record) -> bool:
    """Whether a run's decoder began with random weights."""
    settings = run.get("settings", {})
    return not (settings.get("init") or ARCHITECTURES.get(settings.get("model"), Captioner).is_pretrained)


def kept_stages(stages: list[Record]) -> list[Record]:
    """Those that the weights have learnt from. The others validated best before their first step."""
    return [stage for stage in stages if stage["validation"].get("step") != 0]


def _has_no_backbone(model: Record) -> bool:
    return "feature_size" in model


def _usage(model: Record, is_portable: bool) -> str:
    imports, example = f"from {'transformers' if is_portable else 'captioner'} import pipeline", '"photo.jpg"'
    if _has_no_backbone(model):
        imports, example = f"import numpy as np\n{imports}", 'np.load("features.npy")'
    if columns := model.get("context_columns"):  # As JSON in ASCII, no name can end the line or the block.
        example = json.dumps({"image": "photo.jpg", "context": dict.fromkeys(columns, "...")})
    task, trust = ('"image-captioning", ', ", trust_remote_code=True") if is_portable else ("", "")
    code = _USAGE.format(imports=imports, task=task, trust=trust, example=example)
    return code + (_WITH_REMOTE_CODE if is_portable else _WITH_OWN_CODE)


def _metadata(record: Record, title: str) -> Record:
    last, objectives = record["stages"][-1], [stage["objective"] for stage in kept_stages(record["stages"])]
    metadata: Record = {
        "library_name": "transformers",
        "pipeline_tag": "image-to-text",
        "tags": ["image-captioning", record["model"]["architecture"], *objectives[-1:]],
    }
    if HUB_ID.fullmatch(base := record["model"].get("base_model") or record["model"]["backbone"]):
        metadata["base_model"] = base
    if validation := last["validation"]:
        name = last["data"]["name"] or "unnamed"
        metrics = [
            {"type": key, "name": label, "value": round(validation["metrics"][key], 2)}
            | ({"args": {"signature": validation["signature"]}} if key in _TEXT_SCORES else {})
            for key, label in _SCORES.items()
            if key in validation["metrics"]
        ]
        result = {
            "task": {"type": "image-to-text", "name": "Captioning"},
            "dataset": {
                "type": re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "unnamed",
                "name": name,
                "split": "out-of-fold" if "folds" in validation else "validation",
            },
            "metrics": metrics,
        }
        metadata["model-index"] = [{"name": title, "results": [result]}]
    return metadata


def _scores(record: Record) -> list[str]:
    run = record.get("run", {})
    if not (last := record["stages"][-1]["validation"]):
        return ["## Scores", "The last stage of training had no validation data, so there are none."]
    # Earlier runs validated on other inputs, so their scores do not compare with these.
    stages = [stage for stage in record["stages"][run.get("earlier_stages", 0) :] if stage["validation"]]
    stages = [stage for stage in stages if stage["validation"]["inputs"] == last["inputs"]]
    shown = [name for name in _SCORES if name in last["metrics"]]
    rows = [_score_row(stage, shown) for stage in stages]
    before = stages[0]["validation"].get("before")
    if before and not is_from_nothing(run):
        rows.insert(0, ["The start", "", f"{before['cider_d']:.1f}", *[""] * len(shown[1:])])
    how = f"On {last['inputs']:,} validation inputs"
    if "folds" in last:
        how = (
            f"By cross-validation on {last['inputs']:,} inputs: each was captioned by a model "
            "that had not learnt from it, and this model was then trained on all of them"
        )
    doubt = " The starting model keeps no list of its inputs, and may have learnt from these."
    return [
        "## Scores",
        f"{how}. Scores are ×100, with a 95% interval. Decoding: {as_text(record['model']['decoding'])}. By default "
        f"these inputs pick the model, so expect a little less on new ones.{doubt * run.get('start_keeps_no_list', 0)}",
        _table(["After", "Step kept", *(_SCORES[name] for name in shown)], rows),
        f"Signature: {as_text(last['signature'])}",
        "## Examples",
        f"{'Out-of-fold' if 'folds' in last else 'The'} captions of validation inputs, taken at even intervals.",
        "\n".join(f"- {as_text(example['caption'])}" for example in last["examples"]),
    ]


def _score_row(stage: Record, shown: list[str]) -> list[str]:
    validation = stage["validation"]
    scores = [f"{validation['metrics'].get(name, float('nan')):.1f}" for name in shown]
    if "interval" in validation:
        scores[0] += " ({:.1f} to {:.1f})".format(*validation["interval"])
    step = f"{validation['step']} of {stage['steps']}" if validation["step"] else "none: discarded"
    return [stage_name(stage), step, *scores]


def _data(record: Record) -> list[str]:
    paragraphs, kept = ["## Data"], kept_stages(record["stages"])
    if not kept:
        paragraphs.append("The weights have not learnt from this data. Only the words and the style come from it.")
    for stage in {repr(stage["data"]): stage for stage in kept or record["stages"][:1]}.values():
        data = stage["data"]
        size = (
            f"{data['captions']:,} sentences without pictures."
            if stage["objective"] == "text"
            else f"{data['inputs']:,} training inputs with {data['captions']:,} captions, at most "
            f"{data['most_captions_per_input']} for one input."
        )
        if by_model := data.get("model_labelled"):
            labeller = f", by {as_text(data['labelled_by'])}" if "labelled_by" in data else ""
            size += f" {by_model:,} of the captions are model-labelled{labeller}, and none of those was a reference."
        paragraphs += [f"{as_text(data['name'] or 'An unnamed data set')}: {size}", *_credit(data)]
    if start := record.get("start"):
        source = start["data"][0]
        made_from = f", made from {as_text(source['name'])}" if source["name"] else ""
        paragraphs += [f"Training started from {as_text(start['name'])}{made_from}.", *_credit(source)]
    run = record.get("run", {})
    if per_input := run.get("settings", {}).get("captions_per_image"):
        paragraphs.append(
            f"Training kept {per_input} of each input's captions (re-{per_input}), and withheld the rest."
        )
    if held_out := run.get("held_out"):
        paragraphs.append(f"The data had no validation split, so {held_out:,} inputs were held out.")
    if skipped := sum(run.get("skipped", {}).values()):
        paragraphs.append(f"{skipped:,} unusable files were skipped.")
    for key, label in LABEL_SOURCES.items():
        if run.get(key):
            paragraphs.append(f"{label}: {as_text(run[key]['source'])}.")
    return paragraphs


def _credit(data: Record) -> list[str]:
    labels = {"citation": "Credit", "license": "Terms"}
    return [f"{label}: {as_text(data[key])}" for key, label in labels.items() if data[key]]


def _training_table(stages: list[Record]) -> str:
    columns = [
        {
            "epochs": round(stage["epochs"], 2),
            **{key: stage[key] for key in ("steps", "processes", "device")},
            **stage["settings"],
        }
        for stage in stages
    ]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
    return _table(["Setting", *map(_column_name, stages)], rows)


def _column_name(stage: Record) -> str:
    return stage_name(stage) + ("" if kept_stages([stage]) else " (discarded)")


def _limits(record: Record) -> str:
    model = record["model"]
    inputs = max((stage["data"]["inputs"] for stage in kept_stages(record["stages"])), default=0)
    seen, included = ("was fine-tuned on", "base model") if "prompt" in model else ("has seen", "backbone")
    seen = "was trained on from a general model, with" if "start" in record else seen
    limits = [
        f"It {seen} {inputs:,} inputs. It describes anything else in their terms." if inputs else f"It {_UNCHANGED}.",
        "It can name things that are not there, and it repeats the biases of its training captions, such as guesses "
        "about a person's gender or age.",
        f"Its captions have about {model['max_caption_length']} tokens at most.",
    ]
    if model.get("tokenizer") == "word":
        style = "with its captions' usual case and punctuation" if model.get("keeps_style") else _PLAIN_STYLE
        limits.append(f"It writes {style}, from a vocabulary of {model['vocabulary']:,}.")
    if model.get("tokenizer") == "typed":
        limits.append("It cannot read text in a picture, and hardly ever writes a word that it was not trained on.")
    if _has_no_backbone(model):
        limits.append("Features from another extractor give wrong captions and no error. The data's terms apply.")
    else:
        limits.append(f"It uses the {included}'s weights, so the {included}'s licence applies, as do the data's terms.")
    return "\n".join(f"- {limit}" for limit in limits)


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [[as_text(cell) for cell in row] for row in [header, *rows]]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_text(value: object) -> str:
    """One line that Markdown shows as it is: no markup, HTML, link, formula or table cell comes out of it."""
    line = " ".join("".join(char if char.isprintable() else " " for char in str(value)).split())
    markup = r"[\\`*\[\]<>|&#~$@{}]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]"
    line = re.sub(markup, lambda match: f"&#{ord(match[0])};", line)
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)  # Or it would start a list.


def inherited_terms(record: dict[str, Any]) -> str:
    """A section for the card of a model with this training record; empty if it did not start from the bundled one.

    The bundled model's terms stand once, in its own card.
    """
    if "start" not in record:
        return ""
    section = _BUNDLED_CARD.read_text(encoding="utf-8").partition(HEADING)[2].partition("\n## ")[0]
    return HEADING + section.rstrip()
