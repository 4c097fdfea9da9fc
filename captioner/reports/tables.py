"""The report's tables, and how a page, a terminal and a CSV file show them."""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from captioner.reports.findings import Estimate, Findings, Gain, Group
from captioner.studies.grid import OBJECTIVES
from dataset_scripts.tables.table import text_cell
from model_cards.card import stage_name
from model_cards.record import portable_id

Table = list[dict[str, Any]]

REWARD_KINDS = {"corpus": "Training captions", "samples": "Samples", "greedy": "Greedy captions"}
# A terminal has no room for these.
_OTHER_SCORES = {"bleu_4": "BLEU-4", "meteor": "METEOR", "rouge_l": "ROUGE-L"}


def _scores(group: Group) -> dict[str, Any]:
    by_seed = [f"{scores['cider_d']:.1f}" for scores in group.scores.values()]
    missing = [f"{count} {what}" for what, count in (("failed", group.failed), ("not run", group.unfinished)) if count]
    return {
        "CIDEr-D": group.cider,
        "Seeds": ", ".join(by_seed + missing) if missing or by_seed[1:] else None,
        **{label: group.mean(metric) for metric, label in _OTHER_SCORES.items()},
    }


def main_table(findings: Findings) -> Table:
    return [
        {
            "Captions": group.kind.label,
            "Objective": group.objective,
            **_scores(group),
            "Validation": group.mean_result("validation"),
            "Against XE": findings.gain(group, objective="xe"),
            "Against SCST": findings.gain(group, objective="scst") if group.kind.warm_up else None,
        }
        for group in findings.plain
    ]


def stage_table(findings: Findings) -> Table:
    """The main table of a single run. Only a stage whose weights were saved has scores on the given data."""
    if not findings.run:
        return []
    rows: Table = [{"Stage": "The start", **_scores(findings.start)}] if findings.start else []
    for stage in findings.run["stages"]:
        groups = (group for group in findings.plain for result in group.results.values() if result["stage"] is stage)
        group, validation = next(groups, None), stage["validation"]
        step = validation.get("step")
        rows.append(
            {
                "Stage": group.objective if group and group.kind.objective != "xe" else stage_name(stage),
                **(_scores(group) if group else {}),
                "Against the start": group and group.gain_over(findings.start),
                "Against XE": group and findings.gain(group, objective="xe"),
                "Validation": validation.get("metrics", {}).get("cider_d"),
                "Step kept": {None: None, 0: "none: discarded"}.get(step, f"{step} of {stage['steps']}"),
                "Learning rate": stage["settings"]["learning_rate"],
            }
        )
    return rows


def mixture_table(findings: Findings) -> Table:
    return [
        {
            **dict(zip(("m_l", "m_m", "m_h"), group.kind.mixture, strict=True)),
            "Captions": group.kind.label,
            **_scores(group),
            "Against the study's GPC": findings.gain(group, mixture=None),
        }
        for group in findings.groups.values()
        if group.kind.mixture
    ]


def task_table(findings: Findings) -> Table:
    return [
        {
            "Without": group.kind.without,
            "Captions": group.kind.label,
            "Objective": group.objective,
            **_scores(group),
            "Against the full model": findings.gain(group, without=None),
            "Rise in word loss": _rises_in_word_loss(group, findings.like(group, without=None)),
        }
        for group in findings.groups.values()
        if group.kind.without
    ]


def _rises_in_word_loss(group: Group, full: Group | None) -> str | None:
    """For each seed. RL does not try to lower the loss."""
    if full is None or group.kind.warm_up:
        return None
    pairs = [
        (result.get("word_loss"), full.results.get(seed, {}).get("word_loss")) for seed, result in group.results.items()
    ]
    return ", ".join(f"{own - other:+z.2f}" for own, other in pairs if own and other) or None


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
                    "Against all inputs": group.gain_over(widest),
                }
            )
    return rows


def reward_table(findings: Findings) -> Table:
    return [
        {
            "Captions": setting,
            "Kind": REWARD_KINDS[kind],
            "Mean reward": 100 * found["mean"],
            "Low, %": 100 * found["shares"][0],
            "Medium, %": 100 * found["shares"][1],
            "High, %": 100 * found["shares"][2],
        }
        for setting, noise in findings.noise.items()
        for kind, found in noise["rewards"].items()
    ]


def variance_table(findings: Findings) -> Table:
    return [
        {
            "Captions": setting,
            "Baseline": OBJECTIVES[name][0],
            "Baseline's variance": found["baseline"],
            "Advantage's variance": found["advantage"],
            "Gradient's variance": found["gradient"],
        }
        for setting, noise in findings.noise.items()
        for name, found in noise["variance"].items()
    ]


def tuning_table(findings: Findings) -> Table:
    return [
        {
            "Captions": run.cell.label,
            "Objective": run.cell.objective_label,
            "Times the default": f"{run.rate_factor:.3g}",
            "Learning rate": result.get("learning_rate"),
            "Validation": result.get("validation"),
            "Outcome": fate,
        }
        for run, (result, fate) in findings.trials.items()
    ]


def cell_table(findings: Findings) -> Table:
    rows = []
    for cell, outcome in findings.outcomes.items():
        result = outcome if isinstance(outcome, dict) else {}
        status = "finished" if result else "not run"
        rows.append(
            {
                "Captions": cell.label,
                "Objective": cell.objective_label,
                "Cell": cell.name,
                "Status": f"failed: {outcome}" if isinstance(outcome, str) else status,
                "CIDEr-D": findings.group_of(cell).scores.get(cell.seed, {}).get("cider_d"),
                "Validation": result.get("validation"),
                "Step kept": f"{result['step']} of {result['steps']}" if result.get("step") is not None else None,
                "Learning rate": result.get("learning_rate"),
                "Seconds": result.get("seconds"),
                "Decoding": result.get("decoding"),
            }
        )
    return rows


def caption_table(findings: Findings) -> Table:
    """Every scored caption. It is too long for the page."""
    return [
        {"Cell": cell.name, "Input": portable_id(name), "Caption": caption, "CIDEr-D": value}
        for cell, result in findings.outcomes.items()
        if isinstance(result, dict) and (scores := findings.group_of(cell).scores.get(cell.seed))
        for name, caption, value in zip(
            findings.inputs["ids"], result["captions"], scores["per_item"]["cider_d"], strict=True
        )
    ]


def columns_of(table: Table) -> list[str]:
    """Those that hold anything."""
    names = dict.fromkeys(name for row in table for name in row)
    return [name for name in names if any(row.get(name) is not None for row in table)]


def shown(value: Any, column: str = "") -> str:
    if isinstance(value, Gain):
        digits = 3 if value.p_value < 0.1 else 2
        p_value = "p ≤ 0.001" if value.p_value <= 0.001 else f"p = {value.p_value:.{digits}f}"
        return f"{value.mean:+z.1f} ({value.low:+z.1f} to {value.high:+z.1f}), {p_value}"
    if isinstance(value, Estimate):
        return f"{value.mean:.1f} ({value.low:.1f} to {value.high:.1f})"
    if isinstance(value, float) and column.endswith(("rate", "variance")):  # One decimal would show these as 0.
        return np.format_float_positional(value, precision=3, fractional=False, trim="-")
    if isinstance(value, float):
        return f"{value:.1f}"
    return "" if value is None else str(value)


def as_text(table: Table) -> str:
    columns = [name for name in columns_of(table) if name not in _OTHER_SCORES.values()]
    lines = [columns, *([shown(row.get(name), name).replace("≤", "<=") for name in columns] for row in table)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def write_csv(table: Table, path: Path) -> None:
    """An estimate takes a column for its mean, one for each end of its interval, and for a gain one for p."""
    columns: dict[str, list[Any]] = {}
    for name in columns_of(table):
        values = [row.get(name) for row in table]
        if not any(isinstance(value, Estimate) for value in values):
            columns[name] = [text_cell(value) if isinstance(value, str) else value for value in values]
            continue
        parts = {name: "mean", f"{name}, low": "low", f"{name}, high": "high"}
        if any(isinstance(value, Gain) for value in values):
            parts[f"{name}, p"] = "p_value"
        for title, part in parts.items():
            columns[title] = [getattr(value, part, None) for value in values]
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
