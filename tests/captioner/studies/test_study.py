import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from captioner.studies import experiment
from captioner.studies.folder import Run, StudyFolder
from captioner.studies.grid import Cell, lay_out
from dataset_scripts.fingerprints import fingerprints_of, has_copy_in
from tests.flags import overridden
from trainers.loading import as_captioner
from trainers.preparing import seen_by

pytestmark = pytest.mark.usefixtures("short_timing")

ONE = ["--captions", 1, "--seeds", 1, "--trials", 1, "--noise-batches", 0]


@pytest.fixture
def study(captioner, shapes_folder, small, tmp_path):
    def run(*flags, kind="lstm", data=shapes_folder):
        return captioner("study", "--data", data, "--output-dir", tmp_path / "study", *small(kind), *flags)

    return run


@pytest.fixture
def trained(monkeypatch):
    """The names of the runs that are trained. Those in `trained.fails` raise its value."""

    class Names(list):
        pass

    names, real = Names(), experiment.run_training
    names.fails = {}

    def train(data, options, output, *args):
        names.append(output.parent.name)
        if error := names.fails.get(output.parent.name):
            raise error
        return real(data, options, output, *args)

    monkeypatch.setattr(experiment, "run_training", train)
    return names


def record_in(folder):
    return json.loads((folder / "training_record.json").read_text())


def test_a_cell_is_what_the_plain_commands_give(finished_study, captioner, small, tmp_path):
    folder, data = StudyFolder(finished_study), finished_study.parent / "<i>shapes"
    run = folder.run_of(Cell("gpc", 1, 2))
    xe, rl = (stage["settings"]["learning_rate"] for stage in record_in(folder.model(run))["stages"])
    flags = ["--captions-per-image", 1, "--seed", 2, "--learning-rate", xe, "--rl-learning-rate", rl]
    flags += ["--objective", "gpc"]
    assert captioner("train", "--data", data, "--output-dir", tmp_path / "m", *small(), *flags).status == 0
    assert (tmp_path / "m/model.safetensors").read_bytes() == (folder.model(run) / "model.safetensors").read_bytes()
    written = ["--write-predictions", tmp_path / "p.json", "--metrics", "cider_d"]
    captioner("evaluate", "--model", tmp_path / "m", "--data", data, *written)
    assert folder.result(run)["captions"] == [row["caption"] for row in json.loads((tmp_path / "p.json").read_text())]


def test_each_objective_gets_as_many_trials_and_only_the_chosen_one_sees_test_data(finished_study):
    folder = StudyFolder(finished_study)
    for objective in ("xe", "scst", "gpc"):
        results = {run: folder.result(run) for run in folder.trials(Cell(objective, 1, 1))}
        best = max(results, key=lambda run: results[run]["merit"])
        first, second = (result["learning_rate"] for result in results.values())
        assert second == pytest.approx(3 * first)
        assert [run for run, result in results.items() if "captions" in result] == [best]
        assert folder.outcome(Cell(objective, None, 2))["learning_rate"] == results[best]["learning_rate"]


def test_the_budget_is_equal(finished_study):
    folder = StudyFolder(finished_study)
    wide, deep = folder.outcome(Cell("xe", 1, 1)), folder.outcome(Cell("xe", None, 1, inputs=24))
    assert (wide["inputs"], wide["training_captions"], deep["inputs"], deep["training_captions"]) == (48, 48, 24, 48)


def test_a_stopped_study_resumes_and_can_grow(study, trained, tmp_path):
    estimate = study(*ONE, "--estimate")
    assert (
        "4 cells, and 4 runs left" in estimate.out
        and " min" in estimate.out
        and not trained
        and not (tmp_path / "study").exists()
    )
    trained.fails["re-1_gpc_seed-1"] = KeyboardInterrupt
    assert study(*ONE).status == 130
    trained.fails.clear()
    assert "1 run left" in study(*ONE).err
    assert study(*ONE, "--objectives", "rloo", "no-baseline").status == 0
    names = ["xe", "leave-one-out", "scst", "gpc", "gpc", "no-baseline"]
    assert trained == [f"re-1_{name}_seed-1" for name in names]
    settings = record_in(tmp_path / "study/cells/re-1_leave-one-out_seed-1/model")["stages"][1]["settings"]
    assert (settings["baseline"], settings["num_samples"]) == ("leave-one-out", 4)

    other = study(*ONE, "--xe-epochs", 3)
    assert other.status == 2 and "num_train_epochs was 2.0 and is now 3.0" in other.err


def test_a_failed_cell_is_shown_and_never_averaged_and_is_tried_again(study, trained, captioner, tmp_path, hostile):
    flags = overridden(ONE, ["--seeds", 1, 2, "--objectives", "gpc"])
    trained.fails["re-1_xe_seed-2"] = RuntimeError(hostile)
    result = study(*flags)
    assert result.status == 2 and "2 cells failed" in result.err and "re-1_gpc_seed-2: Its XE warm-up" in result.err
    for line in result.out.splitlines()[1:3]:
        assert f"{line.split()[3]}, 1 failed" in line
    captioner("report", tmp_path / "study")
    page = (tmp_path / "study/report/report.html").read_text()
    assert "2 failed" in page and "failed: RuntimeError: =1+1 &lt;script&gt;" in page
    trained.fails.clear()
    trained.clear()
    assert study(*flags).status == 0 and trained == ["re-1_xe_seed-2", "re-1_gpc_seed-2"]


def test_the_ablations_train_what_they_name(study, captioner, tmp_path):
    flags = [*ONE, "--objectives", "xe", "--ablations", "mlaic", "mixtures", "--objects", "nouns", "--max-steps", 1]
    result = study(*overridden(flags, ["--noise-batches", 1]), kind="mlaic")
    assert result.status == 0, result.err
    assert "Against the full model" in result.out and "Against the study's GPC" in result.out
    cells = tmp_path / "study/cells"
    for name, tasks in {"xe": {"objects", "tags"}, "no-object_xe": {"tags"}, "no-syntax_xe": {"objects"}}.items():
        assert record_in(cells / f"re-1_{name}_seed-1/model")["model"].keys() & {"objects", "tags"} == tasks
    stages = [record_in(folder / "model")["stages"][1]["settings"] for folder in cells.glob("*gpc*")]
    assert {(own["m_l"], own["m_m"], own["m_h"]) for own in stages} == {(2, 3, 0), (4, 0, 1), (0, 4, 1), (2, 2, 1)}
    captioner("report", tmp_path / "study")
    assert {"tasks.csv", "mixtures.csv"} <= {file.name for file in (tmp_path / "study/report").iterdir()}
    full, lesser = (
        record_in(cells / f"re-1_{name}_seed-1/model")["stages"][0]["validation"]["metrics"]["word_loss"]
        for name in ("xe", "no-syntax_xe")
    )
    assert f"{lesser - full:+.2f}" in (tmp_path / "study/report/tasks.csv").read_text()


def test_table_2_has_the_papers_eleven_rows():
    cells = lay_out([None, 1], ["xe"], [1], ["distributions"], [5] * 10, (2, 2, 1))
    mixtures = [cell.mixture for cell in cells if cell.mixture]
    assert len(mixtures) == 11 and all(sum(map(bool, mixture)) == 1 for mixture in mixtures)
    assert {cell.captions for cell in cells if cell.mixture} == {1}


def test_data_without_splits_is_scored_on_inputs_that_no_cell_saw(study, shapes_folder, tmp_path):
    data = shutil.copytree(shapes_folder, tmp_path / "data")
    rows = [json.loads(line) for line in (data / "metadata.jsonl").read_text().splitlines()]
    (data / "metadata.jsonl").write_text("".join(json.dumps(row | {"split": "train"}) + "\n" for row in rows))
    assert "split: held-out" in study(*ONE, "--objectives", "xe", data=data).out
    scored = StudyFolder(tmp_path / "study").scored_inputs()["ids"]
    record = record_in(tmp_path / "study/cells/re-1_xe_seed-1/model")
    seen = seen_by(as_captioner(tmp_path / "study/cells/re-1_xe_seed-1/model"))
    assert not has_copy_in(fingerprints_of([str(data / name) for name in scored]), seen.prints).any()
    assert len(scored) + record["run"]["held_out"] + record["stages"][0]["data"]["inputs"] == len(rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", 1], "Use --seeds"),
        (["--ablations", "mlaic"], "Add --model mlaic"),
        (["--ablations", "budget"], "Give two in --captions"),
        (["--rl-epochs", 0], "would not be trained"),
        (["--eval-strategy", "no"], "validates every run"),
        (["--captions", 0], "not a whole number"),
    ],
)
def test_a_study_that_cannot_work_leaves_nothing(study, tmp_path, flags, message):
    result = study(*([] if "--captions" in flags else ONE), *flags)
    assert result.status == 2 and message in result.err and not (tmp_path / "study").exists()


def test_a_folder_that_holds_something_else_is_left_alone(study, tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/thesis.tex").touch()
    assert "holds something else" in study(*ONE).err
    assert [file.name for file in (tmp_path / "study").iterdir()] == ["thesis.tex"]


class TestScheduling:
    @pytest.fixture
    def folder(self, tmp_path):
        folder = StudyFolder(tmp_path)
        with folder.editing_plan() as plan:
            plan |= {"tuning": {"trials": 3, "every_setting": False}, "rate_factors": {}}
        folder.add_cells(lay_out([1, None], ["xe", "scst", "gpc"], [1, 2], [], [5], ()))
        return folder

    def test_workers_share_the_runs_and_none_starts_before_its_warm_up(self, folder):
        jobs = []

        def perform(job):
            assert job.warm_up is None or folder.result(job.warm_up)
            jobs.append(job)
            return {"validation": -job.run.rate_factor} | ({"captions": []} if job.is_scored else {})

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: folder.work_through(folder.cells(), perform), range(3)))
        assert len(jobs) == len(set(jobs)) == 9 + 12
        assert {job.run for job in jobs if job.is_scored} == {Run(cell, 1 / 3) for cell in folder.cells()}

    @pytest.mark.parametrize(("objective", "failed"), [("xe", 12), ("scst", 4)])
    def test_when_every_rate_fails_so_do_the_cells_that_need_one(self, folder, objective, failed):
        def perform(job):
            if job.run.cell.objective == objective or job.run.rate_factor == 3:
                raise ValueError("The loss is not finite.")
            return {"validation": job.run.rate_factor} | ({"captions": []} if job.is_scored else {})

        folder.work_through(folder.cells(), perform)
        outcomes = [folder.outcome(cell) for cell in folder.cells()]
        assert sum(isinstance(outcome, str) for outcome in outcomes) == failed and None not in outcomes
        assert set(folder.plan()["rate_factors"].values()) <= {1.0}


def test_with_no_model_named_it_starts_where_the_bare_command_does(captioner, bundle, shapes_folder, tmp_path):
    common = ["--data", shapes_folder, "--xe-epochs", 2]
    result = captioner("study", *common, "--output-dir", tmp_path / "study", *ONE, "--objectives", "xe", "gpc")
    assert result.status == 0 and "Starting from the bundled model" in result.err and "should take" not in result.err
    flags = ["--captions-per-image", 1, "--seed", 1, "--folds", 1]
    assert captioner("train", *common, "--output-dir", tmp_path / "m", *flags).status == 0
    folder = StudyFolder(tmp_path / "study")
    cell = folder.model(folder.run_of(Cell("xe", 1, 1)))
    assert record_in(cell)["start"]["name"] == "the bundled model"
    assert (tmp_path / "m/model.safetensors").read_bytes() == (cell / "model.safetensors").read_bytes()
