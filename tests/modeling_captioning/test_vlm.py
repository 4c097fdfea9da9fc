"""Our SmolVLM against that of transformers, and our adapters against peft's Activated LoRA."""

import json
import re
import shutil
import unicodedata

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import captioner
from dataset_scripts.feature_cache import feature_store
from modeling_captioning import VlmCaptionerForConditionalGeneration, layers, modeling_vlm, vision
from modeling_captioning.smolvlm import caption_tokenizer

PROMPT = 'Read {{ "the" }} label\\n.'


def log_probability(model, inputs, tokens, banned, **options):
    """Of a caption's tokens, by a model of transformers or of peft."""
    ids = torch.cat([inputs["input_ids"], tokens[None]], 1)
    logits = model(input_ids=ids, pixel_values=inputs["pixel_values"], **options).logits[0, -len(tokens) - 1 : -1]
    return logits.index_fill(1, torch.tensor(banned), -torch.inf).log_softmax(1).gather(1, tokens[:, None]).sum()


def test_before_training_it_is_the_published_model(make_vlm, smolvlm, shapes):
    model, picture = make_vlm(untouched=True, prompt=PROMPT), Image.open(shapes["test"][0]["file"]).convert("RGB")
    published = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(
        smolvlm, do_image_splitting=False, do_resize=False, resample=3
    )
    request = [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": PROMPT}]}]
    theirs = processor.apply_chat_template(
        request, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ours = model.processor(images=picture, captions="a red (circle): 500")
    expected = log_probability(published, theirs, ours["labels"][0], model.config.banned_token_ids)
    assert -model(**ours).loss.item() == pytest.approx(expected.item(), abs=0.05)


def test_the_exported_adapters_give_its_captions_and_gradients_in_peft(make_vlm, smolvlm, shapes, tmp_path, capsys):
    model, file = make_vlm(prompt=PROMPT, lora_rank=4), shapes["test"][0]["file"]
    model.save_pretrained(tmp_path / "model")
    captioner.export(tmp_path / "peft", model=tmp_path / "model", peft=True)
    captioner.export(tmp_path / "peft", model=tmp_path / "model", peft=True, overwrite=True)
    assert not list((tmp_path / "peft").glob("*.py"))
    snippet = re.search("```python\n(.*?)```", (tmp_path / "peft/README.md").read_text(), re.DOTALL)[1]
    capsys.readouterr()
    exec(snippet.replace('"."', repr(str(tmp_path / "peft"))).replace('"photo.jpg"', repr(file)), names := {})
    printed, caption = capsys.readouterr().out.strip(), captioner.pipeline(model)(file)[0]["generated_text"]
    assert printed == caption.strip() != captioner.pipeline(make_vlm(True, prompt=PROMPT))(file)[0]["generated_text"]

    ours = model.processor(images=file, captions="a red circle")
    theirs = dict(names["model"].requires_grad_().named_parameters())
    expected = log_probability(names["model"], names["inputs"], ours["labels"][0], model.config.banned_token_ids)
    (loss := model(**ours).loss).backward()
    (-expected).backward()
    assert -loss.item() == pytest.approx(expected.item(), abs=0.05)
    reference = theirs["base_model.model.model.text_model.layers.0.self_attn.k_proj.lora_A.default.weight"].grad
    assert torch.cosine_similarity(model.layers[0].k_proj.lora_a.grad.flatten(), reference.flatten(), 0) > 0.999
    with pytest.raises(ValueError, match="only peft runs"):
        captioner.pipeline(tmp_path / "peft")


def test_transformers_alone_refuses_the_adapters_that_it_would_never_switch_on(make_vlm, smolvlm, tmp_path):
    make_vlm().save_pretrained(tmp_path / "model")
    captioner.export(folder := str(tmp_path / "peft"), model=tmp_path / "model", peft=True)
    with pytest.raises((OSError, ValueError), match=r"needs peft\.PeftModel"):
        transformers.pipeline("image-text-to-text", model=folder)
    with pytest.raises((OSError, ValueError), match=r"needs peft\.PeftModel"):
        transformers.AutoModelForImageTextToText.from_pretrained(folder)


def test_products_in_bfloat16_barely_change_the_features_and_float32_can_be_asked_for(
    make_vlm, shapes, tmp_path, monkeypatch
):
    if not layers.is_usable():
        pytest.skip("needs oneDNN")
    for name, value in {"has_bfloat16": lambda: True, "is_always_faster": lambda: True, "FEWEST_WEIGHTS": 1}.items():
        monkeypatch.setattr(vision, name, value)
    make_vlm().save_pretrained(tmp_path)
    usual, exact = (captioner.pipeline(tmp_path, dtype=dtype) for dtype in (None, "float32"))
    pixels = usual.processor(images=shapes["test"]["file"][:2])["pixel_values"]
    rounded, plain = (pipe.model.encode(pixels).float() for pipe in (usual, exact))
    assert 0 < (rounded - plain).norm() / plain.norm() < 0.02
    assert len({feature_store(pipe.model, pipe.processor).folder for pipe in (usual, exact)}) == 2


def test_what_adapters_cannot_hold_is_refused(make_vlm, smolvlm, tiny_model_folder, tmp_path):
    make_vlm().save_pretrained(tmp_path / "model")
    make_vlm(train_backbone=True).save_pretrained(tmp_path / "tower")
    for settings, message in [
        ({"model": tiny_model_folder}, "has no adapters"),
        ({"model": tmp_path / "tower"}, "trained vision tower"),
        ({"model": tmp_path / "model", "num_beams": 3}, "no beam search"),
        ({"model": tmp_path / "model", "int8": True}, "for ONNX"),
    ]:
        with pytest.raises(ValueError, match=message):
            captioner.export(tmp_path / "peft", peft=True, **settings)
    assert not (tmp_path / "peft").exists()


def test_samples_of_any_length_replay_to_their_own_scores(make_vlm, random_features):
    model = make_vlm()
    model.word_head.bias.data[model.config.eos_token_id] = 5
    features = random_features(model, 3)
    drawn = model.roll_out(features=features, samples=4, greedy=True)
    assert len(set((drawn.words != model.config.pad_token_id).sum(-1).flatten().tolist())) > 2
    assert not torch.isin(drawn.words, torch.tensor(model.config.banned_token_ids[3:])).any()
    torch.testing.assert_close(model(features=features, rollout=drawn.words).log_probs, drawn.scores, atol=1e-3, rtol=0)


def test_training_reads_each_prefix_once_while_memory_lasts(make_vlm, random_features, monkeypatch):
    model, reads = make_vlm(), []
    features, labels = random_features(model, 3), torch.tensor([[20, 21, 5]] * 3)
    expected, read = model(features=features, labels=labels).loss, model._read
    one_prefix = sum(part.nbytes for name, part in model.start(features[:1]).context.items() if "layer" in name) // 2
    monkeypatch.setattr(modeling_vlm, "_PREFIX_MEMORY", 2 * one_prefix)
    monkeypatch.setattr(model, "_read", lambda *part: reads.append(1) or read(*part))
    model.prepare_for_training(rows=None)
    first, *others = (model(features=features, labels=labels).loss for _ in range(3))
    assert all(loss.equal(first) for loss in others) and first.item() == pytest.approx(expected.item(), rel=1e-3)
    assert len(reads) == 2 * (2 + 3)  # The picture, and then the request.


def test_its_folder_is_small_and_loads_without_the_package(make_vlm, python, shapes, tmp_path):
    (model := make_vlm()).save_pretrained(folder := tmp_path / "model")
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    assert (stored["layers.0.q_proj.weight"].dtype, stored["layers.0.q_proj.lora_b"].dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert all(weight.requires_grad == ("lora" in name) for name, weight in loaded.named_parameters())

    file = shapes["test"][0]["file"]
    program = (
        "import json, sys, transformers; sys.modules['modeling_captioning'] = None\n"
        "pipe = transformers.pipeline('image-captioning', model='model', trust_remote_code=True)\n"
        "print(json.dumps(pipe(sys.argv[1])))"
    )
    result = python("-c", program, file, cwd=tmp_path, HF_MODULES_CACHE=str(tmp_path / "modules"))
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == captioner.pipeline(model)(file)


@pytest.fixture(scope="module")
def backend(stock_folder):
    return VlmCaptionerForConditionalGeneration.processor_for(stock_folder("smolvlm"), [])


@given(st.lists(st.one_of(st.text(min_size=1), st.sampled_from(["<image>", "<end_of_utterance>", " ", "\n"]))))
def test_any_text_comes_back_as_it_was_typed(backend, parts):
    caption = unicodedata.normalize("NFC", f"A{''.join(parts)}.")
    assert backend.texts(torch.tensor(backend.token_ids([caption]))) == [caption]


def test_other_models_and_impossible_settings_are_refused(smolvlm, stock_folder, tmp_path):
    vlm = VlmCaptionerForConditionalGeneration
    with pytest.raises(ValueError, match="is not a SmolVLM"):
        vlm.processor_for(stock_folder("llava"), [])
    with pytest.raises(ValueError, match="not SmolVLM's"):
        caption_tokenizer(stock_folder("chat"))
    with pytest.raises(ValueError, match="an image size that 16 divides"):
        vlm.from_backbone(smolvlm, vlm.processor_for(smolvlm, [], image_size=40))
    with pytest.raises(ValueError, match=r"hidden_size is that of .* cannot be changed"):
        vlm.from_backbone(smolvlm, vlm.processor_for(smolvlm, []), hidden_size=8)
    weights = safetensors.torch.load_file(
        (partial := shutil.copytree(smolvlm, tmp_path / "part")) / "model.safetensors"
    )
    del weights["lm_head.weight"]
    safetensors.torch.save_file(weights, partial / "model.safetensors")
    with pytest.raises(ValueError, match="lacks 1 of its weights"):
        vlm.from_backbone(partial, vlm.processor_for(partial, []))
