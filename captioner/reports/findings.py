"""A study's results, scored and grouped over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from caption_metrics import DocumentFrequencies, Facts, score
from captioner.reports.statistics import Estimate, estimate
from captioner.studies.folder import Json, StudyFolder
from captioner.studies.grid import OBJECTIVES, Cell, fewest_first

USUAL_METRICS = ("bleu", "rouge_l", "cider_d")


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
        return OBJECTIVES[self.kind.objective][0]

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

    def gain_over(self, other: "Group | None") -> Estimate | None:
        """Over the seeds that both have finished."""
        seeds = [seed for seed in self.scores if other and other is not self and seed in other.scores]
        return estimate(self.per_input(seeds) - other.per_input(seeds)) if other and seeds else None


@dataclass
class Findings:
    """`outcomes` holds each cell's result, or why it failed, or None if it has not run."""

    data: str
    split: str
    tokenizer: str
    inputs: Json  # ids, files and references; empty if nothing was captioned
    outcomes: dict[Cell, Json | str | None]
    trials: list[Json] = field(default_factory=list)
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

    def best_at(self, captions: int | None) -> Group:
        """By validation, so that the choice does not flatter the scored split."""
        finished = [group for group in self.plain if group.kind.captions == captions and group.results]
        return max(finished, key=lambda group: group.mean_result("validation") or 0)

    @property
    def decodings(self) -> list[str]:
        return sorted({result["decoding"] for group in self.groups.values() for result in group.results.values()})

    @property
    def signature(self) -> str | None:
        return next((scores["signature"] for group in self.groups.values() for scores in group.scores.values()), None)


def study_findings(folder: StudyFolder, metrics: Sequence[str] = USUAL_METRICS) -> Findings:
    plan, cells = folder.plan(), folder.cells()
    trials = [
        {
            "cell": run.cell,
            "factor": run.rate_factor,
            "result": folder.result(run),
            "failed": folder.failure(run) is not None,
            "chosen": folder.run_of(run.cell) == run,
        }
        for run in dict.fromkeys(run for cell in cells for run in folder.trials(cell))
        if plan["tuning"]["trials"] > 1
    ]
    outcomes = {cell: folder.outcome(cell) for cell in cells}
    facts = (plan["data"], plan["split"], plan["tokenizer"], folder.scored_inputs())
    return Findings(*facts, outcomes, trials, metrics, counts=plan.get("counts", {}))
