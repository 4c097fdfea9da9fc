"""Each feature, on each kind of model: it works, or is refused with a true reason."""

import io
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import captioner as api
from captioner.web import ServeOptions, review_advisor
from captioner.web.review_answers import Answers
from captioner.web.reviewing import _inputs
from captioner.web.serving import serving_app
from modeling_captioning.vision import VisionEncoder
from trainers import CaptionTrainer, CaptionTrainingArguments, StockCaptioner
from trainers.loading import as_captioner
from trainers.rows import Rows
from trainers.self_labelling import label_surest

OURS = ["lstm", "mlaic", "transformer", "vlm"]
STOCK = ["blip", "git", "encoder-decoder", "chat with lora"]


@pytest.fixture(scope="module")
def trained(make_model, make_vlm, stock_folder, shapes, tmp_path_factory):
    root = tmp_path_factory.mktemp("every-model")

    def folder_of(kind):
        if not (folder := root / kind).exists():
            if kind == "vlm":
                model = make_vlm()
            elif kind in OURS:
                model = make_model(kind, shapes["train"]["captions"])
            else:
                lora = {"lora_rank": 4, "merge_lora": False} if "lora" in kind else {}
                model = StockCaptioner(stock_folder(kind.split()[0]), **lora)
            steps = {"max_steps": 12, "eval_strategy": "steps", "eval_steps": 12, "keep_best_model": False}
            args = CaptionTrainingArguments(str(folder), learning_rate=0.02, save_strategy="no", **steps)
            validation = shapes["validation"].select(range(3))
            trainer = CaptionTrainer(
                model, args, train_dataset=shapes["train"].select(range(8)), eval_dataset=validation
            )
            trainer.train()
            trainer.save_model()
        return str(folder)

    return folder_of


@pytest.fixture(scope="module", params=[*OURS, "ensemble", *STOCK, "untrained chat"])
def case(request, trained, stock_folder, shapes):
    kind = request.param
    if kind == "untrained chat":
        sources = [str(stock_folder("chat"))]
    else:
        sources = [trained(member) for member in (["lstm", "mlaic"] if kind == "ensemble" else [kind])]
    files, pipe = shapes["test"]["file"][:2], api.pipeline(sources)
    pipe.model.generation_config.max_new_tokens = 8
    return SimpleNamespace(kind=kind, sources=sources, pipe=pipe, files=files, captions=texts_of(pipe(files)))


def texts_of(results):
    return [captions[0]["generated_text"] for captions in results]


def the_pipeline_and_validation_agree(case, shapes, **_):
    adapter = case.pipe.model
    assert adapter.caption(Rows(shapes["test"], adapter).inputs([0, 1])) == case.captions
    assert texts_of([case.pipe(Image.open(case.files[1]))]) == case.captions[1:]


def several_captions_come_with_scores(case, **_):
    (record,) = api.caption(case.files[0], model=case.sources, num_captions=3, max_new_tokens=8)
    scores = [candidate["score"] for candidate in record["candidates"]]
    assert len(scores) == 3 and scores == sorted(scores, reverse=True) and scores[0] < 0


def consensus_ranks_the_beams_by_their_samples(case, **_):
    options = {"num_beams": 4, "num_return_sequences": 4, "return_scores": True}
    state = torch.get_rng_state()
    together = case.pipe(case.files, consensus_samples=6, **options)
    assert torch.get_rng_state().equal(state)
    alone, beams = case.pipe(case.files[1], consensus_samples=6, **options), case.pipe(case.files[1], **options)
    assert sorted(one["generated_text"] for one in alone) == sorted(one["generated_text"] for one in beams)
    scores = [one["score"] for one in alone]
    assert scores == sorted(scores, reverse=True) == pytest.approx([one["score"] for one in together[1]], abs=1e-5)
    assert scores[-1] >= 0


def confidence_is_calibrated_by_training(case, **_):
    calibration = case.pipe.model.calibration()
    assert calibration is None if case.kind in ("ensemble", "untrained chat") else calibration.inputs == 3
    first, second = (captions[0] for captions in case.pipe(case.files, return_confidence=True))
    assert [first["generated_text"], second["generated_text"]] == case.captions
    assert 0 < first["confidence"] < 1 and first["confidence_kind"] == "ranking"
    assert case.pipe(case.files[1], return_confidence=True)[0]["confidence"] == pytest.approx(
        second["confidence"], abs=1e-4
    )


def it_labels_what_it_is_surest_of(case, shapes, **_):
    bare = shapes["validation"].select(range(10))
    rows, labels = label_surest(case.pipe.model, bare, shapes["train"])
    best = [captions[0] for captions in case.pipe(bare["file"][:], return_scores=True)]
    assert len(rows) == 9 and labels == [[best[row]["generated_text"]] for row in rows]
    (left_out,) = set(range(10)) - set(rows)
    assert best[left_out]["score"] == pytest.approx(min(one["score"] for one in best), abs=1e-4)


def the_review_suggests_and_orders(case, tmp_path, request, **_):
    (tmp_path / "photos").mkdir()
    for number, file in enumerate(case.files):
        Image.open(file).save(tmp_path / "photos" / f"{number}.png")
    answers = Answers(_inputs([str(tmp_path / "photos")], {}), tmp_path / "x.review.jsonl")
    with answers, review_advisor.Advisor(answers, case.pipe, {}) as advisor:
        suggested = advisor.suggestions(0).result(60)
        request.getfixturevalue("wait_for")(lambda: advisor.progress["ranked"] == 2 or advisor.notices)
    beams = case.pipe(case.files[0], num_beams=max(3, case.pipe.model.decoding()["num_beams"]), num_return_sequences=3)
    assert [one["text"] for one in suggested] == list(dict.fromkeys(one["generated_text"] for one in beams))
    assert not advisor.notices and len(suggested) > 1


def a_second_load_finds_the_features_in_the_cache(case, shapes, tmp_path, monkeypatch, **_):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path))
    rows, passes, captions = shapes["test"].select(range(3)), [], []
    for _ in range(2):
        model, seen = api.pipeline(case.sources).model, []
        for layer in model.modules():
            is_stem = isinstance(layer, torch.nn.Conv2d) and layer.in_channels == 3
            if isinstance(layer, VisionEncoder) or (is_stem and case.kind not in (*OURS, "ensemble")):
                layer.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(len(args[0])))
        adapter = as_captioner(model)
        adapter.set_decoding({"max_new_tokens": 8})
        captions.append(adapter.caption(Rows(rows, adapter).inputs([0, 1, 2])))
        passes.append(seen)
    # A tower of transformers is always tried once, on two rows.
    assert passes[1] == ([] if case.kind in (*OURS, "ensemble") else [2]) and sum(passes[0]) >= 3
    assert captions[0] == captions[1]


def it_is_cross_validated(case, shapes, tmp_path, request, **_):
    if case.kind == "vlm":
        request.getfixturevalue("smolvlm")  # It gains a tower for its likely words.
    settings = {"folds": 2, "objective": "xe", "max_steps": 2, "eval_steps": 2, "forget": True}
    rows = shapes["test"].select(range(4))
    if case.kind == "ensemble":
        with pytest.raises(ValueError, match="--init"):
            api.train(rows, tmp_path, init=case.sources, **settings)
        return
    verdict = api.train(rows, tmp_path, init=case.sources[0], **settings)["verdict"]
    assert "by cross-validation on 4 inputs" in verdict
    assert api.pipeline(tmp_path).model.calibration().inputs == 4


def it_is_served(case, request, **_):
    ask = request.getfixturevalue("run_app")(serving_app(case.pipe, ServeOptions(confidence=True)))
    Image.open(case.files[0]).save(body := io.BytesIO(), "PNG")
    answer = ask("POST", "/caption", body.getvalue()).json
    assert answer["caption"] == case.captions[0] and 0 < answer["confidence"] < 1


def it_is_saved_whole(case, tmp_path, **_):
    if case.kind == "ensemble":
        with pytest.raises(ValueError, match="has no folder"):
            case.pipe.save_pretrained(tmp_path)
        with pytest.raises(ValueError, match="cannot be trained"):
            CaptionTrainer(case.pipe.model, CaptionTrainingArguments(str(tmp_path)))
    else:
        case.pipe.save_pretrained(tmp_path)
        assert api.pipeline(tmp_path)(case.files, return_confidence=True) == case.pipe(
            case.files, return_confidence=True
        )


def it_is_exported(case, tmp_path, **_):
    """Writing the graphs takes many seconds: tests/export does so for each architecture."""
    if case.kind in OURS:
        assert case.pipe.model.require_exportable() is None
    elif case.kind == "ensemble":
        with pytest.raises(ValueError, match="export each of its models"):
            case.pipe.model.require_exportable()
    else:
        with pytest.raises(ValueError, match="Optimum exports those of transformers"):
            api.export(tmp_path / "export", model=case.sources[0])


FEATURES = [
    the_pipeline_and_validation_agree,
    several_captions_come_with_scores,
    consensus_ranks_the_beams_by_their_samples,
    confidence_is_calibrated_by_training,
    it_labels_what_it_is_surest_of,
    the_review_suggests_and_orders,
    a_second_load_finds_the_features_in_the_cache,
    it_is_cross_validated,
    it_is_served,
    it_is_saved_whole,
    it_is_exported,
]


@pytest.mark.parametrize("feature", FEATURES)
def test_every_feature_on_every_model(feature, case, shapes, tmp_path, monkeypatch, request):
    feature(case=case, shapes=shapes, tmp_path=tmp_path, monkeypatch=monkeypatch, request=request)
