"""One model's mistakes, and its best, worst and most changed captions, with their pictures."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np

from caption_metrics import Facts
from caption_metrics.mistakes import mistakes_in
from captioner.reports.findings import Findings
from dataset_scripts.stored_features.locators import is_locator
from dataset_scripts.thumbnails import as_jpeg, small_frames
from model_cards.record import portable_id
from modeling_captioning.media import MediaError

_SHOWN, _SIDE, _REFERENCES = 6, 320, 5
_CONFUSIONS, _SHOWN_OF_A_CONFUSION = 3, 3


@dataclass
class Gallery:
    model: str
    sections: dict[str, list[dict[str, Any]]]
    confusions: dict[str, list[dict[str, Any]]]
    mistakes: dict[str, Any]


def gallery_of(findings: Findings) -> Gallery | None:
    """Of the first seed of the RL objective that validated best with the fewest captions; or else of XE."""
    scored = [group for group in findings.plain if group.scores]
    scored = [group for group in scored if group.kind.captions == scored[0].kind.captions]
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

    ranked, count = np.argsort(-scores[-1], kind="stable"), min(_SHOWN, max(1, len(scores[-1]) // 2))
    change = np.abs(scores[-1] - scores[-2 if has_rl else -1])
    changed = [row for row in np.argsort(-change, kind="stable")[:_SHOWN] if change[row]]
    rows: dict[str, Any] = {"Worst": ranked[::-1][:count], "Best": ranked[:count], "Most changed by RL": changed}
    sections = {title: [example(row) for row in own] for title, own in rows.items() if len(own)}
    mistakes = mistakes_in(texts[-1], inputs["references"], findings.facts)
    confused = _confused_rows(findings.facts, texts[-1], mistakes.get("columns", {}))
    confusions = {title: [example(row) for row in own[:_SHOWN_OF_A_CONFUSION]] for title, own in confused.items()}
    model = "" if findings.run else f"{group.objective}, {group.kind.label}, seed {seed}."
    return Gallery(model, sections, confusions, mistakes)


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
        return data_url("image/jpeg", as_jpeg(small_frames(file, 1, _SIDE)[0]))
    except MediaError:
        return None


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
