"""The report's tables. Each is shown on the page and written as CSV."""

import csv
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from caption_cli.reports.findings import Findings, Group
from caption_cli.reports.statistics import Estimate
from caption_cli.studies.grid import OBJECTIVES
from caption_cli.table_text import text_cell
from model_cards.record import portable_id

REWARD_KINDS = {"corpus": "Training captions", "samples": "Samples", "greedy": "Greedy captions"}
_OTHER_SCORES = {"bleu_4": "BLEU-4", "meteor": "METEOR", "rouge_l": "ROUGE-L"}


class Gain(Estimate):
    """A difference between two systems."""


@dataclass
class Table:
    rows: list[dict[str, Any]]

    @cached_property
    def columns(self) -> list[str]:
        """Those that hold anything."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]


def shown(value: Any) -> str:
    if isinstance(value, Gain):
        p_value = "p ≤ 0.001" if value.p_value <= 0.001 else f"p = {value.p_value:.{3 if value.p_value < 0.1 else 2}f}"
        return f"{value.mean:+.1f} ({value.low:+.1f} to {value.high:+.1f}), {p_value}"
    if isinstance(value, Estimate):
        return f"{value.mean:.1f} ({value.low:.1f} to {value.high:.1f})"
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 1 or value == 0 else f"{value:.3g}"
    return "" if value is None else str(value)


def gain(group: Group | None, other: Group | None) -> Gain | None:
    found = group and group.gain_over(other)
    return Gain(*found) if found else None


def _scores(group: Group) -> dict[str, Any]:
    by_seed = [f"{scores['cider_d']:.1f}" for scores in group.scores.values()]
    missing = [f"{count} {what}" for what, count in (("failed", group.failed), ("not run", group.unfinished)) if count]
    return {
        "CIDEr-D": group.cider,
        "Seeds": ", ".join(by_seed + missing) if missing or by_seed[1:] else None,
        **{label: group.mean(metric) for metric, label in _OTHER_SCORES.items()},
    }


def main_table(findings: Findings) -> Table:
    rows = [
        {
            "Captions": group.kind.setting,
            "Objective": group.objective,
            **_scores(group),
            "Validation": group.mean_result("validation"),
            "Against XE": gain(group, findings.like(group, objective="xe")),
            "Against SCST": gain(group, findings.like(group, objective="scst")) if group.kind.warm_up else None,
        }
        for group in findings.plain
    ]
    return Table(rows)


def mixture_table(findings: Findings) -> Table:
    rows = [
        {
            **dict(zip(("m_l", "m_m", "m_h"), group.kind.mixture, strict=True)),
            "Captions": group.kind.setting,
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
            "Captions": group.kind.setting,
            "Objective": group.objective,
            **_scores(group),
            "Against the full model": gain(group, findings.like(group, without=None)),
        }
        for group in findings.groups.values()
        if group.kind.without
    ]
    return Table(rows)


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
                    "Captions": group.kind.setting,
                    "Inputs": inputs and round(inputs),
                    "Captions in all": captions and round(captions),
                    **_scores(group),
                    "Against all inputs": gain(group, widest),
                }
            )
    return Table(rows)


def measured_noise(findings: Findings) -> dict[str, dict[str, Any]]:
    """For each setting that has it."""
    results = ((group, result) for group in findings.plain for result in group.results.values())
    return {group.kind.setting: result["noise"] for group, result in results if "noise" in result}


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
            "Captions": trial["cell"].setting,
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


def as_text(table: Table) -> str:
    columns = [name for name in table.columns if name not in _OTHER_SCORES.values()]
    lines = [columns, *([shown(row.get(name)).replace("≤", "<=") for name in columns] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def write_csv(table: Table, path: Path) -> None:
    """An estimate takes a column for its mean, one for each end of its interval, and for a gain one for p."""
    rows = []
    for row in table.rows:
        flat: dict[str, Any] = {}
        for name in table.columns:
            if isinstance(value := row.get(name), Estimate):
                flat |= {name: value.mean, f"{name}, low": value.low, f"{name}, high": value.high}
                flat |= {f"{name}, p": value.p_value} if isinstance(value, Gain) else {}
            else:
                flat[name] = text_cell(value) if isinstance(value, str) else value
        rows.append(flat)
    parts = (f"{name}{part}" for name in table.columns for part in ("", ", low", ", high", ", p"))
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, [name for name in parts if any(name in row for row in rows)])
        writer.writeheader()
        writer.writerows(rows)
