"""What a study or a single run found: its results, scored and grouped over seeds, with intervals and tests."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import DatasetDict

from caption_common.messages import counted
from caption_metrics import DocumentFrequencies, Facts, score
from caption_metrics.scoring import choose_tokenizer
from captioner.runs.data import read_annotations, source_name, with_context_of
from captioner.runs.folder import RunFolder
from captioner.runs.scored_inputs import Request, ScoredModel, as_trained_on, choose_inputs, validation_scoring
from captioner.runs.settings import BUNDLED
from captioner.runs.starts import start_for
from captioner.studies.experiment import captions_of, load_trained, noise_of, summary_of
from captioner.studies.folder import Json, Run, StudyFolder
from captioner.studies.grid import OBJECTIVES, Cell, fewest_first
from dataset_scripts.loading import to_datasets
from dataset_scripts.schema import facts_of
from model_cards.card import kept_stages
from model_cards.record import record_of
from modeling_captioning.bundled import load_bundled
from trainers.preparing import seen_by
from trainers.rows import require_fitting, with_captions

logger = logging.getLogger(__name__)

USUAL_METRICS = ("bleu", "rouge_l", "cider_d")
_RESAMPLES, _CONFIDENCE = 2000, 0.95
_NOISE_BATCHES = 8


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    p_value: float  # two-sided, of a mean of 0

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


class Gain(Estimate):
    """A difference between two systems."""


def estimate(values: np.ndarray) -> Estimate:
    """Bootstraps the mean of `values` (seeds, inputs), drawing seeds and inputs anew in each resample.

    For a paired test, give the differences between two systems with the same seeds.
    """
    generator, (seeds, inputs) = np.random.default_rng(0), values.shape
    means = np.array(
        [
            values[generator.integers(seeds, size=seeds)].mean(0)[generator.integers(inputs, size=inputs)].mean()
            for _ in range(_RESAMPLES)
        ]
    )
    low, high = np.quantile(means, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])
    rarer_side = min(np.sum(means <= 0), np.sum(means >= 0))
    return Estimate(float(values.mean()), float(low), float(high), min(1.0, 2 * (rarer_side + 1) / (_RESAMPLES + 1)))


@dataclass
class Group:
    """The finished cells that differ only in their seed. `kind` is any of them with seed 0."""

    kind: Cell
    results: dict[int, Json] = field(default_factory=dict)
    scores: dict[int, dict[str, Any]] = field(default_factory=dict)
    failed: int = 0
    unfinished: int = 0

    @property
    def objective(self) -> str:
        return self.kind.objective_label

    def per_input(self, seeds: Sequence[int]) -> np.ndarray:
        return np.array([self.scores[seed]["per_item"]["cider_d"] for seed in seeds])

    @cached_property
    def cider(self) -> Estimate | None:
        return estimate(self.per_input(list(self.scores))) if self.scores else None

    def mean(self, metric: str) -> float | None:
        values = [scores[metric] for scores in self.scores.values() if metric in scores]
        return float(np.mean(values)) if values else None

    def mean_result(self, name: str) -> float | None:
        values = [result[name] for result in self.results.values() if result.get(name) is not None]
        return float(np.mean(values)) if values else None

    def gain_over(self, other: "Group | None") -> Gain | None:
        """Over the seeds that both have finished."""
        if other is None or other is self:
            return None
        seeds = [seed for seed in self.scores if seed in other.scores]
        return Gain(*estimate(self.per_input(seeds) - other.per_input(seeds))) if seeds else None


@dataclass
class Findings:
    """`outcomes` holds each cell's result, or why it failed, or None if it has not run."""

    data: str
    split: str
    tokenizer: str
    inputs: Json  # ids, files and references; empty if nothing was captioned
    outcomes: dict[Cell, Json | str | None]
    trials: dict[Run, tuple[Json, str]] = field(default_factory=dict)  # Each one's result, and what became of it.
    metrics: Sequence[str] = USUAL_METRICS
    frequencies: DocumentFrequencies | None = None
    run: Json | None = None  # The training record of a single run, with its own stages only.
    counts: dict[str, int] = field(default_factory=dict)  # Of the inputs that training had seen.
    captions_before: list[str] | None = None  # What a single run's starting model wrote.
    facts: Facts = field(default_factory=lambda: Facts({}))  # Of a single run's scored inputs.

    @cached_property
    def groups(self) -> dict[Cell, Group]:
        order = sorted(
            self.outcomes, key=lambda cell: (fewest_first(cell.captions), [*OBJECTIVES].index(cell.objective))
        )
        groups: dict[Cell, Group] = {}
        for cell in order:
            kind, outcome = replace(cell, seed=0), self.outcomes[cell]
            group = groups.setdefault(kind, Group(kind))
            group.failed += isinstance(outcome, str)
            group.unfinished += outcome is None
            if isinstance(outcome, dict):
                group.results[cell.seed] = outcome
                if "captions" in outcome:
                    group.scores[cell.seed] = self._scores_of(outcome["captions"])
        return groups

    @cached_property
    def start(self) -> Group | None:
        if self.captions_before is None:
            return None
        cell = next(iter(self.outcomes))
        return Group(cell, scores={cell.seed: self._scores_of(self.captions_before)})

    def _scores_of(self, captions: list[str]) -> dict[str, Any]:
        options: Json = {"tokenizer": self.tokenizer, "document_frequencies": self.frequencies, "per_item": True}
        return score(captions, self.inputs["references"], self.metrics, **options)

    @property
    def plain(self) -> list[Group]:
        return [group for group in self.groups.values() if group.kind.is_plain]

    @property
    def settings(self) -> list[int | None]:
        """The numbers of captions that have a finished cell, fewest first."""
        return list(dict.fromkeys(group.kind.captions for group in self.plain if group.results))

    def group_of(self, cell: Cell) -> Group:
        return self.groups[replace(cell, seed=0)]

    def like(self, group: Group, **changes: Any) -> Group | None:
        return self.groups.get(replace(group.kind, **changes))

    def gain(self, group: Group, **changes: Any) -> Gain | None:
        """Over the group that is like it but for these changes."""
        return group.gain_over(self.like(group, **changes))

    def best_at(self, captions: int | None) -> Group:
        """By validation, so that the choice does not flatter the scored split."""
        finished = [group for group in self.plain if group.kind.captions == captions and group.results]
        return max(finished, key=lambda group: group.mean_result("validation") or 0)

    @property
    def scored(self) -> list[Group]:
        return [group for group in self.plain if group.scores]

    @property
    def scored_inputs(self) -> str:
        return counted(len(self.inputs["references"]), f"{self.split} input")

    @property
    def has_rl(self) -> bool:
        return any(cell.objective != "xe" for cell in self.outcomes)

    @property
    def noise(self) -> dict[str, Json]:
        """For each number of captions with which it was measured. It says something about RL alone."""
        if not (self.run or self.has_rl):
            return {}
        results = ((group, result) for group in self.plain for result in group.results.values())
        return {group.kind.label: result["noise"] for group, result in results if "noise" in result}

    @property
    def decodings(self) -> list[str]:
        return sorted({result["decoding"] for group in self.groups.values() for result in group.results.values()})

    @property
    def signature(self) -> str | None:
        return next((scores["signature"] for group in self.groups.values() for scores in group.scores.values()), None)


def study_findings(folder: StudyFolder, metrics: Sequence[str] = USUAL_METRICS) -> Findings:
    plan, cells = folder.plan(), folder.cells()
    outcomes = {cell: folder.outcome(cell) for cell in cells}
    findings = Findings(plan["data"], plan["split"], plan["tokenizer"], folder.scored_inputs(), outcomes)
    findings.metrics, findings.counts = metrics, plan.get("counts", {})
    if plan["tuning"]["trials"] > 1:
        runs = dict.fromkeys(run for cell in cells for run in folder.trials(cell))
        findings.trials = {run: (folder.result(run) or {}, _fate_of(run, folder)) for run in runs}
    return findings


def _fate_of(trial: Run, folder: StudyFolder) -> str:
    if folder.failure(trial) is not None:
        return "failed"
    if not folder.result(trial):
        return "not run"
    return "chosen" if folder.run_of(trial.cell) == trial else ""


def run_findings(folder: Path, source: Any, read_options: Json, args: Any, metrics: Sequence[str]) -> Findings:
    """One run of `captioner train`, as a study with a cell for each of its objectives."""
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

    model = load_trained(folder)
    read_options = with_context_of(model.processor.context_columns, read_options)
    data = to_datasets(read_annotations(source, read_options, start_for(settings.get("model"))))
    require_fitting(model, data)
    request = Request(args.split, args.max_inputs, settings.get("skip_unusable", False), args.whole_split)
    chosen = choose_inputs(
        data, source_name(source), ScoredModel(str(folder), seen_by(model), record_of(model)), request
    )
    rows, last = with_captions(chosen.rows, chosen.split), _objective_of(on_pictures[-1])
    findings.split, findings.counts = chosen.split, chosen.counts
    findings.data = rows.info.dataset_name or findings.data
    findings.inputs = {"ids": rows["id"][:], "files": rows["file"][:], "references": rows["captions"][:]}
    findings.tokenizer = choose_tokenizer("auto", [caption for texts in rows["captions"][:] for caption in texts])
    findings.facts = facts_of(rows, *data.values())
    if chosen.out_of_fold:
        results[last]["captions"] = chosen.out_of_fold.captions
        findings.captions_before = chosen.out_of_fold.captions_before
        return findings

    if chosen.split == "validation" and chosen.train and begun:
        findings.tokenizer, findings.frequencies = validation_scoring(rows, chosen.train, begun)
    batch_size = on_pictures[-1]["settings"]["batch_size"]
    results[last]["captions"] = captions_of(model, rows, batch_size)
    if settings.get("init") == BUNDLED:  # The record does not say where any other start lies.
        findings.captions_before = captions_of(load_trained(load_bundled()), rows, batch_size)
    elif model.is_pretrained and begun and not settings.get("init"):
        with model.as_published():
            findings.captions_before = captions_of(model, rows, batch_size)
    noise_batches = _NOISE_BATCHES * (last != "xe") if args.noise_batches is None else args.noise_batches
    if last != "xe" and "xe" in stages and run.xe_model.is_dir():
        model, last = load_trained(run.xe_model), "xe"
        results["xe"]["captions"] = captions_of(model, rows, batch_size)
    if chosen.train and noise_batches > 0 and len(train := as_trained_on(chosen.train, begun)) > 1:
        reward = {"reward": "cider_d", "tokenizer": findings.tokenizer}
        splits = DatasetDict(train=train, validation=rows)
        results[last]["noise"] = noise_of(model, splits, batch_size, noise_batches, **reward)
    return findings


def _objective_of(stage: Json) -> str:
    trained = {"objective": stage["objective"], "baseline": stage["settings"].get("baseline")}
    named = (name for name, (_, flags) in OBJECTIVES.items() if {"baseline": None, **flags} == trained)
    return next(named, "leave-one-out" if stage["objective"] == "rloo" else stage["objective"])
