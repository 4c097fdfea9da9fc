"""One run of `captioner train`, in the form that the charts and tables of a study take."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

from caption_common.options import options_of
from caption_metrics.scoring import choose_tokenizer
from captioner.reports.findings import Findings
from captioner.runs.data import SUBSET_SEED, read_data, training_data
from captioner.runs.defaults import defaults_of
from captioner.runs.folder import RunFolder
from captioner.runs.scored_split import choose_split, model_to_score, validation_scoring
from captioner.runs.settings import SECTIONS, Settings
from captioner.studies.cell_result import captions_of, load_trained, noise_of, summary_of
from captioner.studies.folder import Json
from captioner.studies.grid import OBJECTIVES, Cell
from dataset_scripts.checking import require_usable
from dataset_scripts.selection import keep_inputs
from trainers.adapters.rows import require_fitting_inputs, with_captions

logger = logging.getLogger(__name__)


def run_findings(folder: Path, source: Any, read_options: Json, args: Any, metrics: Sequence[str]) -> Findings:
    run = RunFolder(folder)
    record = run.record()
    own_stages = record["stages"][record.get("run", {}).get("earlier_stages", 0) :]
    record["stages"] = [stage for stage in own_stages if stage["objective"] != "text"]
    if not record["stages"]:
        raise ValueError(f"{folder} has no training on pictures to report. Give a folder that `captioner train` wrote.")
    begun, known = record.get("run", {}), options_of(Settings).keys() | SECTIONS
    saved = {name: value for name, value in begun.get("settings", {}).items() if name in known}
    settings = Settings(**saved, defaults=defaults_of(begun))
    # The last stage of each objective. Only the very last, and the XE before it, have a model in the folder.
    stages = {_objective_of(stage): {**record, "stages": [stage]} for stage in record["stages"]}
    folders = {"xe": run.xe_model} if run.xe_model.is_dir() and "xe" in stages else {}
    folders[_objective_of(record["stages"][-1])] = run.path
    cells = {objective: Cell(objective, settings.captions_per_image, settings.seed) for objective in stages}
    results = {objective: summary_of(stage) for objective, stage in stages.items()}
    name = record["stages"][-1]["data"]["name"] or "unnamed data"
    findings = Findings(name, "validation", "ptb", {}, {cells[key]: results[key] for key in stages}, metrics=metrics)
    findings.run = record
    if source is None:
        logger.info("With --data, the report also has test scores, rewards and pictures.")
    else:
        data = read_data(source, read_options, settings)
        if (twin := model_to_score(str(folder), data, args.split, begun)) != str(folder):
            return run_findings(Path(str(twin)), source, read_options, args, metrics)
        require_fitting_inputs(load_trained(folder).model, data)
        findings.split, rows, train = choose_split(data, source, folder, args.split, begun)
        usable, _ = require_usable(DatasetDict({findings.split: rows}), settings.skip_unusable)
        rows = keep_inputs(with_captions(usable[findings.split], findings.split), args.max_inputs, SUBSET_SEED)
        _describe_inputs(findings, rows)
        if findings.split == "validation" and train and begun:
            findings.tokenizer, findings.frequencies = validation_scoring(rows, train, begun)
        batch_size = record["stages"][-1]["settings"]["batch_size"]
        for place, (objective, model) in enumerate(folders.items()):
            adapter, result = load_trained(model), results[objective]
            result["captions"] = captions_of(adapter, rows, batch_size)
            if place == 0 and "train" in data and args.noise_batches > 0:
                # The extra tasks' labels play no part in a reward.
                splits, _ = training_data(data, dataclasses.replace(settings, model="lstm"), adapter)
                reward = {"reward": "cider_d", "tokenizer": findings.tokenizer}
                result["noise"] = noise_of(adapter, splits, batch_size, args.noise_batches, **reward)
    return findings


def _objective_of(stage: Json) -> str:
    own = {"objective": stage["objective"], "baseline": stage["settings"].get("baseline")}
    named = (name for name, (_, flags) in OBJECTIVES.items() if {"baseline": None, **flags} == own)
    return next(named, "leave-one-out" if stage["objective"] == "rloo" else stage["objective"])


def _describe_inputs(findings: Findings, rows: Dataset) -> None:
    findings.data = rows.info.dataset_name or findings.data
    findings.inputs = {"ids": rows["id"][:], "files": rows["file"][:], "references": rows["captions"][:]}
    findings.tokenizer = choose_tokenizer("auto", [caption for own in rows["captions"][:] for caption in own])
