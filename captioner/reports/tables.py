"""The report's tables. Each is shown on the page and written as CSV."""

from typing import Any

from captioner.reports.findings import Findings, Group
from captioner.reports.table_formats import OTHER_SCORES, Gain, Table
from captioner.studies.grid import OBJECTIVES
from model_cards.card import stage_name
from model_cards.record import portable_id

REWARD_KINDS = {"corpus": "Training captions", "samples": "Samples", "greedy": "Greedy captions"}


def gain(group: Group | None, other: Group | None) -> Gain | None:
    found = group and group.gain_over(other)
    return Gain(*found) if found else None


def _scores(group: Group) -> dict[str, Any]:
    by_seed = [f"{scores['cider_d']:.1f}" for scores in group.scores.values()]
    missing = [f"{count} {what}" for what, count in (("failed", group.failed), ("not run", group.unfinished)) if count]
    return {
        "CIDEr-D": group.cider,
        "Seeds": ", ".join(by_seed + missing) if missing or by_seed[1:] else None,
        **{label: group.mean(metric) for metric, label in OTHER_SCORES.items()},
    }


def main_table(findings: Findings) -> Table:
    rows = [
        {
            "Captions": group.kind.label,
            "Objective": group.objective,
            **_scores(group),
            "Validation": group.mean_result("validation"),
            "Against XE": gain(group, findings.like(group, objective="xe")),
            "Against SCST": gain(group, findings.like(group, objective="scst")) if group.kind.warm_up else None,
        }
        for group in findings.plain
    ]
    return Table(rows)


def stage_table(findings: Findings) -> Table:
    """The main table of a single run. Only a stage whose weights were saved has scores on the given data."""
    if not findings.run:
        return Table([])
    rows: list[dict[str, Any]] = [{"Stage": "The start", **_scores(findings.start)}] if findings.start else []
    for stage in findings.run["stages"]:
        groups = (group for group in findings.plain for result in group.results.values() if result["stage"] is stage)
        group, validation = next(groups, None), stage["validation"]
        step = validation.get("step")
        rows.append(
            {
                "Stage": group.objective if group and group.kind.objective != "xe" else stage_name(stage),
                **(_scores(group) if group else {}),
                "Against the start": gain(group, findings.start),
                "Against XE": group and gain(group, findings.like(group, objective="xe")),
                "Validation": validation.get("metrics", {}).get("cider_d"),
                "Step kept": {None: None, 0: "none: discarded"}.get(step, f"{step} of {stage['steps']}"),
                "Learning rate": stage["settings"]["learning_rate"],
            }
        )
    return Table(rows)


def mixture_table(findings: Findings) -> Table:
    rows = [
        {
            **dict(zip(("m_l", "m_m", "m_h"), group.kind.mixture, strict=True)),
            "Captions": group.kind.label,
            **_scores(group),
            "Against the study's GPC": gain(group, findings.like(group, mixture=None)),
        }
        for group in findings.groups.values()
        if group.kind.mixture
    ]
    return Table(rows)


def task_table(findings: Findings) -> Table:
    rows = [
        {
            "Without": group.kind.without,
            "Captions": group.kind.label,
            "Objective": group.objective,
            **_scores(group),
            "Against the full model": gain(group, findings.like(group, without=None)),
            "Rise in word loss": _rises_in_word_loss(group, findings.like(group, without=None)),
        }
        for group in findings.groups.values()
        if group.kind.without
    ]
    return Table(rows)


def _rises_in_word_loss(group: Group, full: Group | None) -> str | None:
    """For each seed. RL does not try to lower the loss."""
    if full is None or group.kind.warm_up:
        return None
    pairs = [
        (result.get("word_loss"), full.results.get(seed, {}).get("word_loss")) for seed, result in group.results.items()
    ]
    return ", ".join(f"{own - other:+.2f}" for own, other in pairs if own and other) or None


def budget_table(findings: Findings) -> Table:
    rows = []
    fewer = [group for group in findings.groups.values() if group.kind.inputs]
    for objective in dict.fromkeys(group.kind.objective for group in fewer):
        widest = next(group for group in findings.plain if group.kind.objective == objective)
        for group in (widest, *(group for group in fewer if group.kind.objective == objective)):
            inputs, captions = group.mean_result("inputs"), group.mean_result("training_captions")
            rows.append(
                {
                    "Objective": group.objective,
                    "Captions": group.kind.label,
                    "Inputs": inputs and round(inputs),
                    "Captions in all": captions and round(captions),
                    **_scores(group),
                    "Against all inputs": gain(group, widest),
                }
            )
    return Table(rows)


def measured_noise(findings: Findings) -> dict[str, dict[str, Any]]:
    """For each setting that has it. It says something about RL alone."""
    if not findings.run and all(cell.objective == "xe" for cell in findings.outcomes):
        return {}
    results = ((group, result) for group in findings.plain for result in group.results.values())
    return {group.kind.label: result["noise"] for group, result in results if "noise" in result}


def reward_table(findings: Findings) -> Table:
    rows = [
        {
            "Captions": setting,
            "Kind": REWARD_KINDS[kind],
            "Mean reward": 100 * found["mean"],
            **{
                f"{name}, %": 100 * share
                for name, share in zip(("Low", "Medium", "High"), found["shares"], strict=True)
            },
        }
        for setting, noise in measured_noise(findings).items()
        for kind, found in noise["rewards"].items()
    ]
    return Table(rows)


def variance_table(findings: Findings) -> Table:
    rows = [
        {
            "Captions": setting,
            "Baseline": OBJECTIVES[name][0],
            "Baseline's variance": found["baseline"],
            "Advantage's variance": found["advantage"],
            "Gradient's variance": found["gradient"],
        }
        for setting, noise in measured_noise(findings).items()
        for name, found in noise["variance"].items()
    ]
    return Table(rows)


def tuning_table(findings: Findings) -> Table:
    rows = [
        {
            "Captions": trial["cell"].label,
            "Objective": OBJECTIVES[trial["cell"].objective][0],
            "Times the default": f"{trial['factor']:.3g}",
            "Learning rate": (trial["result"] or {}).get("learning_rate"),
            "Validation": (trial["result"] or {}).get("validation"),
            "Outcome": "failed" if trial["failed"] else "chosen" * trial["chosen"] if trial["result"] else "not run",
        }
        for trial in findings.trials
    ]
    return Table(rows)


def cell_table(findings: Findings) -> Table:
    rows = []
    for cell, outcome in findings.outcomes.items():
        result = outcome if isinstance(outcome, dict) else {}
        rows.append(
            {
                "Captions": cell.label,
                "Objective": OBJECTIVES[cell.objective][0],
                "Cell": cell.name,
                "Status": "finished" if result else "not run" if outcome is None else f"failed: {outcome}",
                "CIDEr-D": findings.group_of(cell).scores.get(cell.seed, {}).get("cider_d"),
                "Validation": result.get("validation"),
                "Step kept": f"{result['step']} of {result['steps']}" if result.get("step") is not None else None,
                "Learning rate": result.get("learning_rate"),
                "Seconds": result.get("seconds"),
                "Decoding": result.get("decoding"),
            }
        )
    return Table(rows)


def caption_table(findings: Findings) -> Table:
    """Every scored caption. It is too long for the page."""
    rows = [
        {"Cell": cell.name, "Input": portable_id(name), "Caption": caption, "CIDEr-D": value}
        for cell, result in findings.outcomes.items()
        if isinstance(result, dict) and (scores := findings.group_of(cell).scores.get(cell.seed))
        for name, caption, value in zip(
            findings.inputs["ids"], result["captions"], scores["per_item"]["cider_d"], strict=True
        )
    ]
    return Table(rows)
