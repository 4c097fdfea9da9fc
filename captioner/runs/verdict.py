"""What a run achieved, in a few lines that a person can read."""

from typing import Any

from caption_common.messages import printable
from model_cards.card import stage_name
from trainers.validation import FEW_INPUTS

_EXAMPLES, _MOSTLY = 3, 50


def verdict(stages: list[dict[str, Any]], is_from_nothing: bool) -> str:
    """Of the stages that this run added to a training record."""
    scored = [stage for stage in stages if "interval" in stage["validation"]]
    if not scored or scored[-1] is not stages[-1]:
        return "Nothing was validated, so there is no score. Read some captions, or give --data with captions."
    last = scored[-1]["validation"]
    how = f"by {last['folds']}-fold cross-validation on" if "folds" in last else "on"
    lines = [f"CIDEr-D {how} {last['inputs']:,} inputs that the model had not learnt from, with 95% intervals:"]
    for stage in scored:
        is_first = is_from_nothing and stage is stages[0]
        lines.append(f"  {stage_name(stage)}: {_change(stage['validation'], is_first)}")
    is_unchanged = all(stage["validation"]["step"] == 0 for stage in scored)
    earlier = [] if is_from_nothing or is_unchanged else scored[0]["validation"].get("before", {}).get("examples", [])
    for place, example in enumerate(last["examples"][:_EXAMPLES]):
        lines.append(f"  {example['id']}")
        lines += [f"    before: {one['caption']}" for one in earlier[place : place + 1]]
        lines.append(f"    {'after:  ' if earlier else ''}{example['caption']}")
    return "\n".join(map(printable, lines + _advice([stage["validation"] for stage in scored], is_from_nothing)))


def _change(validation: dict[str, Any], is_from_nothing: bool) -> str:
    low, high = validation["interval"]
    after = f"{validation['metrics']['cider_d']:.1f} ({low:.1f} to {high:.1f})"
    if validation["step"] == 0:
        return f"{after} before and after. Training did not clearly help, so the starting weights are kept."
    if is_from_nothing or "before" not in validation:
        return f"{after}, from nothing" if is_from_nothing else after
    (low, high), before = validation["gain_interval"], validation["before"]["cider_d"]
    change = f"{validation['metrics']['cider_d'] - before:+.1f} ({low:+.1f} to {high:+.1f})"
    return f"{before:.1f} before, {after} after: {change}" + (", which could be chance" if low <= 0 <= high else "")


def _advice(validations: list[dict[str, Any]], is_from_nothing: bool) -> list[str]:
    last, advice = validations[-1], []
    if last["inputs"] < FEW_INPUTS:
        advice.append(
            f"{last['inputs']} inputs are too few to tell models apart. Trust the captions that you read more than "
            f"these scores; a score needs {FEW_INPUTS} captioned inputs or more."
        )
    if last["commonest_share"] > _MOSTLY and last["inputs"] > 2:
        remedy = "start from the bundled model" if is_from_nothing else "check that they differ from input to input"
        advice.append(
            f"{last['commonest_share']:.0f}% of the inputs got the same caption, so the model hardly looks at them. "
            f"Check that the captions belong to their inputs, add more, or {remedy}."
        )
    return advice
