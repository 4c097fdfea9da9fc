"""The commands say which facts a model gets wrong, and training goes by them."""

import csv
import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import captioner as api
from caption_metrics import Facts, score
from captioner.runs.folds import merits_of
from captioner.runs.verdict import whether_copying_does_as_well, whether_it_helped
from modeling_captioning.confidence import Signals, Spread
from trainers.calibration import Trial, fit_calibration
from trainers.loading import as_captioner
from trainers.rows import Rows, vectors_of
from trainers.validation import Validation

QUICK = {"max_steps": 24, "learning_rate": 0.02}
MAKER = "<b>maker's name"


def write_table(path, rows):
    with path.open("w", newline="") as table:
        csv.writer(table).writerows([rows[0], *(row.values() for row in rows)])
    return path


@pytest.fixture(scope="module")
def shop(many_shapes, tmp_path_factory):
    """Each title names a colour, which its picture shows, and a maker, which it does not."""
    folder, rows = tmp_path_factory.mktemp("data") / "shop", []
    folder.mkdir()
    for number, row in enumerate(many_shapes["train"].select(range(32))):
        _, colour, shape, *_ = row["captions"][0].split()
        maker, file = ("Acme", "Bolt", "Crux")[number % 3], Path(shutil.copy(row["file"], folder)).name
        rows.append({"image": file, "caption": f"{maker} {colour} {shape}", MAKER: maker, "colour": colour.title()})
        rows[-1]["price"] = 100 + number
    write_table(folder / "products.csv", rows)
    return folder


def validation_of(model):
    return json.loads((model / "training_record.json").read_text())["stages"][-1]["validation"]


def test_score_counts_the_facts_of_a_table(captioner, tmp_path):
    titles = ["Black boot", "Brown boot", "Brown heel", "Navy Blue flat", "Cocoa flat", "Blue heel"]
    colours, splits = ["Black", "Brown", "Brown", "Navy Blue", "Beige", "Blue"], ["test"] * 5 + ["train"]
    written = ["black boot", "Black boot", "A heel", "Blue flat", "Black flat"]
    rows = [
        {"image": f"{number}.jpg", "caption": title, "colour": colour, "stock": number, "split": split}
        for number, (title, colour, split) in enumerate(zip(titles, colours, splits, strict=True))
    ]
    (tmp_path / "written.json").write_text(json.dumps({f"{row}.jpg": text for row, text in enumerate(written)}))
    command = ["score", "--references", write_table(tmp_path / "t.csv", rows), "--metrics", "cider_d"]
    command += ["--predictions", tmp_path / "written.json"]
    result = json.loads(captioner(*command, "--json").out)
    # Only the training row has "Blue".
    confusions = [
        {"value": "Brown", "written": "Black", "count": 1},
        {"value": "Navy Blue", "written": "Blue", "count": 1},
    ]
    assert result["columns"] == {
        "colour": {"right": 1, "wrong": 2, "missing": 1, "skipped": 1, "confusions": confusions}
    }
    assert result["words"]["overused"] == [{"word": "black", "written": 3, "expected": 1}]
    shown = captioner(*command).out
    assert "colour: 1 right, 2 wrong, 1 missing. Most often 'Black' for 'Brown' (1)" in shown
    assert "'black' is written 3 times, where your captions have it once" in shown


def test_the_columns_outlive_loading_twice_and_joining(shop, tmp_path):
    data = api.load_captions(shop)
    first = data["train"][0]
    assert first["attributes"] == {MAKER: "Acme", "colour": first["captions"][0].split()[1].title()}
    assert api.load_captions(data)["train"][:] == data["train"][:]
    # The columns are in one source, and the captions in another.
    rows = [{"image": row["file"], "caption": "", **row["attributes"]} for row in data["train"]]
    (tmp_path / "titles.json").write_text(json.dumps({row["file"]: row["captions"] for row in data["train"]}))
    joined = api.load_captions([tmp_path / "titles.json", write_table(tmp_path / "bare.csv", rows)])
    assert joined["train"]["attributes"][:] == data["train"]["attributes"][:]


def test_the_verdict_evaluate_and_the_report_show_the_same_mistakes(trained_once, shop, tmp_path):
    model = trained_once(shop, **QUICK)
    verdict, found = (
        api.train(shop, model, **QUICK)["verdict"],
        api.evaluate(shop, model=str(model), metrics=["rouge_l"]),
    )
    written = json.loads((model / "out_of_fold.json").read_text())["captions"]
    makers = [("Acme", "Bolt", "Crux")[number % 3] for number in range(32)]
    right = sum(maker in caption for maker, caption in zip(makers, written, strict=True))
    assert found["columns"] == validation_of(model)["columns"] and found["columns"][MAKER]["right"] == right < 20
    assert f"{MAKER}: {right} right" in verdict and "price" not in verdict
    assert """train again with --context-column '<b>maker'"'"'s name'""" in verdict

    page = api.report(model, shop).read_text()
    commonest = found["columns"][MAKER]["confusions"][0]
    title = f"{MAKER}: “{commonest['written']}” for “{commonest['value']}” ({commonest['count']})"
    figures = html.unescape(page).partition(title)[2].partition("<h3>")[0].split("<figure>")[1:]
    assert len(figures) == min(3, commonest["count"]) and "<b>maker" not in page
    for figure in figures:
        assert "data:image/jpeg" in figure and f'"reference">{commonest["value"]}' in figure
        assert commonest["written"] in re.findall('"caption">(.*?)<', figure)[-1]
    assert f'<td class="number">{right}</td>' in api.report(model).read_text()


@pytest.mark.parametrize("has_titles", [False, True])
def test_filling_counts_the_captions_that_contradict_their_row(has_titles, trained_once, shop, captioner, tmp_path):
    """With no titles in the table, the model remembers the columns. With some, any model is checked."""
    model, rows = trained_once(shop, **QUICK), list(csv.DictReader((shop / "products.csv").open()))
    if has_titles:
        (model / "training_record.json").unlink()
    table = [row | {"caption": row["caption"] * (has_titles and place >= 20)} for place, row in enumerate(rows)]
    files = ["--data", write_table(tmp_path / "new.csv", table), "--media", shop, "--output", tmp_path / "filled.csv"]
    result = captioner("caption", "--model", model, *files)
    filled = list(csv.DictReader((tmp_path / "filled.csv").open()))[: 20 if has_titles else 32]

    def contradicts(row, column):
        words, values = set(row["caption"].lower().split()), {one[column].lower() for one in rows}
        return bool(words & values) and row[column].lower() not in words

    makers = sum(contradicts(row, MAKER) for row in filled)
    wrong = sum(contradicts(row, MAKER) or contradicts(row, "colour") for row in filled)
    assert result.status == 0 and makers and f"{MAKER}: {makers}" in result.err
    assert f"{wrong} of the {len(filled)} new captions contradict their own row" in result.err


def copied_by_hand(model, train, validation):
    adapter = as_captioner(model)
    known, new = (vectors_of(Rows(rows, adapter)).numpy() for rows in (train, validation))
    known, new = known - known.mean(0), new - known.mean(0)
    cosines = [[one @ other / np.linalg.norm(one) / np.linalg.norm(other) for other in known] for one in new]
    return [train[int(np.argmax(row))]["captions"][0] for row in cosines]


def test_copying_is_scored_on_the_same_folds(trained_once, shop):
    from dataset_scripts.selection import folds_of, split_off

    model, rows, copied = trained_once(shop, **QUICK), api.load_captions(shop)["train"], {}
    for fold in folds_of(rows, 42, 4):
        copied |= zip(fold, copied_by_hand(model, *split_off(rows, fold)), strict=True)
    expected = score([copied[row] for row in range(32)], rows["captions"][:], "cider_d")["cider_d"]
    assert validation_of(model)["copying"]["cider_d"] == pytest.approx(expected)
    verdict = api.train(shop, model, **QUICK)["verdict"]
    assert f"Copying the nearest training picture's caption: {expected:.1f}." in verdict
    assert "simply copying" in verdict.splitlines()[0]


def test_with_one_fold_facts_choose_the_weights_and_are_a_reward(bundle, shop, many_shapes, tmp_path):
    rows = api.load_captions(shop)["train"]
    data = {"train": rows.select(range(22)), "validation": rows.select(range(22, 32))}
    rl = {"objective": "rloo", "reward": "facts", "share_reward": False, "rl": {"max_steps": 2, "logging_steps": 1}}
    api.train(data, tmp_path / "model", xe={"max_steps": 24}, learning_rate=0.02, **rl)
    xe, after_rl = json.loads((tmp_path / "model" / "training_record.json").read_text())["stages"][-2:]
    logs = [log for log in xe["history"] if "eval_facts" in log]
    best = max(log["eval_cider_d"] + log["eval_rouge_l"] + log["eval_facts"] for log in logs)
    assert xe["settings"]["metric_for_best_model"] == "cider_d_plus_rouge_l_plus_facts"
    assert xe["validation"]["metrics"]["cider_d_plus_rouge_l_plus_facts"] == pytest.approx(best)
    rewards = [log["reward"] for log in after_rl["history"] if "reward" in log]
    assert len(rewards) == 2 and all(0 < reward <= 100 for reward in rewards)
    copied = copied_by_hand(tmp_path / "model", data["train"], data["validation"])
    right = sum(text.startswith(row["attributes"][MAKER]) for text, row in zip(copied, data["validation"], strict=True))
    assert after_rl["validation"]["copying"]["right"][MAKER] == right

    with pytest.raises(ValueError, match="needs a table with a column"):
        api.train(many_shapes, tmp_path / "refused", **rl)
    assert not (tmp_path / "refused").exists()


def test_rows_with_no_title_are_learnt_from_and_never_checked(bundle, shop, tmp_path):
    rows = list(csv.DictReader((shop / "products.csv").open()))
    data = shutil.copytree(shop, tmp_path / "shop")
    write_table(data / "products.csv", rows[:20] + [row | {"caption": ""} for row in rows[20:]])
    verdict = api.train(data, tmp_path / "model", max_steps=8, folds=2)["verdict"]
    counts = validation_of(tmp_path / "model")["columns"]["colour"]
    assert "model-labelled" in verdict and counts["right"] + counts["wrong"] + counts["missing"] == 20


def test_in_the_folds_a_right_fact_outweighs_a_shared_word():
    references = [["Acme tall red boot"], ["Bolt short blue heel"]]
    facts, no_facts = Facts({"colour": ["red", "blue"]}, references), Facts({})
    captions = ["Acme tall blue boot", "Bolt tall blue heel"]
    with_facts, without = (merits_of(Validation(captions), references, one, "ptb") for one in (facts, no_facts))
    assert with_facts - without == pytest.approx([0, 100])


def test_a_caption_with_a_wrong_fact_is_not_good():
    colours = ["red", "blue"] * 100
    references = [[f"brand{row} model{row} tall boot in {colour}"] for row, colour in enumerate(colours)]
    captions = [f"brand{row} model{row} tall boot in red" for row in range(200)]
    signals, spread = Signals(torch.zeros(200), torch.ones(200), torch.ones(200)), Spread.of(torch.eye(8))
    trial = Trial(signals, captions, range(200))
    chances = [
        float(fit_calibration(spread, trial, references, facts, "ptb", []).confidence(signals).mean())
        for facts in (Facts({}), Facts({"colour": colours}, references))
    ]
    assert chances == pytest.approx([1, 0.5], abs=0.02)


@pytest.mark.parametrize(
    ("gain", "rouge_gain", "words"),
    [
        (0.0, 0, "did not help"),
        (0.04, 0, "did not help"),
        (-2, 3, "did not help"),
        (3, 0, "may have"),
        (0, 60, "ROUGE"),
    ],
)
def test_no_gain_is_not_called_help(gain, rouge_gain, words):
    validation = {"step": 10, "interval": [0, 9], "gain_interval": [gain - 5, gain + 5]}
    validation |= {"before": {"cider_d": 4, "rouge_l": 9}, "metrics": {"cider_d": 4 + gain, "rouge_l": 9 + rouge_gain}}
    assert words in whether_it_helped([{"validation": validation}], {"settings": {"init": "bundled"}})


def test_only_a_clear_lead_over_copying_goes_unremarked():
    said = [
        whether_copying_does_as_well({"validation": {"copying": {"lead_interval": lead}}})
        for lead in ([1, 9], [0, 0], [-9, -1])
    ]
    assert said[0] == [] and "does not clearly beat" in said[1][0] and "is worse than" in said[2][0]
