import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from caption_cli.main import main
from modeling_captioning.configuration_captioning import I3DConfig
from modeling_captioning.modeling_i3d import I3DModel

# The channels of each block in the released I3D.
MIXED = """3b 64 96 128 16 32 32; 3c 128 128 192 32 96 64; 4b 192 96 208 16 48 64; 4c 160 112 224 24 64 64;
4d 128 128 256 24 64 64; 4e 112 144 288 32 64 64; 4f 256 160 320 32 128 128; 5b 256 160 320 32 128 128;
5c 384 192 384 48 128 128"""
BLOCKS = {name: list(map(int, widths)) for name, *widths in map(str.split, MIXED.split(";"))}


@pytest.fixture(scope="module")
def checkpoint():
    """Random weights under the common checkpoint's names."""
    torch.manual_seed(0)
    units = {"Conv3d_1a_7x7": (64, 3, 7), "Conv3d_2b_1x1": (64, 64, 1), "Conv3d_2c_3x3": (192, 64, 3)}
    inputs = 192
    for name, (b0, b1a, b1b, b2a, b2b, b3b) in BLOCKS.items():
        shapes = {"b0": (b0, inputs, 1), "b1a": (b1a, inputs, 1), "b1b": (b1b, b1a, 3)}
        shapes |= {"b2a": (b2a, inputs, 1), "b2b": (b2b, b2a, 3), "b3b": (b3b, inputs, 1)}
        units |= {f"Mixed_{name}.{branch}": shape for branch, shape in shapes.items()}
        inputs = b0 + b1b + b2b + b3b
    state = {"logits.conv3d.weight": torch.randn(400, 1024, 1, 1, 1) / 32, "logits.conv3d.bias": torch.randn(400)}
    for name, (outputs, inputs, side) in units.items():
        state[f"{name}.conv3d.weight"] = torch.randn(outputs, inputs, side, side, side) / (inputs * side**3) ** 0.5
        state |= {f"{name}.bn.{part}": torch.rand(outputs) + 0.5 for part in ("weight", "running_var")}
        state |= {f"{name}.bn.{part}": torch.randn(outputs) / 10 for part in ("bias", "running_mean")}
    return state


@pytest.fixture(scope="module")
def converted(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("i3d")
    torch.save(checkpoint, folder / "rgb.pt", _use_new_zipfile_serialization=False)
    assert main(["convert-i3d", str(folder / "rgb.pt"), "--output-dir", str(folder / "backbone")]) == 0
    return folder / "backbone"


def reference(state, clip):
    """The network from its description, straight from the checkpoint's tensors."""

    def same(x, kernel, stride, fill):
        pads = []
        for size, k, s in reversed(list(zip(x.shape[2:], kernel, stride, strict=True))):
            total = max(k - (size % s or s), 0)
            pads += [math.floor(total / 2), math.ceil(total / 2)]
        return functional.pad(x, pads, value=fill)

    def unit(x, name, stride=(1, 1, 1)):
        weight = state[f"{name}.conv3d.weight"]
        x = functional.conv3d(same(x, weight.shape[2:], stride, 0), weight, stride=stride)
        norm = [state[f"{name}.bn.{part}"] for part in ("running_mean", "running_var", "weight", "bias")]
        return functional.batch_norm(x, *norm, eps=0.001).relu()

    def pool(x, kernel, stride):
        return functional.max_pool3d(same(x, kernel, stride, -math.inf), kernel, stride)

    x = pool(unit(clip.transpose(1, 2), "Conv3d_1a_7x7", (2, 2, 2)), (1, 3, 3), (1, 2, 2))
    x = pool(unit(unit(x, "Conv3d_2b_1x1"), "Conv3d_2c_3x3"), (1, 3, 3), (1, 2, 2))
    for name in BLOCKS:
        at = f"Mixed_{name}."
        deep = [unit(unit(x, f"{at}b{branch}a"), f"{at}b{branch}b") for branch in (1, 2)]
        x = torch.cat([unit(x, at + "b0"), *deep, unit(pool(x, (3, 3, 3), (1, 1, 1)), at + "b3b")], 1)
        if name in ("3c", "4f"):
            x = pool(x, (3, 3, 3) if name == "3c" else (2, 2, 2), (2, 2, 2))
    return x, functional.conv3d(x, state["logits.conv3d.weight"], state["logits.conv3d.bias"]).mean((2, 3, 4))


@pytest.mark.parametrize(("frames", "height", "width"), [(16, 64, 32), (9, 37, 70), (1, 1, 1)])
def test_a_converted_checkpoint_equals_the_reference(frames, height, width, checkpoint, converted):
    clip = torch.rand(2, frames, 3, height, width) * 2 - 1
    with torch.no_grad():
        output, (grid, logits) = I3DModel.from_pretrained(converted)(clip), reference(checkpoint, clip)
    assert output.last_hidden_state.shape == (2, -(-frames // 8) * -(-height // 32) * -(-width // 32), 1024)
    expected = (grid.flatten(2).transpose(1, 2), grid.mean((2, 3, 4)), logits)
    torch.testing.assert_close(output.to_tuple(), expected, atol=1e-4, rtol=1e-4)


def test_the_folder_holds_its_preprocessing_and_no_pickle(converted):
    assert {file.name for file in converted.iterdir()} == {
        "config.json",
        "model.safetensors",
        "preprocessor_config.json",
    }
    settings = json.loads((converted / "preprocessor_config.json").read_text(encoding="utf-8"))
    assert settings == {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"longest_edge": 224}}


def test_a_training_scripts_checkpoint_without_a_head(checkpoint, tmp_path):
    state = {f"module.{name}": tensor for name, tensor in checkpoint.items() if "logits" not in name}
    state["module.Mixed_3b.b0.bn.num_batches_tracked"] = torch.tensor(7)
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "run.pt")
    assert main(["convert-i3d", str(tmp_path / "run.pt"), "--output-dir", str(tmp_path / "o"), "--num-frames=8"]) == 0
    model = I3DModel.from_pretrained(tmp_path / "o")
    assert model.config.num_frames == 8
    assert model(torch.zeros(1, 2, 3, 8, 8)).logits is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"Mixed_4e.b2b.bn.running_var": None}, "no Mixed_4e.b2b.bn.running_var"),
        ({"Conv3d_1a_7x7.conv3d.weight": torch.zeros(64, 2, 7, 7, 7)}, "optical-flow"),
        ({"Mixed_3b.b0.bn.bias": torch.zeros(1)}, "is [1], not [64]"),
        ({"Mixed_3b.b0.bn.bias": torch.full((64,), math.nan)}, "NaN"),
        ({"Mixed_3b.b0.conv3d.bias": torch.zeros(64)}, "no place for Mixed_3b.b0.conv3d.bias"),
    ],
)
def test_another_network_is_refused(change, cause, checkpoint, tmp_path, capsys):
    torch.save({name: value for name, value in (checkpoint | change).items() if value is not None}, tmp_path / "x.pt")
    assert main(["convert-i3d", str(tmp_path / "x.pt"), "--output-dir", str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_bad_files_are_refused_and_no_code_runs(tmp_path, capsys):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(MakesAFile(), tmp_path / "code.pt")
    torch.save([torch.zeros(1)], tmp_path / "list.pt")
    (tmp_path / "page.pt").write_bytes(b"<html>")
    causes = {"code": "never loaded", "list": "not a state dict", "page": "damaged", "gone": "no such file"}
    for name, cause in causes.items():
        assert main(["convert-i3d", str(tmp_path / f"{name}.pt"), "--output-dir", str(tmp_path / "out")]) == 2
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_a_full_folder_is_not_overwritten(converted, capsys):
    assert main(["convert-i3d", str(converted.parent / "rgb.pt"), "--output-dir", str(converted)]) == 2
    assert "not an empty folder" in capsys.readouterr().err


def test_missing_weights_are_never_filled_at_random(tmp_path):
    I3DModel(I3DConfig(hidden_size=128)).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({name: tensor for name, tensor in weights.items() if "4c" not in name}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"missing, such as blocks\.4c"):
        I3DModel.from_pretrained(tmp_path)


def test_every_weight_can_be_fine_tuned():
    torch.manual_seed(0)
    model = I3DModel(I3DConfig(hidden_size=128, num_classes=3))
    model(torch.rand(2, 4, 3, 40, 40)).logits.square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


@pytest.mark.parametrize("settings", [{"hidden_size": 200}, {"num_frames": 0}, {"num_frames": "8"}])
def test_impossible_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        I3DConfig(**settings)


def test_a_wrong_layout_is_refused():
    with pytest.raises(ValueError, match="batch, frames, 3"):
        I3DModel(I3DConfig(hidden_size=128))(torch.zeros(1, 3, 8, 32, 32))
