"""Writes a report: one page that needs no other file, and its charts and tables beside it."""

from pathlib import Path

import jinja2

from caption_common.atomic import new_folder
from caption_metrics.mistakes import describe_words
from captioner.reports import charts, tables
from captioner.reports.answers import answers
from captioner.reports.findings import Findings
from captioner.reports.gallery import data_url, gallery_of
from captioner.reports.table_formats import shown, write_csv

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
    environment.filters["shown"] = shown
    with new_folder(folder.resolve()) as staging:
        pictures = {}
        for name, draw in _CHARTS.items():
            if figure := draw(findings):
                figure.savefig(staging / f"{name}.png")
                pictures[name] = data_url("image/png", (staging / f"{name}.png").read_bytes())
        filled = {name: table for name, make in _TABLES.items() if (table := make(findings)).rows}
        for name, table in filled.items():
            write_csv(table, staging / f"{name}.csv")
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
            noise=next(iter(tables.measured_noise(findings).values()), None),
            failed=sum(group.failed for group in findings.groups.values()),
            unfinished=sum(group.unfinished for group in findings.groups.values()),
        )
        (staging / PAGE_NAME).write_text(page, encoding="utf-8", errors="backslashreplace")
    return folder / PAGE_NAME
