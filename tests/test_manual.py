"""The manual's examples against the code. `.ci/run` builds the site, which checks the links."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from caption_cli.commands import keywords
from caption_cli.main import parser_for
from scripts import make_reference
from tests.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {make_reference.PAGE})]


def blocks_in(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def test_the_reference_is_what_the_code_gives():
    assert make_reference.PAGE.read_text(encoding="utf-8") == make_reference.reference(), (
        "python -m scripts.make_reference"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_has_the_flags_that_it_is_shown_with(page):
    script = "\n".join(blocks_in(page, "sh|bash")).replace("\\\n", " ")
    for name, value in re.findall(r'^(\w+)="(.*)"$', script, re.MULTILINE):
        script = script.replace(f"${name}", value)
    for line in re.findall(r"(?:^|bin/)captioner (.*)", script, re.MULTILINE):
        words = shlex.split(line, comments=True)
        args, others = parser_for(words[0])[0].parse_known_args(words)
        if "trainer_flags" in args:
            args.trainer_flags = others
            keywords(args)
        else:
            assert not others, line
    for program in blocks_in(page, "python"):
        compile(program, page.name, "exec")


@pytest.mark.parametrize("name", ["models.md", "scoring.md"])
def test_the_programs_of_a_page_run(name, tiny_model_folder, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model_folder, "my-captioner")
    shutil.copy(shapes["test"][0]["file"], "photo.jpg")
    programs = [program for program in blocks_in(ROOT / "docs" / name, "python") if "trust_remote_code" not in program]
    assert len(programs) > 1
    exec("\n".join(programs), {})  # tests/modeling_captioning/test_model_folder.py runs the folder's own code.


def test_the_tutorial_runs_in_miniature(smolvlm, siglip, captioner, run_app, tmp_path, monkeypatch):
    for published in (smolvlm, siglip):
        (tmp_path / published.name).symlink_to(published)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("caption_cli.demo._TUTORIAL_SPLITS", {"train": 12, "test": 3})
    served = []

    def ask_once(app, _):
        served.append(run_app(app)("POST", "/caption", Path("shop/test/0.png").read_bytes()).json)

    monkeypatch.setattr("captioner.web.serving.run_until_stopped", ask_once)
    smaller = {"train": ["--max-steps", 2, "--max-caption-length", 8], "serve": ["--port", 0]}
    lines = re.findall(r"^captioner (.*)", "".join(blocks_in(ROOT / "docs/tutorial.md", "sh")), re.MULTILINE)
    for words in map(shlex.split, lines):
        result = captioner(*words, *smaller.get(words[0], []))
        assert result.status == 0, result.err
    assert len(lines) > 5 and "caption" in served[0]
    assert Path("my-captioner-report/report.html").is_file() and Path("captions.csv").read_text().count("\n") == 4


def test_the_readmes_trainers_push_a_model_that_loads(hub, tiny_backbone, shapes_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes_folder, "my-photos")
    program = blocks_in(ROOT / "README.md", "python")[-1].replace('"microsoft/resnet-50"', repr(str(tiny_backbone)))
    exec(re.sub(r'(Arguments\("\w+")', r"\1, max_steps=2", program).replace("you/", "user/"), names := {})
    loaded = names["LstmCaptionerForConditionalGeneration"].from_pretrained("user/gpc")
    assert loaded.word_head.weight.equal(names["model"].word_head.weight.cpu())
