"""The sentences that a report opens with."""

from itertools import pairwise
from typing import Any

from captioner.reports.findings import Findings, Group
from captioner.reports.statistics import Estimate


def answers(findings: Findings) -> list[str]:
    if findings.run:
        return _of_one_run(findings, findings.run)
    if not findings.settings:
        return ["No cell has finished, so there is nothing to compare."]
    return [*_more_captions(findings), *_objectives(findings), *_budget(findings)]


def _of_one_run(findings: Findings, record: dict[str, Any]) -> list[str]:
    first, data = record["stages"][0], record["stages"][-1]["data"]
    start = record.get("run", {}).get("settings", {}).get("init")
    origin = "the bundled model" if start == "bundled" else start or "nothing"
    sentences = [
        f"This run learnt from {data['inputs']:,} inputs with {data['captions']:,} captions, starting from {origin}."
    ]
    if start and (before := first["validation"].get("before")):
        sentences.append(f"Before training, validation CIDEr-D was {before['cider_d']:.1f}.")
    for group in findings.plain:
        validation, gain = group.mean_result("validation"), group.gain_over(findings.like(group, objective="xe"))
        reached = "has no validation score" if validation is None else f"reaches validation CIDEr-D {validation:.1f}"
        if found := group.cider:
            reached = (
                f"reaches CIDEr-D {found.mean:.1f} ({found.low:.1f} to {found.high:.1f}) on the {findings.split} inputs"
            )
        sentences.append(f"{group.objective} {reached}.")
        if group.mean_result("step") == 0:
            sentences[-1] += " No step beat its starting weights, so those were kept."
        elif gain:
            sentences[-1] += f" That is {_amount(gain)} on XE" + ("." if gain.is_clear else ", which could be chance.")
    return sentences


def _amount(found: Estimate) -> str:
    return f"{found.mean:+.1f} CIDEr-D ({found.low:+.1f} to {found.high:+.1f})"


def _per_input(group: Group) -> float:
    return (group.mean_result("training_captions") or 0) / (group.mean_result("inputs") or 1)


def _captions(group: Group) -> str:
    count = f"{_per_input(group):.2g}" if _per_input(group) < 10 else f"{_per_input(group):.0f}"
    return "1 caption" if count == "1" else f"{count} captions"


def _more_captions(findings: Findings) -> list[str]:
    best = [findings.best_at(captions) for captions in findings.settings]
    if len(best) == 1:
        group, validation = best[0], best[0].mean_result("validation")
        reached = "has no validation score" if validation is None else f"reaches validation CIDEr-D {validation:.1f}"
        if group.cider:
            reached = f"reaches CIDEr-D {group.cider.mean:.1f} ({group.cider.low:.1f} to {group.cider.high:.1f})"
        return [
            f"With {_captions(group)} per input, {group.objective} {reached}.",
            "What another caption per input buys is not measured: that takes a study with two numbers of captions.",
        ]
    sentences = []
    for fewer, more in pairwise(best):
        if found := more.gain_over(fewer):
            added = _per_input(more) - _per_input(fewer)
            each = f", or {found.mean / added:+.1f} for each added caption" if added > 1.05 else ""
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
            verb = (
                ("beats" if found.mean > 0 else "is worse than") if found.is_clear else "does not clearly differ from"
            )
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
