"""What a run achieved, in a few lines that a person can read."""

import shlex
from collections.abc import Sequence
from typing import Any

from caption_common.messages import counted, printable
from caption_metrics.diagnostics import describe_mistakes
from captioner.runs.traits import follows_form
from model_cards.card import is_from_nothing, stage_name
from trainers.validation import FEW_INPUTS

_EXAMPLES = 3
_MOSTLY = 50  # percent
_NOTABLE_EXACT = 20  # percent
_OFTEN_WRONG = 0.2  # Of the captions that a column checks.
_CLEAR_ROUGE_GAIN = 10
_FEW_FOR_A_LANGUAGE = 1000  # captions
_SCALE = "CIDEr-D counts the phrases that a caption shares with yours. It is 0 with none, and 1000 with all."


def verdict(record: dict[str, Any], ids: Sequence[str], references: Sequence[Sequence[str]]) -> str:
    """Of a training record that holds one run's stages. `ids` and `references` are its validation inputs'."""
    stages, run = record["stages"], record["run"]
    if not (lines := changes_by_stage(stages, run)):
        return "Nothing was validated, so there is no score. Read some captions, or give --data with new captions."
    validations = [stage["validation"] for stage in stages if "interval" in stage["validation"]]
    is_unchanged = all(one["step"] == 0 for one in validations)
    earlier = [] if is_from_nothing(run) or is_unchanged else validations[0].get("before", {}).get("examples", [])
    scores = [lines[0], *(f"  {line}" for line in lines[1:]), _SCALE]
    # One line, since the review page shows only the first until it is asked for more.
    lines = [" ".join([whether_it_helped(stages, run), *whether_copying_does_as_well(stages[-1])]), *scores]
    exact = validations[-1]["metrics"].get("exact_match")
    if exact is not None and (exact >= _NOTABLE_EXACT or follows_form([texts[0] for texts in references])):
        lines.append(f"{exact:.0f}% of the model's captions equal yours, character for character.")
    lines += [*describe_mistakes(validations[-1]), "Examples:"]
    for place, example in enumerate(validations[-1]["examples"][:_EXAMPLES]):
        row = example.get("row")
        lines.append(f"  {example.get('id', '') if row is None else ids[row]}")
        lines += [] if row is None else [f"    yours:  {references[row][0]}"]
        lines += [f"    before: {one['caption']}" for one in earlier[place : place + 1]]
        lines.append(f"    {'after: ' if earlier else 'model: '} {example['caption']}")
    return "\n".join(map(printable, lines + advice(record)))


def whether_it_helped(stages: list[dict[str, Any]], run: dict[str, Any]) -> str:
    """Of a run that validated. It goes by the best of the stages whose weights were kept."""
    validations = [stage["validation"] for stage in stages if "interval" in stage["validation"]]
    if is_from_nothing(run) and run:
        return "The model learnt from nothing, so there is no earlier score to compare with."
    if not (kept := [one for one in validations if one["step"] != 0]):
        return "Training did not help: the model writes as it did before. It may need more captions."
    if not (compared := [one for one in kept if "gain_interval" in one]):
        return "The start was not scored, so it is not known whether training helped."
    if any(one["gain_interval"][0] > 0 for one in compared):
        return "Training helped: on pictures that it had not seen, the model now writes more as you do."
    before, after = compared[0]["before"], compared[-1]["metrics"]
    if round(after["cider_d"] - before["cider_d"], 1) > 0:
        return "Training may have helped, but the gain could be chance. Read the examples, and add captions."
    if (rise := after["rouge_l"] - before.get("rouge_l", after["rouge_l"])) > _CLEAR_ROUGE_GAIN:
        return f"Training did not raise CIDEr-D, but it taught the model your wording: ROUGE-L rose by {rise:.1f}."
    return "Training did not help: the score is no higher than before. It may need more captions."


def whether_copying_does_as_well(stage: dict[str, Any]) -> list[str]:
    """Of a run's last stage. It is empty if the model is clearly the better."""
    if not (copying := stage["validation"].get("copying")) or copying["lead_interval"][0] > 0:
        return []
    how = "is worse than" if copying["lead_interval"][1] < 0 else "does not clearly beat"
    return [f"The model {how} simply copying the caption of the most similar training picture."]


def changes_by_stage(stages: list[dict[str, Any]], run: dict[str, Any]) -> list[str]:
    """A heading, and each stage's score before and after on the same inputs. It is empty with no validation."""
    scored = [stage for stage in stages if "interval" in stage["validation"]]
    if not scored or scored[-1] is not stages[-1]:
        return []
    last = scored[-1]["validation"]
    how = "by cross-validation on" if "folds" in last else "on"
    unseen = "that the model had not learnt from"
    if run.get("start_keeps_no_list"):
        unseen = "that this run did not learn from (its start, which keeps no list, may have)"
    unit = ", counted in characters," * ("tokenizer:characters" in last.get("signature", ""))
    lines = [f"CIDEr-D{unit} {how} {counted(last['inputs'], 'input')} {unseen}, with 95% intervals:"]
    for stage in scored:
        is_first = stage is stages[0]
        has_no_start = is_first and bool(run) and is_from_nothing(run)
        lines.append(f"{stage_name(stage)}: {_change(stage['validation'], is_first, has_no_start)}")
    return lines + ([_copying(last)] if "copying" in last else [])


def _copying(validation: dict[str, Any]) -> str:
    copying, columns = validation["copying"], validation.get("columns", {})
    lead, (low, high) = validation["metrics"]["cider_d"] - copying["cider_d"], copying["lead_interval"]
    line = f"Copying the nearest training picture's caption: {copying['cider_d']:.1f}."
    line += f" The model, against that: {lead:+.1f} ({low:+.1f} to {high:+.1f})."
    better = [
        f"{name} ({right:,} against {columns[name]['right']:,})"
        for name, right in copying["right"].items()
        if name in columns and right > columns[name]["right"]
    ]
    return f"{line} Copying is right more often in {', '.join(better)}." if better else line


def _change(validation: dict[str, Any], is_first: bool, has_no_start: bool) -> str:
    low, high = validation["interval"]
    after = f"{validation['metrics']['cider_d']:.1f} ({low:.1f} to {high:.1f})"
    if validation["step"] == 0 and is_first:
        return f"{after} before and after. Training did not clearly help, so the starting weights are kept."
    if validation["step"] == 0:
        cost = validation.get("discarded_for")
        return f"scored higher, but {cost}, so it was discarded." if cost else "did not help, so it was discarded."
    if has_no_start or "before" not in validation:
        return f"{after}, from nothing" if has_no_start else after
    (low, high), before = validation["gain_interval"], validation["before"]["cider_d"]
    change = f"{validation['metrics']['cider_d'] - before:+.1f} ({low:+.1f} to {high:+.1f})"
    return f"{before:.1f} before, {after} after: {change}" + (", which could be chance" if low <= 0 <= high else "")


def _known_facts_advice(columns: dict[str, Any], model: dict[str, Any]) -> list[str]:
    often_wrong = [
        name
        for name, counts in columns.items()
        if counts["wrong"] + counts["missing"] > _OFTEN_WRONG * (counts["right"] + counts["wrong"] + counts["missing"])
    ]
    known, reads_stored_features = model.get("context_columns", []), "feature_size" in model
    if reads_stored_features or not (unknown := [name for name in often_wrong if name not in known]):
        return []
    flags = shlex.join(word for name in [*known, *unknown] for word in ("--context-column", name))
    return [
        f"The model often fails to tell the {' and the '.join(unknown)} from the picture. If your table has that for "
        f"new pictures too, train again with {flags}, and the model will read it there."
    ]


def advice(record: dict[str, Any]) -> list[str]:
    """Of a run's last stage."""
    stage, run = record["stages"][-1], record.get("run", {})
    validation, data, metrics = stage["validation"], stage["data"], stage["validation"]["metrics"]
    lines = _known_facts_advice(validation.get("columns", {}), record["model"])
    if run.get("is_foreign") and (count := data["captions"] - data.get("model_labelled", 0)) < _FEW_FOR_A_LANGUAGE:
        lines.append(
            f"The start knew little of this language, and {count:,} captions are too few to teach it. Expect the right "
            f"subject in simple sentences, with wrong details and some bad grammar. Aim for {_FEW_FOR_A_LANGUAGE:,}."
        )
    if validation["inputs"] < FEW_INPUTS:
        lines.append(
            f"With {counted(validation['inputs'], 'input')}, a score cannot tell models apart. Go by the captions that "
            f"you read, or give {FEW_INPUTS} captioned inputs or more."
        )
    if metrics["rouge_l"] > max(_MOSTLY, 2 * metrics["cider_d"]):
        lines.append(
            "CIDEr-D gives no weight to what all captions share, and little to long ones. ROUGE-L, which is at most "
            f"100, says more here: {metrics['rouge_l']:.1f}."
        )
    if validation["commonest_share"] > _MOSTLY and validation["inputs"] > 2:
        remedy = (
            "let the command choose its start" if is_from_nothing(run) else "check that they differ from input to input"
        )
        lines.append(
            f"{validation['commonest_share']:.0f}% of the inputs got the same caption, so the model hardly looks at "
            f"them. Check that the captions belong to their inputs, add more, or {remedy}."
        )
    return lines
