"""The cells of a study. Each is one run of `captioner train`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from caption_common.messages import counted

# Each objective's name in a report, and its flags.
OBJECTIVES: dict[str, tuple[str, dict[str, Any]]] = {
    "xe": ("XE", {"objective": "xe"}),
    "scst": ("SCST", {"objective": "scst"}),
    "gpc": ("GPC", {"objective": "gpc"}),
    "leave-one-out": ("Leave-one-out", {"objective": "scst", "baseline": "leave-one-out"}),
    "no-baseline": ("No baseline", {"objective": "scst", "baseline": "none"}),
}
# The GPC paper's Tables 2 and 3, as (m_l, m_m, m_h).
_MIXTURES = {
    "distributions": [*((m, 0, 0) for m in range(1, 6)), *((0, m, 0) for m in range(1, 6)), (0, 0, 1)],
    "mixtures": [(2, 3, 0), (4, 0, 1), (0, 4, 1), (2, 2, 1)],
}
_WITHOUT: dict[str, dict[str, Any]] = {"object": {"objects": "none"}, "syntax": {"syntax": False}}
_FLAGS_OF_TASK = {"object": "detector", "syntax": "tag_file"}
ABLATIONS = (*_MIXTURES, "mlaic", "budget")


@dataclass(frozen=True)
class Cell:
    objective: str
    captions: int | None  # for each input; None keeps all
    seed: int
    inputs: int | None = None  # for the equal-budget question
    mixture: tuple[int, ...] | None = None
    without: str | None = None  # one of MLAIC's tasks

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(**{**values, "mixture": values["mixture"] and tuple(values["mixture"])})

    @property
    def warm_up(self) -> Self | None:
        return None if self.objective == "xe" else replace(self, objective="xe", mixture=None)

    @property
    def is_plain(self) -> bool:
        return not (self.inputs or self.mixture or self.without)

    @property
    def objective_label(self) -> str:
        return OBJECTIVES[self.objective][0]

    @property
    def label(self) -> str:
        return setting_label(self.captions)

    @property
    def name(self) -> str:
        parts = [f"re-{self.captions}" if self.captions else "full"]
        if self.inputs:
            parts.append(f"inputs-{self.inputs}")
        if self.without:
            parts.append(f"no-{self.without}")
        objective = "-".join(map(str, [self.objective, *(self.mixture or ())]))
        return "_".join([*parts, objective, f"seed-{self.seed}"])

    def flags(self, shared: dict[str, Any]) -> dict[str, Any]:
        """The study's flags that concern this cell, and its own."""
        own = {**OBJECTIVES[self.objective][1], "seed": self.seed, **_WITHOUT.get(self.without or "", {})}
        own |= {"captions_per_image": self.captions, "train_inputs": self.inputs}
        own |= zip(("m_l", "m_m", "m_h"), self.mixture or (), strict=False)
        foreign = [_FLAGS_OF_TASK.get(self.without or ""), *(() if self.objective == "gpc" else ("m_l", "m_m", "m_h"))]
        kept = {name: value for name, value in shared.items() if name not in foreign}
        return kept | {name: value for name, value in own.items() if value is not None}


def setting_label(captions: int | None) -> str:
    return counted(captions, "caption") if captions else "all captions"


def fewest_first(captions: int | None) -> float:
    return captions or float("inf")


def lay_out(
    settings: Sequence[int | None],
    objectives: Sequence[str],
    seeds: Sequence[int],
    ablations: Sequence[str],
    caption_counts: Sequence[int],
    gpc_mixture: tuple[int, ...],
) -> list[Cell]:
    """Seed by seed, so that a study that is stopped early has a whole grid. `caption_counts` is for each input."""
    settings = sorted(set(settings), key=fewest_first)
    fewest, cells = settings[0], []
    for seed in seeds:
        cells += [Cell(objective, captions, seed) for captions in settings for objective in objectives]
    for seed in seeds:
        for mixture in (mixture for name in ablations for mixture in _MIXTURES.get(name, [])):
            cells.append(Cell("gpc", fewest, seed, mixture=None if mixture == gpc_mixture else mixture))
        if any(name in _MIXTURES for name in ablations):
            cells.append(Cell("gpc", fewest, seed))
        for objective in objectives:
            if "mlaic" in ablations:
                cells += [Cell(objective, settings[-1], seed, without=task) for task in _WITHOUT]
            if "budget" in ablations:
                for captions in settings[1:]:
                    inputs = _inputs_for_budget(caption_counts, fewest, captions)
                    if inputs < len(caption_counts):
                        cells.append(Cell(objective, captions, seed, inputs))
    return list(dict.fromkeys(needed for cell in cells for needed in (cell.warm_up, cell) if needed))


def _inputs_for_budget(caption_counts: Sequence[int], fewest: int | None, captions: int | None) -> int:
    """How many inputs with `captions` each have as many captions as all inputs with `fewest`."""
    budget, wanted = (sum(min(count, limit or count) for count in caption_counts) for limit in (fewest, captions))
    return max(1, round(len(caption_counts) * budget / wanted))
