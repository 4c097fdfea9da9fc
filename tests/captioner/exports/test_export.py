import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms

import captioner as api
from captioner.exports import caption as script
from captioner.exports.checks import drawn_pictures
from captioner.exports.decoder import decoder_graph
from captioner.exports.graphs import agreement_graph, decoder_parts, traced
from captioner.exports.int8 import quantise_language_model
from captioner.exports.onnx_folder import write_settings
from captioner.predictions.pipelines import pipeline
from modeling_captioning.confidence import NgramFrequencies, mean_cider
from modeling_captioning.vocabulary import learn_style
from tests.modeling_captioning.test_pictures import logo
from tests.paths import RELEASED
from trainers.new_words import learn_typed_words
from trainers.preparing import prepare_for_training
from trainers.rows import Rows

DECODINGS = [
    {"num_beams": 1},
    {"num_beams": 4, "length_penalty": 0.7, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
    {
        "num_beams": 6,
        "length_penalty": 1.0,
        "consensus_samples": 16,
        "non_final_tokens": [4, 5],
        "suppress_tokens": [6],
    },
]


@pytest.fixture(scope="module")
def exported(tiny_model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "lstm"
    api.export(folder, model=tiny_model_folder)
    return folder


@pytest.mark.parametrize("kind", ["lstm", "mlaic", "transformer", "vlm"])
def test_each_architecture_decodes_as_the_model_does(kind, make_model, make_vlm, shapes, tmp_path, monkeypatch):
    from dataset_scripts.selection import with_column

    rows = shapes["train"]
    tags = [[[["N", "N/N"][len(word) % 2] for word in text.split()] for text in own] for own in rows["captions"]]
    many_words = [" ".join(f"w{number}" for number in range(150))]  # Sampling works in blocks of 64.
    settings = {"max_caption_length": 8, **({"resize": "longest_side"} if kind == "lstm" else {})}
    if kind == "vlm":
        model = make_vlm(max_caption_length=2)
    else:
        model = make_model(kind, [*rows["captions"], many_words], processor_settings=settings, logit_temperature=0.7)
        for name, weight in model.named_parameters():
            weight.data *= 1 if name.startswith("encoder") else 3  # So that captions differ.
    prepare_for_training(model, Rows(with_column(rows, "tags", tags), model))
    model.save_pretrained(tmp_path / "model")
    parts = {}

    def traced_once(*args):
        parts.update(decoder_parts(*args))
        return parts

    monkeypatch.setattr("captioner.exports.graphs.decoder_parts", traced_once)
    api.export(tmp_path / "export", model=tmp_path / "model", num_beams=6, consensus_samples=16)
    agreement = {"agreement": parts.pop("agreement")}
    pictures, pipe = [*shapes["test"]["file"], *drawn_pictures(2)], pipeline(model)
    for decoding in DECODINGS:
        own_parts = parts | (agreement if "consensus_samples" in decoding else {})
        model.set_decoding(decoding)
        onnx.save(decoder_graph(model, own_parts, model.decoding(), 16), tmp_path / "export/decoder.onnx")
        pipe = pipeline(model)
        ranked = pipe(pictures, **decoding, num_return_sequences=min(2, decoding["num_beams"]), return_scores=True)
        written = list(map(script.Captioner(tmp_path / "export"), pictures))
        for caption, own in zip(written, ranked, strict=True):  # Rounding decides a tie.
            assert caption in [one["generated_text"] for one in own if one["score"] > own[0]["score"] - 1e-5]
        assert len(set(written)) > 1


def test_the_graph_of_consensus_gives_the_models_scores():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.arange(11)[:, None] % 9  # From empty to full.
    captions = torch.tensor([4, 5, 30_000])[torch.randint(3, (11, 8), generator=generator)]  # Hashes overflow.
    frequencies = NgramFrequencies.count([[caption] for caption in captions.tolist()])
    captions = captions.masked_fill(torch.arange(8) >= lengths, -1)
    graph = onnxruntime.InferenceSession(agreement_graph(frequencies, beams=5, samples=6, steps=8).SerializeToString())
    (scores,) = graph.run(None, {"candidates": captions[:5].numpy(), "samples": captions[5:].numpy()})
    np.testing.assert_allclose(scores, mean_cider(captions[:5], captions[5:], frequencies), atol=1e-5)
    assert len(set(scores)) == 5


@pytest.mark.parametrize("tokenizer", ["word", "typed", "subword"])
@pytest.mark.parametrize(
    "captions",
    [
        ["A NASA man's T-shirt, hat and dog.", "Two dogs run. They play, in Rome."] * 2,
        ["一只狗，在 NASA 跑。", "两只猫。"],
    ],
)
def test_tokens_are_spelt_as_the_processor_spells_them(exported, make_model, tokenizer, captions, tmp_path):
    model = make_model("lstm", captions, processor_settings={"tokenizer": tokenizer.replace("typed", "word")})
    if tokenizer == "typed":
        learn_typed_words(model, "", [captions], None, keep_others=False)
    processor, folder = model.processor, shutil.copytree(exported, tmp_path / "export")
    processor.style = learn_style(captions) if tokenizer == "word" else None
    write_settings(model, folder)
    drawn = torch.randint(4, model.config.vocab_size, (50, 5), generator=torch.Generator().manual_seed(0)).tolist()
    spell, labels = script.Captioner(folder).spell, processor.labels(captions)
    possessive = processor.tokenizer.get_vocab().get("'s")
    for tokens in labels + [own for own in drawn if possessive not in own]:
        assert [spell(tokens)] == processor.texts(torch.tensor([tokens]))


def test_pictures_give_the_models_pixels(exported, tiny_model_folder, tmp_path):
    (picture,), exif = drawn_pictures(1), Image.Exif()
    exif[0x0112] = 6
    faded, lab = picture.convert("RGBA"), ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    faded.putalpha(picture.getchannel("G"))
    saved = {
        "turned.jpg": (picture, {"exif": exif}),
        "turned.tif": (picture, {"exif": exif}),
        "cmyk.jpg": (picture.convert("CMYK"), {}),
        "other-profile.jpg": (picture, {"icc_profile": lab}),
        "faded.png": (faded, {}),
        "white-logo.png": (logo("white"), {}),
        "palette.gif": (picture.convert("P"), {"transparency": 0}),
        "deep.png": (Image.fromarray(np.asarray(picture.convert("L"), np.uint16) * 257), {}),
        "floats.tif": (Image.fromarray(np.asarray(picture.convert("L"), np.float32) / 255), {}),
    }
    own, processor = script.Captioner(exported), pipeline(tiny_model_folder).processor
    for name, (content, options) in saved.items():
        content.save(tmp_path / name, **options)
        np.testing.assert_allclose(own.pixels(tmp_path / name), processor(tmp_path / name).pixel_values, atol=1e-5)


def test_the_script_runs_without_our_libraries_and_goes_on_past_a_bad_file(
    exported, tiny_model_folder, shapes, python, tmp_path
):
    for name in ("torch", "transformers", "tokenizers", "onnx", "captioner", "modeling_captioning"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    (tmp_path / "bad.jpg").write_text("no picture")
    files = shapes["test"]["file"][:]
    words = [exported / "caption.py", files[0], tmp_path / "bad.jpg", tmp_path / "gone.jpg", *files[1:]]
    (tmp_path / "phone").mkdir()
    pillow_heif.from_pillow(Image.open(files[0])).save(heic := tmp_path / "phone" / "one.HEIC")
    words.append(heic.parent)
    shutil.copy(tmp_path / "bad.jpg", tmp_path / "phone" / "two.jpg")
    result = python(*words, PYTHONPATH=str(tmp_path), OMP_NUM_THREADS="2")
    assert result.stdout.strip() == str(api.caption([*files, heic], model=tiny_model_folder))
    assert result.returncode == 2 and [line.split(": ")[0][-8:] for line in result.stderr.splitlines()] == [
        "/bad.jpg",
        "gone.jpg",
        "/two.jpg",
    ]
    assert not any(b"site-packages" in file.read_bytes() for file in exported.glob("*.onnx"))


def test_the_confidence_is_the_models(exported, tiny_model_folder, shapes):
    pictures = [*shapes["test"]["file"], *drawn_pictures(2)]
    expected = [
        (one["generated_text"], pytest.approx(one["confidence"], abs=1e-3))
        for (one,) in pipeline(tiny_model_folder)(pictures, return_confidence=True)
    ]
    assert list(map(script.Captioner(exported).with_confidence, pictures)) == expected


def test_a_clip_is_seen_as_the_model_sees_it(make_model, shapes, tmp_path):
    model = make_model("lstm", shapes["train"]["captions"], processor_settings={"num_frames": 4})
    model.see_motion()
    torch.nn.init.normal_(model.motion.weight)
    model.save_pretrained(tmp_path / "model")
    api.export(tmp_path / "export", model=tmp_path / "model")
    frames = [Image.open(shapes["test"][0]["file"]).rotate(0, translate=(3 * step, step)) for step in range(6)]
    own, pipe, found = script.Captioner(tmp_path / "export"), pipeline(model), []
    for name, (first, *others) in {"there.gif": frames, "back.gif": frames[::-1], "still.png": frames[:1]}.items():
        first.save(clip := tmp_path / name, save_all=True, append_images=others)
        found.append(own.encode(clip))
        np.testing.assert_allclose(found[-1], model.encode(**pipe.processor(clip)).detach(), atol=2e-3)
        assert own(clip) == pipe(clip)[0]["generated_text"]
    assert not np.allclose(*found[:2], atol=0.1)


def test_a_language_models_layers_and_embeddings_shrink_and_compute_the_same():
    torch.manual_seed(0)
    layers, words = torch.nn.Sequential(torch.nn.Embedding(200, 64), torch.nn.Linear(64, 128)), torch.arange(5)
    graph = traced(layers, {"words": words}, ["logits"])
    size = graph.ByteSize()
    quantise_language_model(graph.graph)
    graph.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    (found,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"words": words.numpy()})
    np.testing.assert_allclose(found, layers(words).detach(), atol=0.03)
    assert graph.ByteSize() < 0.35 * size


def test_int8_shrinks_the_backbone_and_reports_its_cost(captioner, make_model, siglip, shapes, shapes_folder, tmp_path):
    model = make_model("lstm", shapes["train"]["captions"], backbone=siglip)
    model.save_pretrained(tmp_path / "model")
    result = api.export(tmp_path / "export", shapes_folder, model=tmp_path / "model", int8=True)
    own, files = script.Captioner(tmp_path / "export"), shapes["validation"]["file"][:]
    cost, floats = result["int8"], [one[0]["generated_text"] for one in pipeline(model)(files)]
    assert cost["same_captions"] == sum(own(file) == text for file, text in zip(files, floats, strict=True))
    assert 0.99 < cost["feature_cosine"] < 0.999999 and "CIDEr-D changes by" in str(result)
    weights = sum(weight.numel() for weight in model.encoder.parameters())
    assert (tmp_path / "export" / "encoder.onnx").stat().st_size < 2.5 * weights


def test_an_export_that_differs_from_its_model_is_not_written(
    captioner, exported, tiny_model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("captioner.exports.graphs.encoder_graph", lambda *_: onnx.load(exported / "encoder.onnx"))
    monkeypatch.setattr("captioner.exports.graphs.decoder_parts", lambda *_: {})
    monkeypatch.setattr("captioner.exports.graphs.agreement_graph", lambda *_: onnx.ModelProto())
    monkeypatch.setattr("captioner.exports.decoder.decoder_graph", lambda *_: onnx.load(exported / "decoder.onnx"))
    monkeypatch.setattr(script.Captioner, "spell", lambda *_: "another caption")
    result = captioner("export", "--model", tiny_model_folder, "--output-dir", tmp_path / "export")
    assert result.status == 2 and "only 0 of 4" in result.err and not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_refused(captioner, exported, make_model, tiny_model_folder, tmp_path):
    make_model("lstm", ["a dog"], backbone=None).save_pretrained(tmp_path / "features")
    for flags, cause in [
        (["--model", tmp_path / "features", "--output-dir", tmp_path / "new"], "stored features"),
        (["--model", tiny_model_folder, "--do-sample", "--output-dir", tmp_path / "new"], "sampling"),
        (["--output-dir", tiny_model_folder, "--overwrite"], "left as it is"),
        (["--output-dir", exported], "--overwrite"),
    ]:
        result = captioner("export", *flags)
        assert result.status == 2 and cause in result.err
    newer = shutil.copytree(exported, tmp_path / "newer")
    (newer / "export.json").write_text(json.dumps({"format_version": script.FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match="another format"):
        script.Captioner(newer)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("v1-export", "a blue circle"),
        ("v3-export", "a blue triangle"),
        ("v4-export", "a blue circle to the left of a blue circle"),
    ],
)
def test_an_export_of_each_version_still_runs_and_can_be_replaced(python, tmp_path, name, written):
    folder = shutil.copytree(RELEASED / name, tmp_path / "export")
    picture = RELEASED / "shapes/train-0000.png"
    assert python(folder / "caption.py", picture).stdout == f"{picture}\t{written}\n"
    with pytest.raises(FileExistsError, match="holds an export"):
        api.export(folder, model=RELEASED / "v2-start")
    api.export(folder, model=RELEASED / "v2-start", num_beams=4, consensus_samples=8, overwrite=True)
    assert script.Captioner(folder)(picture) == "a blue circle"
    with pytest.raises(FileExistsError, match="holds an export"):  # The new one is recognised too.
        api.export(folder, model=RELEASED / "v2-start")
