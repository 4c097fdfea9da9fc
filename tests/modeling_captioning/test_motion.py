"""What moves in a clip, and which way, on motions that are drawn from their equations."""

import math

import pytest
import torch

from modeling_captioning import LstmCaptionerForConditionalGeneration
from modeling_captioning.modeling_lstm import FLOW_SIZE, close_ups, describe_flow

RIGHT, DOWN, OUTWARDS, CLOCKWISE = range(4)
Y, X = torch.meshgrid(*[torch.linspace(-1, 1, 96)] * 2, indexing="ij")


def bar(x=0.0, y=0.0, size=0.2, angle=0.0):
    along = (X - x) * math.cos(angle) + (Y - y) * math.sin(angle)
    across = (Y - y) * math.cos(angle) - (X - x) * math.sin(angle)
    return torch.exp(-((along / size) ** 2) - (2 * across / size) ** 2).expand(3, -1, -1)


def clip(draw, frames=8):
    return torch.stack([draw(time) for time in torch.linspace(-1, 1, frames).tolist()])[None]


@pytest.mark.parametrize("frames", [2, 3, 8])
@pytest.mark.parametrize(
    ("draw", "kind"),
    [
        (lambda time: bar(x=0.3 + 0.1 * time), RIGHT),
        (lambda time: bar(y=0.1 * time), DOWN),
        (lambda time: bar(-0.4, 0.3, size=0.25 + 0.1 * time), OUTWARDS),
        (lambda time: bar(size=0.5, angle=0.5 * time), CLOCKWISE),
    ],
)
def test_each_motion_has_its_own_flow_and_its_reversal_the_opposite(draw, kind, frames):
    forwards = clip(draw, frames)
    halves, reversed_halves = (describe_flow(one).view(2, -1)[:, :4] for one in (forwards, forwards.flip(1)))
    assert halves.argmax(1).tolist() == [kind, kind] and halves[:, kind].min() > 0.2
    torch.testing.assert_close(reversed_halves, -halves.flip(0), atol=1e-4, rtol=0)


def test_a_turn_shows_in_the_two_halves():
    first, second = describe_flow(clip(lambda time: bar(x=-0.3 * abs(time)), 9)).view(2, -1)[:, RIGHT]
    assert first > 0.3 and second < -0.3


def test_grain_is_no_motion():
    grain = 0.01 * torch.randn(1, 8, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    still = clip(lambda _: bar()) + grain
    assert torch.equal(describe_flow(still), torch.zeros(1, FLOW_SIZE))
    torch.testing.assert_close(close_ups(still), still[:, 0], atol=1e-4, rtol=0)


def test_the_close_up_shows_what_moves_and_not_what_stands():
    shown = close_ups(clip(lambda time: bar(0.5 + 0.2 * time, 0.5) - bar(-0.5, -0.5)))
    assert shown.min() > -0.01 and shown.mean() > 4 * bar().mean()


def test_a_model_that_is_given_motion_writes_as_before_and_keeps_it_when_saved(make_model, tmp_path):
    model = make_model("lstm", ["a dog runs", "a cat sits"], feature_skip=True)
    moving, labels = clip(lambda time: bar(x=0.3 * time)), torch.tensor([[4, 5, 2]])

    def loss(model, pixels):
        return model(pixel_values=pixels, labels=labels).loss.item()

    before = loss(model, moving)
    assert loss(model, moving.flip(1)) == pytest.approx(before)
    model.see_motion()
    assert loss(model, moving) == pytest.approx(before)
    torch.nn.init.normal_(model.motion.weight, std=0.1)
    model.save_pretrained(tmp_path)
    loaded = LstmCaptionerForConditionalGeneration.from_pretrained(tmp_path)
    assert loss(loaded, moving) == pytest.approx(loss(model, moving))
    assert loss(loaded, moving) != pytest.approx(loss(loaded, moving.flip(1)))
    # A picture is the same alone as among clips, where its frame is repeated.
    assert loss(loaded, moving[:, 0]) == pytest.approx(loss(loaded, moving[:, [0] * 8]), abs=1e-3)
