"""The report's charts. Each function gives None if the findings hold nothing for it."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from captioner.reports.findings import Findings
from captioner.reports.tables import REWARD_KINDS
from captioner.studies.grid import OBJECTIVES, setting_label
from trainers.variance import REWARD_BOUNDS

# Told apart with any kind of colour vision, and by their markers in print.
_COLOURS = dict(zip(OBJECTIVES, ("#555555", "#E69F00", "#0072B2", "#009E73", "#CC79A7"), strict=True))
_MARKERS = dict(zip(OBJECTIVES, "so^Dv", strict=True))


def _panels(rows: int, columns: int, height: float = 3.0, **shared: str | bool) -> tuple[Figure, np.ndarray]:
    figure = Figure((min(10.0, 3.0 + 3.2 * columns), height * rows), dpi=130, layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, **shared)  # type: ignore[call-overload]
    for panel in panels.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="#e6e6e6")
        panel.set_axisbelow(True)
        panel.ticklabel_format(axis="y", style="plain", useOffset=False)
    return figure, panels


def _legend(figure: Figure) -> None:
    named = {name: mark for panel in figure.axes for mark, name in zip(*panel.get_legend_handles_labels(), strict=True)}
    figure.legend(named.values(), named.keys(), loc="outside upper center", ncols=len(named), frameon=False)


def scores_chart(findings: Findings) -> Figure | None:
    """The paper's Figure 1."""
    if not (scored := findings.scored):
        return None
    figure, ((panel,),) = _panels(1, 1, height=3.8)
    objectives = [name for name in OBJECTIVES if any(group.kind.objective == name for group in scored)]
    for place, name in enumerate(objectives):
        own = [group for group in scored if group.kind.objective == name]
        shift = 0.07 * (place - (len(objectives) - 1) / 2)
        places = [findings.settings.index(group.kind.captions) + shift for group in own]
        mean, low, high = np.array([group.cider for group in own]).T[:3]
        style = {"color": _COLOURS[name], "marker": _MARKERS[name], "capsize": 3, "label": own[0].objective}
        panel.errorbar(places, mean, np.abs([mean - low, high - mean]), **style)
    panel.set_xticks(range(len(findings.settings)), list(map(setting_label, findings.settings)))
    panel.set(xlabel="For each training input", xlim=(-0.4, len(findings.settings) - 0.6))
    panel.set_ylabel(f"CIDEr-D, {findings.split} inputs")
    _legend(figure)
    return figure


def rewards_chart(findings: Findings) -> Figure | None:
    """The paper's Figure 3."""
    if not (noise := findings.noise):
        return None
    figure, (panels,) = _panels(1, len(REWARD_KINDS), sharey=True)
    low, high = (round(100 * bound) for bound in REWARD_BOUNDS)
    shades = np.linspace(0.75, 0.15, len(noise)) if len(noise) > 1 else [0.35]
    for panel, (kind, title) in zip(panels, REWARD_KINDS.items(), strict=True):
        shares = {setting: 100 * np.array(found["rewards"][kind]["shares"]) for setting, found in noise.items()}
        _bars(panel, [f"under {low}", f"{low} to {high}", f"{high} or more"], shares, [str(shade) for shade in shades])
        panel.set(title=title, xlabel="Reward, ×100")
    panels[0].set_ylabel("Share of captions, %")
    _legend(figure)
    return figure


def variance_chart(findings: Findings) -> Figure | None:
    if not (noise := findings.noise):
        return None
    titles = {"baseline": "Baseline, over references", "advantage": "Advantage", "gradient": "Gradient"}
    first = next(iter(noise.values()))["variance"]
    titles = {key: title for key, title in titles.items() if first["gpc"][key] is not None}
    figure, (panels,) = _panels(1, len(titles))
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        values = {
            OBJECTIVES[name][0]: [found["variance"][name][key] or 0 for found in noise.values()] for name in first
        }
        _bars(panel, list(noise), values, [_COLOURS[name] for name in first])
        panel.set_title(title)
    panels[0].set_ylabel("Variance")
    _legend(figure)
    return figure


def _bars(panel: Axes, labels: list[str], series: dict, colours: list[str]) -> None:
    width = 0.8 / len(series)
    for place, ((name, values), colour) in enumerate(zip(series.items(), colours, strict=True)):
        panel.bar(np.arange(len(labels)) - 0.4 + width * (place + 0.5), values, width, label=name, color=colour)
    panel.set_xticks(range(len(labels)), labels)


def _kept_epoch(result: dict) -> float:
    epochs = max((points[-1][0] for points in result["curves"].values() if points), default=0)
    return epochs if result["step"] is None or not result["steps"] else epochs * result["step"] / result["steps"]


def curves_chart(findings: Findings) -> Figure | None:
    """A line for each seed. RL's begins at the epoch whose weights XE kept."""
    titles = {"eval_cider_d": "Validation CIDEr-D", "loss": "XE loss", "reward": "Reward of samples"}
    lines = [
        (key, group, np.array(points), seed)
        for group in findings.plain
        for seed, result in group.results.items()
        for key in titles
        if (points := result["curves"][key]) and (key != "loss" or group.kind.objective == "xe")
    ]
    if not lines:
        return None
    keys = [key for key in titles if any(line[0] == key for line in lines)]
    figure, panels = _panels(len(keys), len(findings.settings), height=2.5, sharex="col", sharey="row")
    for key, group, points, seed in lines:
        panel, name = panels[keys.index(key), findings.settings.index(group.kind.captions)], group.kind.objective
        warm_up = findings.like(group, objective="xe") if name != "xe" else None
        start = _kept_epoch(warm_up.results[seed]) if warm_up and seed in warm_up.results else 0
        # An untrained model's score would flatten the rest of the curve.
        if key == "eval_cider_d" and name == "xe" and len(points) > 3 and points[0, 1] < points[1, 1] / 10:
            points = points[1:]
        style = {"color": _COLOURS[name], "marker": _MARKERS[name], "markersize": 2.5, "linewidth": 1}
        panel.plot(points[:, 0] + start, points[:, 1], label=group.objective, **style)
    for key, row in zip(keys, panels, strict=True):
        row[0].set_ylabel(titles[key])
    for captions, column in zip(findings.settings, panels.T, strict=True):
        column[0].set_title("" if findings.run else setting_label(captions))
        column[-1].set_xlabel("Passes over the data")
    for panel in panels.flat:
        panel.locator_params(axis="x", integer=True, nbins=6)
    _legend(figure)
    return figure
