import re

from caption_cli import demo


def test_offline_it_runs_both_papers_models(captioner, private_things_in, tmp_path, monkeypatch):
    """`.ci/run` checks that they learn, at full size."""
    monkeypatch.setattr(demo, "_SHAPE_SPLITS", {"train": 32, "validation": 4, "test": 4})
    result = captioner("demo", "--offline", "--output-dir", tmp_path / "demo")
    assert result.status == 0, result.err
    scores = [float(score) for score in re.findall(r"scores CIDEr-D ([\d.]+)", result.out)]
    assert len(scores) == 2 and "GPC" in (tmp_path / "demo/README.md").read_text()
    assert "MLAIC" in (tmp_path / "demo/mlaic/README.md").read_text()
    assert private_things_in(tmp_path / "demo", ["train-00", "validation-00", "test-00", "synthetic-shapes"]) == []
    assert "synthetic" in result.out and "captioner train --data" in result.out
    assert len(captioner("caption", "--model", tmp_path / "demo", tmp_path / "demo-pictures").out.splitlines()) == 3


def test_it_runs_the_bare_command_and_ends_with_before_after_and_a_page(
    captioner, smolvlm, private_things_in, tmp_path, monkeypatch
):
    monkeypatch.setattr(demo, "_PRODUCT_SPLITS", {"train": 2, "validation": 3})
    result = captioner("demo", "--output-dir", tmp_path / "demo")
    assert result.status == 0 and "Starting from SmolVLM" in result.err, result.err
    assert result.err.count("before: ") == result.err.count("after:  ") == 3
    assert private_things_in(tmp_path / "demo", ["0.png", "1.png", "drawn-products"]) == []
    page = tmp_path / "demo-report/report.html"
    assert page.as_uri() in result.out and page.read_text().index("Worst") < page.read_text().index("<h2>Scores")
    assert "<b>Before" in page.read_text() and "Variance" not in page.read_text()
