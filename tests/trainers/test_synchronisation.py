"""An accelerator stalls whenever the host reads a value from it. These tests count such reads, on any machine."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

READS = {"item", "tolist", "cpu", "numpy", "nonzero", "masked_select", "__bool__", "__int__", "__float__", "__index__"}


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        indices = (
            (args[1] if isinstance(args[1], tuple) else args[1:2]) if name in ("__getitem__", "__setitem__") else ()
        )
        self.count += name in READS or any(getattr(index, "dtype", None) is torch.bool for index in indices)
        return function(*args, **(kwargs or {}))


@pytest.fixture
def endless_model(make_model, kind, labelled, monkeypatch):
    """Never ends a caption, and prunes as on an accelerator."""
    from modeling_captioning import decoding

    def worth_pruning(position, _, original=decoding.worth_pruning):
        return original(position, torch.device("cuda"))

    monkeypatch.setattr(decoding, "worth_pruning", worth_pruning)
    model = make_model(kind, labelled["train"]["captions"])
    model.word_head.bias.data[model.config.eos_token_id] = -100
    return model


@pytest.mark.parametrize("options", [{"num_beams": 1}, {"do_sample": True}, {"num_beams": 3}])
def test_decoding_reads_once_in_eight_tokens(endless_model, random_features, options):
    with HostReads() as reads:
        assert endless_model.generate(
            features=random_features(endless_model, 5), max_new_tokens=24, **options
        ).shape == (5, 25)
    assert reads.count == 3


@pytest.mark.on_cpu
def test_an_rl_steps_reads_do_not_grow_with_its_rewards_or_tokens(endless_model, make_trainer, labelled):
    def reads_of(inputs, tokens):
        endless_model.generation_config.max_new_tokens = tokens
        trainer = make_trainer("gpc", endless_model, labelled["train"])
        batch = trainer._training_examples().__getitems__(range(inputs))
        with HostReads() as reads:
            trainer.compute_loss(trainer.model, batch).backward()
        return reads.count

    assert reads_of(2, 8) == reads_of(40, 8) == reads_of(2, 24) - 2 < 20


@pytest.mark.parametrize("options", [{"num_beams": 1}, {"do_sample": True}, {"num_beams": 3}])
def test_decoding_keeps_every_tensor_on_the_models_device(make_model, kind, random_features, options):
    model = make_model(kind, ["a red circle"]).to("meta")
    assert model.generate(features=random_features(model, 2).to("meta"), max_new_tokens=7, **options).is_meta
