"""One run of `captioner train`, as a study of one or two cells."""

import argparse
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from datasets import DatasetDict

from caption_cli.data_arguments import data_options
from caption_cli.reports.findings import Findings
from caption_cli.run_data import SUBSET_SEED, read_data, training_data
from caption_cli.run_folder import RunFolder
from caption_cli.scored_split import choose_split
from caption_cli.settings import Settings
from caption_cli.studies.cell_result import captions_of, load_trained, noise_of, summary_of
from caption_cli.studies.folder import Json
from caption_cli.studies.grid import OBJECTIVES, Cell
from caption_metrics.scoring import choose_tokenizer
from dataset_scripts.checking import require_usable
from dataset_scripts.selection import keep_inputs
from trainers.examples import with_captions

logger = logging.getLogger(__name__)


def run_findings(args: argparse.Namespace, metrics: Sequence[str]) -> Findings:
    run = RunFolder(args.source)
    record = run.record()
    if not record["stages"]:
        raise ValueError(f"{args.source} has no training to report. Give a folder that `captioner train` wrote.")
    saved = record.get("run", {}).get("settings", {})
    known = {entry.name for entry in dataclasses.fields(Settings)}
    settings = Settings(**{name: value for name, value in saved.items() if name in known})
    # The last stage of each objective. Only the very last, and the XE before it, have a model in the folder.
    stages = {_objective_of(stage): {**record, "stages": [stage]} for stage in record["stages"]}
    folders = {"xe": run.xe_model} if run.xe_model.is_dir() else {}
    folders[_objective_of(record["stages"][-1])] = run.path
    cells = {objective: Cell(objective, settings.captions_per_image, settings.seed) for objective in stages}
    results = {objective: summary_of(stage) for objective, stage in stages.items()}
    name = record["stages"][-1]["data"]["name"] or "unnamed data"
    findings = Findings(name, "validation", "ptb", {}, {cells[key]: results[key] for key in stages}, metrics=metrics)
    if args.data is None:
        logger.info("With --data, the report also has test scores, rewards and pictures.")
    else:
        _add_captions(findings, args, record, settings, {folders[key]: results[key] for key in folders})
    return findings


def _objective_of(stage: Json) -> str:
    own = {"objective": stage["objective"], "baseline": stage["settings"].get("baseline")}
    named = (name for name, (_, flags) in OBJECTIVES.items() if {"baseline": None, **flags} == own)
    return next(named, stage["objective"])


def _add_captions(
    findings: Findings, args: argparse.Namespace, record: Json, settings: Settings, results: dict[Path, Json]
) -> None:
    data = read_data(args.data, data_options(args), settings)
    split, rows, _ = choose_split(data, args.data, args.source, args.split, record.get("run", {}))
    usable, _ = require_usable(DatasetDict({split: rows}), settings.skip_unusable)
    rows = keep_inputs(with_captions(usable[split], split), args.max_inputs, SUBSET_SEED)
    findings.data, findings.split = rows.info.dataset_name or findings.data, split
    findings.inputs = {"ids": rows["id"][:], "files": rows["file"][:], "references": rows["captions"][:]}
    findings.tokenizer = choose_tokenizer("auto", [caption for own in rows["captions"][:] for caption in own])
    for place, (folder, result) in enumerate(results.items()):
        adapter, last = load_trained(folder), record["stages"][-1]["settings"]
        result["captions"] = captions_of(adapter, rows, last["batch_size"])
        if place == 0 and "train" in data and args.noise_batches > 0:
            # The extra tasks' labels play no part in a reward.
            splits, _ = training_data(data, dataclasses.replace(settings, model="lstm"), adapter)
            reward = {"reward": "cider_d", "tokenizer": findings.tokenizer}
            result["noise"] = noise_of(adapter, splits, last["batch_size"], args.noise_batches, **reward)
