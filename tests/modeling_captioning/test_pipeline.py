from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from datasets import Image as ImageColumn
from PIL import Image
from transformers.pipelines.pt_utils import KeyDataset

from captioner.predictions.pipelines import pipeline


@pytest.fixture(scope="module")
def pipe(tiny_model_folder):
    return pipeline(tiny_model_folder)


@pytest.fixture(scope="module")
def files(shapes):
    return shapes["test"]["file"][:]


def test_every_form_of_a_picture_gets_the_same_caption(pipe, files):
    path = Path(files[0])
    expected, array = pipe(str(path), return_scores=True), np.asarray(Image.open(path))
    assert list(pipe(path)[0]) == ["generated_text"]
    with path.open("rb") as opened:
        for form in (path, path.read_bytes(), opened, Image.open(path), array, array / 255, {"image": path}):
            assert pipe(form, return_scores=True) == expected


def test_a_url_is_read(pipe, files, hub):
    hub.repos["user/pictures"] = {"private": False, "branches": {"main": {"a.png": Path(files[0]).read_bytes()}}}
    assert pipe(f"{hub.url}/user/pictures/resolve/main/a.png") == pipe(files[0])


def test_lists_generators_and_data_sets_give_each_inputs_result(pipe, files, shapes):
    expected = [pipe(file) for file in files]
    decoded = Dataset.from_dict({"image": files}).cast_column("image", ImageColumn())
    assert pipe(files, batch_size=3, num_workers=2) == expected and pipe([]) == []
    streams = [(file for file in files), shapes["test"], shapes["test"]["file"], decoded, decoded.to_iterable_dataset()]
    for stream in [*streams, KeyDataset(decoded, "image")]:
        assert list(pipe(stream, batch_size=3)) == expected


def test_a_generator_is_read_a_batch_at_a_time(pipe, files):
    source = iter(files)
    next(pipe(source, batch_size=3))
    assert list(source) == files[3:]


def test_generation_arguments_come_with_the_pipeline_or_the_call(tiny_model_folder, files):
    short = pipeline(tiny_model_folder, max_new_tokens=2, device="cpu", batch_size=2)
    assert len(short(files[0])[0]["generated_text"].split()) == 2
    assert len(short(files[0], generate_kwargs={"max_new_tokens": 3})[0]["generated_text"].split()) == 3
    best = short(files[0], num_beams=4, num_return_sequences=4, max_new_tokens=12, return_scores=True)
    assert len({caption["generated_text"] for caption in best}) == 4
    assert best == sorted(best, key=lambda caption: -caption["score"])


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16])
@pytest.mark.parametrize("kind", ["lstm", "mlaic", "transformer"])
def test_half_precision_gives_nearly_the_same_scores(make_model, kind, files, dtype, tmp_path):
    make_model(kind, ["a red circle"]).save_pretrained(tmp_path)
    full, half = (pipeline(tmp_path, dtype=chosen, return_scores=True) for chosen in (None, dtype))
    assert half.model.dtype.itemsize == 2
    assert half(files[0])[0]["score"] == pytest.approx(full(files[0])[0]["score"], abs=0.1)


def test_mlaic_shows_its_tags_objects_and_attention(make_model, files, pipe):
    model = make_model("mlaic", ["a red circle above a square"])
    options = {"return_tags": True, "return_objects": True, "return_attention": True, "num_return_sequences": 2}
    for caption in (caption for result in pipeline(model)(files[:2], **options) for caption in result):
        assert caption["tokens"] == caption["generated_text"].split()
        assert len(caption["tags"]) == len(caption["tokens"]) and set(caption["tags"]) <= set(model.config.tag_names)
        assert caption["attention"].shape == (len(caption["tokens"]), 3, 3)
        np.testing.assert_allclose(caption["attention"].sum((1, 2)), 1, rtol=1e-5)
        assert list(caption["objects"].values()) == sorted(caption["objects"].values(), reverse=True)
        assert caption["objects"].keys() == set(model.config.object_names)
    with pytest.raises(ValueError, match="trained as MLAIC"):
        pipe(files[0], return_tags=True)
