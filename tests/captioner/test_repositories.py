"""Who can read what is pushed, and when a repository is checked and made."""

import pytest

from captioner.predictions.pipelines import pipeline
from trainers import CaptionTrainer, CaptionTrainingArguments, StockCaptioner

REPO = "user/mine"


@pytest.fixture
def train(captioner, tiny_model_folder, shapes_folder, tmp_path):
    flags = ["--init", tiny_model_folder, "--objective", "xe", "--output-dir", tmp_path / "model", "--max-steps", 1]
    flags += ["--push-to-hub", "--hub-model-id", REPO]
    return lambda *more, data=shapes_folder: captioner("train", "--data", data, *flags, *more)


@pytest.fixture(
    params=[
        *("push", "train", "model", "pipeline", "processor", "stock", "trainer", "init_hf_repo"),
        *("saved model", "saved processor", "model of transformers"),
    ]
)
def push(request, captioner, train, tiny_model_folder, stock_folder, tmp_path):
    """Each way to a repository, as a function of `private`."""

    def command(result):
        if result.status:
            raise ValueError(result.err)

    def trainer(private, **settings):
        args = CaptionTrainingArguments(str(tmp_path), hub_model_id=REPO, hub_private_repo=private, **settings)
        return CaptionTrainer(tiny_model_folder, args)

    def push(private):
        pipe, asked = pipeline(tiny_model_folder), {} if private is None else {"private": private}
        flags = {None: [], True: ["--private"], False: ["--public"]}[private]
        ways = {
            "push": lambda: command(captioner("push", "--model", tiny_model_folder, "--hub-model-id", REPO, *flags)),
            "train": lambda: command(train(*(["--hub-private-repo", "true"] if private else flags))),
            "model": lambda: pipe.model.push_to_hub(REPO, **asked),
            "pipeline": lambda: pipe.push_to_hub(REPO, **asked),
            "processor": lambda: pipe.processor.push_to_hub(REPO, **asked),
            "stock": lambda: StockCaptioner(stock_folder("git")).push_to_hub(REPO, **asked),
            "model of transformers": lambda: StockCaptioner(stock_folder("git")).model.push_to_hub(REPO, **asked),
            "trainer": lambda: trainer(private).push_to_hub(),
            "init_hf_repo": lambda: trainer(private, push_to_hub=True),
            "saved model": lambda: pipe.save_pretrained(tmp_path / "mine", push_to_hub=True, **asked),
            "saved processor": lambda: pipe.processor.save_pretrained(tmp_path / "mine", push_to_hub=True, **asked),
        }
        ways[request.param]()

    return push


@pytest.mark.parametrize(("asked", "is_private"), [(None, True), (False, False)])
def test_a_new_repository_is_private_unless_a_public_one_is_asked_for(hub, push, asked, is_private):
    push(asked)
    assert hub.repos[REPO]["private"] is is_private


@pytest.mark.parametrize(("asked", "found"), [(None, "public"), (False, "private")])
def test_a_repository_of_the_other_visibility_is_refused_before_anything_is_sent(hub, push, asked, found):
    hub.add(REPO, private=found == "private")
    with pytest.raises(ValueError, match=f"exists and is {found}, so nothing was sent"):
        push(asked)
    assert hub.repos[REPO] == {"private": found == "private", "branches": {"main": {}}} and not hub.blobs


def test_a_public_repository_takes_a_push_only_with_public(hub, captioner, train, tiny_model_folder, tmp_path):
    hub.add(REPO)
    push = ["push", "--model", tiny_model_folder, "--hub-model-id", REPO]
    (recipe := tmp_path / "theirs.yaml").write_text("xe: {hub_private_repo: false}")
    for refused in (captioner(*push), captioner(*push, "--private"), train(), train("--recipe", recipe)):
        assert refused.status == 2 and "--public" in refused.err and "XE keeps" not in refused.err
    assert captioner(*push, "--public", "--private").status == train("--public", "--hub-private-repo").status == 2
    assert not hub.commits and not hub.blobs

    assert captioner(*push, "--public").status == 0
    trained = train("--public", "--hub-strategy", "checkpoint")
    assert trained.status == 0 and trained.err.index("n-gram table") < trained.err.index("XE keeps")
    assert train("--hub-private-repo", "false").status == 0
    assert hub.commits == [REPO] * 4 and "last-checkpoint/optimizer.pt" in hub.files(REPO)


def test_public_is_refused_where_nothing_is_pushed(captioner, shapes_folder, tmp_path):
    result = captioner("train", "--data", shapes_folder, "--output-dir", tmp_path, "--public")
    assert result.status == 2 and "needs --push-to-hub" in result.err


@pytest.mark.parametrize("private", [None, True, False], ids=["new", "private", "public"])
@pytest.mark.parametrize("token", [None, "hf_wrong", "hf_read", "hf_fine_read"])
def test_a_token_that_cannot_write_fails_before_the_data_is_read(hub, train, monkeypatch, tmp_path, token, private):
    monkeypatch.delenv("HF_TOKEN")
    if private is not None:
        hub.add(REPO, private=private)
    result = train(*(["--hub-token", token] if token else []), data="/no/such/data")
    assert result.status == 2 and ("your token" if token else "hf auth login") in result.err
    assert not (tmp_path / "model").exists()


def test_a_fine_grained_token_writes_where_it_may(hub, tiny_model_folder):
    pipe = pipeline(tiny_model_folder)
    pipe.push_to_hub("mine", token="hf_fine_write")
    with pytest.raises(OSError, match="no write access"):
        pipe.push_to_hub("other/mine", token="hf_fine_write")
    assert hub.commits == [REPO]


def test_a_run_that_is_refused_makes_no_repository(hub, train, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.png").write_text("no picture")
    (tmp_path / "data/captions.csv").write_text("file,caption\na.png,a dog\n")
    for data in ("/no/such/data", tmp_path / "data"):
        result = train("--hub-strategy", "checkpoint", data=data)
        assert result.status == 2 and "repository" not in result.err
    assert not hub.repos


def test_a_hub_that_is_out_of_reach_is_found_before_training(hub, train):
    hub.is_down = True
    result = train()
    assert result.status == 2 and "Check the connection" in result.err and "XE keeps" not in result.err
