"""One run of `captioner train`, in the form that the charts and tables of a study take."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

from caption_metrics.scoring import choose_tokenizer
from captioner.reports.findings import Findings
from captioner.runs.data import read_annotations, source_name, with_context_of
from captioner.runs.folder import RunFolder
from captioner.runs.scored_inputs import Request, ScoredModel, as_trained_on, choose_inputs, validation_scoring
from captioner.runs.settings import BUNDLED, VLM
from captioner.studies.cell_result import captions_of, load_trained, noise_of, summary_of
from captioner.studies.folder import Json
from captioner.studies.grid import OBJECTIVES, Cell
from dataset_scripts.attributes import facts_of
from dataset_scripts.loading import to_datasets
from model_cards.card import kept_stages
from modeling_captioning.bundled import load_bundled
from trainers.adapters.rows import with_captions

logger = logging.getLogger(__name__)

_NOISE_BATCHES = 8


def run_findings(folder: Path, source: Any, read_options: Json, args: Any, metrics: Sequence[str]) -> Findings:
    run = RunFolder(folder)
    record = run.record()
    record["stages"] = record["stages"][record.get("run", {}).get("earlier_stages", 0) :]
    on_pictures = [stage for stage in record["stages"] if stage["objective"] != "text"]
    if not on_pictures:
        raise ValueError(f"{folder} has no training on pictures to report. Give a folder that `captioner train` wrote.")
    begun = record.get("run", {})  # A trainer that was used alone records no run.
    settings, seed = begun.get("settings", {}), on_pictures[-1]["settings"]["seed"]
    # Of two rounds with one objective, the one that its weights come from.
    stages = {_objective_of(stage): stage for stage in reversed(on_pictures)}
    stages |= {_objective_of(stage): stage for stage in kept_stages(on_pictures)}
    cells = {objective: Cell(objective, settings.get("captions_per_image"), seed) for objective in stages}
    results = {name: summary_of({**record, "stages": [stage]}) | {"stage": stage} for name, stage in stages.items()}
    name = record["stages"][-1]["data"]["name"] or folder.resolve().name
    findings = Findings(name, "validation", "ptb", {}, {cells[key]: results[key] for key in stages}, metrics=metrics)
    findings.run = record
    if source is None:
        logger.info("With --data, the report also has test scores, and the worst captions beside their pictures.")
        return findings

    adapter = load_trained(folder)
    read_options = with_context_of(adapter.context_columns, read_options)
    data = to_datasets(read_annotations(source, read_options, settings.get("model")))
    adapter.require_fitting(data)
    request = Request(args.split, args.max_inputs, settings.get("skip_unusable", False), args.whole_split)
    chosen = choose_inputs(
        data, source_name(source), ScoredModel(str(folder), adapter.seen(), adapter.record()), request
    )
    rows, last = with_captions(chosen.rows, chosen.split), _objective_of(on_pictures[-1])
    findings.split, findings.counts = chosen.split, chosen.counts
    _describe_inputs(findings, rows)
    findings.facts = facts_of(rows, *data.values())
    if chosen.out_of_fold:
        results[last]["captions"] = chosen.out_of_fold.captions
        findings.captions_before = chosen.out_of_fold.captions_before
        return findings

    if chosen.split == "validation" and chosen.train and begun:
        findings.tokenizer, findings.frequencies = validation_scoring(rows, chosen.train, begun)
    batch_size = on_pictures[-1]["settings"]["batch_size"]
    results[last]["captions"] = captions_of(adapter, rows, batch_size)
    if settings.get("init") == BUNDLED:  # The record does not say where any other start lies.
        findings.captions_before = captions_of(load_trained(load_bundled()), rows, batch_size)
    elif settings.get("model") == VLM and not settings.get("init"):
        with adapter.model.as_published():
            findings.captions_before = captions_of(adapter, rows, batch_size)
    noise_batches = _NOISE_BATCHES * (last != "xe") if args.noise_batches is None else args.noise_batches
    if last != "xe" and "xe" in stages and run.xe_model.is_dir():
        adapter, last = load_trained(run.xe_model), "xe"
        results["xe"]["captions"] = captions_of(adapter, rows, batch_size)
    if chosen.train and noise_batches > 0 and len(train := as_trained_on(chosen.train, begun)) > 1:
        reward = {"reward": "cider_d", "tokenizer": findings.tokenizer}
        splits = DatasetDict(train=train, validation=rows)
        results[last]["noise"] = noise_of(adapter, splits, batch_size, noise_batches, **reward)
    return findings


def _objective_of(stage: Json) -> str:
    trained = {"objective": stage["objective"], "baseline": stage["settings"].get("baseline")}
    named = (name for name, (_, flags) in OBJECTIVES.items() if {"baseline": None, **flags} == trained)
    return next(named, "leave-one-out" if stage["objective"] == "rloo" else stage["objective"])


def _describe_inputs(findings: Findings, rows: Dataset) -> None:
    findings.data = rows.info.dataset_name or findings.data
    findings.inputs = {"ids": rows["id"][:], "files": rows["file"][:], "references": rows["captions"][:]}
    findings.tokenizer = choose_tokenizer("auto", [caption for texts in rows["captions"][:] for caption in texts])
