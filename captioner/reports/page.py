"""Writes a report: one page that needs no other file, with some captions beside their pictures, and PNG and CSV."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from caption_common.atomic import new_folder
from caption_common.messages import counted
from caption_metrics import Facts
from caption_metrics.diagnostics import describe_words, mistakes_in
from caption_metrics.tokenizers import plain_words
from captioner.reports import charts, tables
from captioner.reports.answers import answers
from captioner.reports.findings import Findings
from dataset_scripts.schema import is_locator
from dataset_scripts.thumbnails import as_jpeg, small_frames
from model_cards.record import portable_id
from modeling_captioning.media import MediaError

PAGE_NAME = "report.html"
_CHARTS = {
    "scores": charts.scores_chart,
    "rewards": charts.rewards_chart,
    "variance": charts.variance_chart,
    "curves": charts.curves_chart,
}
_TABLES = {
    "scores": tables.main_table,
    "stages": tables.stage_table,
    "mixtures": tables.mixture_table,
    "tasks": tables.task_table,
    "budget": tables.budget_table,
    "rewards": tables.reward_table,
    "variance": tables.variance_table,
    "tuning": tables.tuning_table,
    "cells": tables.cell_table,
    "captions": tables.caption_table,
}
_SHOWN, _SIDE, _REFERENCES = 6, 320, 5
_CONFUSIONS, _SHOWN_OF_A_CONFUSION = 3, 3


def require_replaceable(folder: Path) -> None:
    """A report replaces its whole folder, so that folder may hold only an earlier report."""
    ours = {PAGE_NAME, ".DS_Store", *(f"{name}.png" for name in _CHARTS), *(f"{name}.csv" for name in _TABLES)}
    found = {entry.name for entry in folder.glob("*")}
    if folder.is_file() or found - ours or (found - {".DS_Store"} and PAGE_NAME not in found):
        raise FileExistsError(f"{folder} holds something that is not a report. Choose another --output-dir.")
    if folder.resolve() == Path.cwd():
        raise ValueError("A report replaces its folder, so --output-dir cannot be the current one. Name a new folder.")


def write_report(findings: Findings, folder: Path) -> Path:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(shown=tables.shown, columns=tables.columns_of, counted=counted)
    with new_folder(folder.resolve()) as staging:
        pictures = {}
        for name, draw in _CHARTS.items():
            if figure := draw(findings):
                figure.savefig(staging / f"{name}.png")
                pictures[name] = _data_url("image/png", (staging / f"{name}.png").read_bytes())
        filled = {name: table for name, make in _TABLES.items() if (table := make(findings))}
        for name, table in filled.items():
            tables.write_csv(table, staging / f"{name}.csv")
        gallery = gallery_of(findings)
        # Without the data, a run's record still holds what its validation found.
        recorded = findings.run["stages"][-1]["validation"] if findings.run else {}
        mistakes = gallery.mistakes if gallery else recorded
        page = environment.get_template("page.html").render(
            findings=findings,
            answers=answers(findings),
            charts=pictures,
            tables=filled,
            gallery=gallery,
            columns=mistakes.get("columns"),
            word_use=describe_words(mistakes),
            noise=next(iter(findings.noise.values()), None),
            failed=sum(group.failed for group in findings.groups.values()),
            unfinished=sum(group.unfinished for group in findings.groups.values()),
        )
        (staging / PAGE_NAME).write_text(page, encoding="utf-8", errors="backslashreplace")
    return folder / PAGE_NAME


@dataclass
class Gallery:
    """One model's mistakes, and its worst, best and most changed captions."""

    model: str
    sections: dict[str, list[dict[str, Any]]]
    confusions: dict[str, list[dict[str, Any]]]
    mistakes: dict[str, Any]


def gallery_of(findings: Findings) -> Gallery | None:
    """Of the first seed of the RL objective that validated best with the fewest captions; or else of XE."""
    scored = [group for group in findings.scored if group.kind.captions == findings.scored[0].kind.captions]
    if not scored:
        return None
    group = max(scored, key=lambda group: (group.kind.objective != "xe", group.mean_result("validation") or 0))
    seed = next(iter(group.scores))
    warm_up = findings.like(group, objective="xe")
    shown = [warm_up, group] if warm_up and warm_up is not group and seed in warm_up.scores else [group]
    names, has_rl = [own.objective for own in shown], len(shown) > 1
    texts = [own.results[seed]["captions"] for own in shown]
    if findings.start and findings.captions_before:
        names = ["Before", *(names if len(names) > 1 else ["After"])]
        shown, texts = [findings.start, *shown], [findings.captions_before, *texts]
    scores, inputs = [own.per_input([seed])[0] for own in shown], findings.inputs

    def example(row: int) -> dict[str, Any]:
        return {
            "id": portable_id(inputs["ids"][row]),
            "picture": _thumbnail(inputs["files"][row]),
            "references": inputs["references"][row][:_REFERENCES],
            "captions": [
                {"by": name, "text": own[row], "score": values[row]}
                for name, own, values in zip(names, texts, scores, strict=True)
            ],
        }

    rows = _worst_and_best(scores[-1], texts[-1], inputs["references"])
    if has_rl:
        change = np.abs(scores[-1] - scores[-2])
        rows["Most changed by RL"] = [row for row in np.argsort(-change, kind="stable")[:_SHOWN] if change[row]]
    sections = {title: [example(row) for row in own] for title, own in rows.items() if own}
    mistakes = mistakes_in(texts[-1], inputs["references"], findings.facts)
    confused = _confused_rows(findings.facts, texts[-1], mistakes.get("columns", {}))
    confusions = {title: [example(row) for row in own[:_SHOWN_OF_A_CONFUSION]] for title, own in confused.items()}
    model = "" if findings.run else f"{group.objective}, {group.kind.label}, seed {seed}."
    return Gallery(model, sections, confusions, mistakes)


def _worst_and_best(scores: np.ndarray, captions: list[str], references: list[list[str]]) -> dict[str, list[int]]:
    """A caption with the very words of a person's is never among the worst, whatever its score."""
    ranked, count = np.argsort(-scores, kind="stable").tolist(), min(_SHOWN, max(1, len(scores) // 2))
    imperfect = [row for row in ranked if plain_words(captions[row]) not in map(plain_words, references[row])]
    worst = imperfect[::-1][:count]
    return {"Worst": worst, "Best": [row for row in ranked if row not in worst][:count]}


def _confused_rows(facts: Facts, captions: list[str], columns: dict[str, Any]) -> dict[str, list[int]]:
    """The rows of each column's commonest confusions, by a title. The column that is most often wrong comes first."""
    wrong, confused = facts.wrong(captions), {}
    for name, counts in sorted(columns.items(), key=lambda column: -column[1]["wrong"]):
        repeated = [confusion for confusion in counts["confusions"] if confusion["count"] > 1]
        for confusion in repeated[:_CONFUSIONS] or counts["confusions"][:1]:
            value, written = confusion["value"], confusion["written"]
            confused[f"{name}: “{written}” for “{value}” ({confusion['count']:,})"] = [
                row
                for row, found in enumerate(wrong)
                if name in found and (found[name].value, found[name].others[0]) == (value, written)
            ]
    return confused


def _thumbnail(file: str) -> str | None:
    """As a data URL; empty for stored features, and None if the file has gone."""
    if is_locator(file):
        return ""
    try:
        return _data_url("image/jpeg", as_jpeg(small_frames(file, 1, _SIDE)[0]))
    except MediaError:
        return None


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
