"""The sentences that a report opens with."""

from itertools import pairwise
from typing import Any

from caption_common.messages import counted
from captioner.reports.findings import Estimate, Findings, Group
from captioner.reports.tables import shown
from captioner.runs.scored_inputs import INCLUDED, LEFT_OUT, OUT_OF_FOLD
from captioner.runs.verdict import advice, changes_by_stage, whether_copying_does_as_well, whether_it_helped
from model_cards.card import is_from_nothing, kept_stages
from trainers.validation import FEW_INPUTS


def answers(findings: Findings) -> list[str]:
    if record := findings.run:
        return [
            *_whether_it_helped(findings, record),
            *whether_copying_does_as_well(record["stages"][-1]),
            *_on_the_data(findings),
            *_seen(findings),
            _what_it_learnt(record),
            *_in_training(findings, record),
        ]
    if not findings.settings:
        return ["No cell has finished, so there is nothing to compare."]
    captions = _more_captions(findings)
    training_inputs = counted(findings.best_at(findings.settings[0]).mean_result("inputs") or 0, "training input")
    return [
        " ".join([*captions[:1], _evidence(findings)]),
        *captions[1:],
        *_objectives(findings),
        *_budget(findings),
        f"All this holds for {training_inputs}. With many more or fewer, it may differ.",
        *_same_models(findings),
        *_seen(findings),
    ]


def _whether_it_helped(findings: Findings, record: dict[str, Any]) -> list[str]:
    """By the given data if it has both scores, and else by the run's own validation."""
    if findings.scored and kept_stages(record["stages"]) and (gain := findings.scored[-1].gain_over(findings.start)):
        if gain.is_clear:
            return ["Training helped." if gain.mean > 0 else "Training made these captions worse."]
        return ["Training made no clear difference to these captions."]
    run = record.get("run", {})
    return [whether_it_helped(record["stages"], run)] if changes_by_stage(record["stages"], run) else []


def _evidence(findings: Findings) -> str:
    seeds = min(len(findings.best_at(captions).scores) for captions in findings.settings)
    evidence = f"This rests on {findings.scored_inputs} and {counted(seeds, 'seed')}"
    if len(findings.inputs["references"]) < FEW_INPUTS or seeds == 1:
        return f"{evidence}, which is too little to rely on."
    return f"{evidence}."


def _same_models(findings: Findings) -> list[str]:
    sentences = []
    for earlier, later in pairwise(findings.settings):
        fewer, more = findings.best_at(earlier), findings.best_at(later)
        if fewer.mean_result("training_captions") == more.mean_result("training_captions"):
            sentences.append(
                f"No input has over {fewer.kind.label}, so that and {more.kind.label} train the same models."
            )
    for group in findings.plain:
        if group.kind.warm_up and (seeds := [str(seed) for seed, one in group.results.items() if one["step"] == 0]):
            sentences.append(
                f"With {group.kind.label} and {'seeds' if seeds[1:] else 'seed'} {', '.join(seeds)}, "
                f"{group.objective} never beat its start, so it is the same model as XE."
            )
    return sentences


def _what_it_learnt(record: dict[str, Any]) -> str:
    start = record.get("run", {}).get("settings", {}).get("init")
    origin = "the bundled model" if start == "bundled" else start or "nothing"
    if not start and not is_from_nothing(record.get("run", {})):
        origin = record["model"]["backbone"]
    if not (kept := kept_stages(record["stages"])):
        return f"This run started from {origin}, and kept those weights: training did not clearly improve on them."
    data = max(kept, key=lambda stage: (stage["objective"] != "text", stage["data"]["captions"]))["data"]
    by_model = f" ({data['model_labelled']:,} model-labelled)" if "model_labelled" in data else ""
    return (
        f"This run learnt from {counted(data['inputs'], 'input')} with {counted(data['captions'], 'caption')}"
        f"{by_model}, starting from {origin}."
    )


def _on_the_data(findings: Findings) -> list[str]:
    """Every score here is on the same inputs."""
    if not findings.scored:
        return []
    inputs = findings.scored_inputs
    if findings.split == OUT_OF_FOLD:
        inputs = counted(len(findings.inputs["ids"]), "training input")
        inputs += ", each captioned out of fold by a model that had not learnt from it"
    final, start = findings.scored[-1], findings.start
    if start and (gain := final.gain_over(start)):
        scores = f"{shown(start.cider)} before training and {shown(final.cider)} after"
        sentences = [f"On {inputs}, CIDEr-D is {scores}. That is {_amount(gain)}{_doubt(gain)}"]
    else:
        sentences = [f"On {inputs}, CIDEr-D is {shown(final.cider)}."]
    if gain := findings.gain(final, objective="xe"):
        sentences.append(f"There, {final.objective} adds {_amount(gain)} to XE{_doubt(gain)}")
    return sentences


def _doubt(gain: Estimate) -> str:
    return "." if gain.is_clear or gain.low == gain.high else ", which could be chance."


def _seen(findings: Findings) -> list[str]:
    if left_out := findings.counts.get(LEFT_OUT):
        inputs = "1 more input was" if left_out == 1 else f"{left_out:,} more inputs were"
        return [f"{inputs} left out, since training had seen the same or a copy."]
    if included := findings.counts.get(INCLUDED):
        return [f"Training had seen {included:,} of those inputs or their copies, which flatters the score."]
    return []


def _in_training(findings: Findings, record: dict[str, Any]) -> list[str]:
    """The run's own verdict."""
    if not (lines := changes_by_stage(record["stages"], record.get("run", {}))):
        return ["Training validated nothing."]
    if findings.split == OUT_OF_FOLD and len(record["stages"]) == 1:  # Its own scores have just been given.
        return [*lines[2:], *advice(record)]
    changes = " ".join(line if line.endswith(".") else f"{line}." for line in lines[1:])
    return [f"Training measured {lines[0]} {changes}", *advice(record)]


def _amount(found: Estimate) -> str:
    return f"{found.mean:+z.1f} CIDEr-D ({found.low:+z.1f} to {found.high:+z.1f})"


def _per_input(group: Group) -> float:
    return (group.mean_result("training_captions") or 0) / (group.mean_result("inputs") or 1)


def _captions(group: Group) -> str:
    count = f"{_per_input(group):.2g}" if _per_input(group) < 10 else f"{_per_input(group):.0f}"
    return "1 caption" if count == "1" else f"{count} captions"


def _more_captions(findings: Findings) -> list[str]:
    best = [findings.best_at(captions) for captions in findings.settings]
    if len(best) == 1:
        return [
            f"With {_captions(best[0])} per input, {best[0].objective} reaches CIDEr-D {shown(best[0].cider)}.",
            "What another caption per input buys is not measured: that takes a study with two numbers of captions.",
        ]
    sentences = []
    for fewer, more in pairwise(best):
        if found := more.gain_over(fewer):
            added = _per_input(more) - _per_input(fewer)
            each = f", or {found.mean / added:+z.1f} for each added caption" if added > 1.05 else ""
            doubt = "" if found.is_clear else " That could be chance."
            sentences.append(
                f"Going from {_captions(fewer)} per input to {_captions(more).split()[0]} buys {_amount(found)}{each}."
                + doubt
            )
    return sentences


def _objectives(findings: Findings) -> list[str]:
    fewest = {group.kind.objective: group for group in findings.plain if group.kind.captions == findings.settings[0]}
    pairs = [(name, "xe") for name in fewest if name != "xe"] + [("gpc", "scst")]
    clauses = []
    for name, other in pairs:
        if found := name in fewest and fewest[name].gain_over(fewest.get(other)):
            verb = "does not clearly differ from"
            if found.is_clear:
                verb = "beats" if found.mean > 0 else "is worse than"
            clauses.append(f"{fewest[name].objective} {verb} {fewest[other].objective}: {_amount(found)}.")
    captions = _captions(findings.best_at(findings.settings[0]))
    return [f"With {captions} per input, {' '.join(clauses)}"] if clauses else []


def _budget(findings: Findings) -> list[str]:
    widest = findings.best_at(findings.settings[0])
    fewer = [group for group in findings.groups.values() if group.kind.inputs and group.scores]
    # The objective that validated best, if the question was asked of it; and the most captions per input.
    fewer.sort(key=lambda group: (group.kind.objective != widest.kind.objective, group.kind.inputs))
    other = fewer and findings.like(fewer[0], inputs=None, captions=widest.kind.captions)
    if not (other and (found := other.gain_over(fewer[0]))):
        return []
    verdict = "neither way is clearly better"
    if found.is_clear:
        verdict = "label more inputs" if found.mean > 0 else "write more captions for fewer inputs"
    return [
        f"For the same number of captions, {verdict}: {other.mean_result('inputs'):,.0f} inputs with "
        f"{_captions(other)} each score {_amount(found)} against {fewer[0].mean_result('inputs'):,.0f} with "
        f"{_captions(fewer[0])}, under {other.objective}."
    ]
