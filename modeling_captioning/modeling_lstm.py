"""The captioner of "Language Resource Efficient Learning for Captioning" (Chen et al., 2021), section 5.1."""

from .configuration_captioning import OLDEST_TRANSFORMERS  # noqa: F401

# isort: split
from itertools import accumulate
from typing import Any, ClassVar

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional
from transformers import GenerationMixin

from .configuration_captioning import CaptionerConfig
from .decoding import DecoderState, Tensors
from .layers import Linear, linear, lstm_update
from .modeling_base import Captioner
from .vision import VisionEncoder, clip_length

# Adam moves all weights at one pace, so this says how much faster the flow is learnt from.
_FLOW_GAIN = 4.0

_SIDES = (56, 28, 14, 7)
_COLOURS = 3
_NOISE = 0.04  # A smaller change of a normalised pixel is taken for grain or compression.
_FLOOR = 1e-6
_DRIFT_SCALE = 6
_CLOSE_UP_DEVIATIONS, _CLOSEST = 2.5, 0.15  # The second is a share of the side.
# For each half of a clip: four flows at each scale, each colour's change, the drift, and how much changes.
FLOW_SIZE = 2 * (4 * len(_SIDES) + _COLOURS + 2 + 1)


@strict
class LstmCaptionerConfig(CaptionerConfig):
    """The captioner of Chen et al. (2021): one pooled feature starts an LSTM. See `CaptionerConfig` for the rest.

    Args:
        feature_skip: The first state also goes, through a linear layer, to the output at every step. With few
            captions an LSTM does not learn to remember the picture.
        feature_scale: Multiplies the standardised feature. Below 1, it keeps a wide feature from saturating the state.
        sees_motion: It also reads what moves in a clip, and which way. See `MotionEncoder`.

    Example:
        >>> LstmCaptionerConfig(hidden_size=256, embedding_size=256, feature_skip=True)
    """

    model_type = "lstm-captioner"

    feature_skip: bool = False
    feature_scale: float | int = 1.0
    sees_motion: bool = False

    @property
    def encoded_size(self) -> int:
        return 3 * self.feature_size + FLOW_SIZE if self.sees_motion else self.feature_size


class MotionEncoder(VisionEncoder):
    """With `sees_motion`, it also says what moves in a clip, and which way. A mean of frames cannot tell that."""

    def join_frames(self, clips: Tensor, frames: Tensor) -> Tensor:
        if not self.sees_motion:
            return frames.mean(1)
        return torch.cat([frames.mean(1), self._motion(clips, frames)], 1)

    def _motion(self, clips: Tensor, frames: Tensor) -> Tensor:
        """A close-up of what moves less the mean frame, the clip's end less its start, and the flow."""
        if not (half := frames.shape[1] // 2):
            return frames.new_zeros(frames.shape[0], 2 * frames.shape[2] + FLOW_SIZE)
        close_up = torch.cat(self.pooled_parts(self.run_backbone(close_ups(clips)[:, None])), 1)
        trend = frames[:, -half:].mean(1) - frames[:, :half].mean(1)
        return torch.cat([close_up - frames.mean(1), trend, describe_flow(clips)], 1)


class LstmCaptionerForConditionalGeneration(Captioner, GenerationMixin):
    """One pooled feature, through one linear layer, starts the state of an LSTM.

    Example:
        >>> processor = CaptioningProcessor.from_backbone("microsoft/resnet-50", captions)
        >>> model = LstmCaptionerForConditionalGeneration.from_backbone("microsoft/resnet-50", processor)
        >>> model(**processor(images=["dog.jpg"], captions=["a dog on the grass"])).loss
    """

    config: LstmCaptionerConfig
    lstm: Any  # torch names its weights at run time.
    config_class = LstmCaptionerConfig
    encoder_class = MotionEncoder
    card_title = "LSTM captioner"
    card_summary = (
        "A pooled feature of the input starts an LSTM that writes the caption (Chen, Wu, Zhao and Jin, "
        '"Language Resource Efficient Learning for Captioning", 2021).'
    )
    default_recipe: ClassVar[dict[str, Any]] = {"batch_size": 64}

    def __init__(self, config: LstmCaptionerConfig) -> None:
        super().__init__(config)
        self.projection = Linear(config.feature_size, config.hidden_size)
        self.lstm = nn.LSTM(config.embedding_size, config.hidden_size, batch_first=True)
        if config.feature_skip:
            self.skip = nn.Linear(config.hidden_size, config.hidden_size)
        if config.sees_motion:
            self._add_motion_layer()
        self.post_init()

    def _add_motion_layer(self) -> None:
        config = self.config
        if config.stored_features or clip_length(config.vision_config):
            raise ValueError("--motion needs a backbone that reads a clip frame by frame. Leave it out.")
        self.motion = Linear(config.encoded_size - config.feature_size, 2 * config.hidden_size, bias=False)
        self.encoder.sees_motion = True

    def see_motion(self) -> None:
        if not self.config.sees_motion:
            self.config.sees_motion = True
            self._add_motion_layer()
            nn.init.zeros_(self.motion.to(self.device).weight)

    def card_entries(self) -> dict[str, Any]:
        switched_on = [name for name in ("feature_skip", "sees_motion") if getattr(self.config, name)]
        return super().card_entries() | dict.fromkeys(switched_on, True)

    def keep_what_it_sees(self) -> None:
        self.projection.requires_grad_(False)

    def start(self, features: Tensor, mask: Tensor | None = None) -> DecoderState:
        """The encoder: c_0 = W x + b, and h_0 = tanh(c_0)."""
        look, motion = features.tensor_split([self.config.feature_size], 1)
        x = self.feature_dropout(self.standardizer(look) * self.config.feature_scale)  # (inputs, channels)
        cell = self.projection(x).to(x.dtype)  # (inputs, hidden)
        to_cell, to_output = self._read_motion(motion).to(x.dtype).chunk(2, 1) if self.config.sees_motion else (0, 0)
        cell = cell + to_cell
        hidden = cell.tanh()
        context = {"skip": self.skip(hidden) + to_output} if self.config.feature_skip else {}
        return self.first_state(context, {"hidden": hidden, "cell": cell})

    def _read_motion(self, motion: Tensor) -> Tensor:
        """Features that come with no motion, such as those of the text bridge, stand still."""
        motion = functional.pad(motion.to(self.dtype), (0, self.motion.in_features - motion.shape[1]))
        close_up, trend, flow = motion.split([self.config.feature_size] * 2 + [FLOW_SIZE], 1)
        scale = self.config.feature_scale / self.standardizer.scale
        looks = torch.cat([scale * close_up, scale * trend], 1)
        return self.motion(torch.cat([self.feature_dropout(looks), _FLOW_GAIN * flow], 1))

    def feed(self, words: Tensor, tags: Tensor | None) -> Tensor:
        """The last word's share of the gates: W_e E[y_t-1] + b."""
        if words.is_cpu and not self.embedding_dropout.training and not is_compiling():
            # Without dropout a word's share is the same wherever it stands, and a batch has few distinct words.
            distinct, places = words.unique(return_inverse=True)
            return self._gates_of(distinct).index_select(0, places)
        return self._gates_of(words)

    def _gates_of(self, words: Tensor) -> Tensor:
        embedded = self.embed_words(words)  # (captions, embedding)
        return linear(embedded, self.lstm.weight_ih_l0, self.lstm.bias_ih_l0 + self.lstm.bias_hh_l0)

    def advance(self, state: DecoderState, fed: Tensor) -> tuple[Tensors, DecoderState]:
        """The decoder: h_t, c_t = LSTM(y_t-1, h_t-1, c_t-1). `read_out` then gives p(y_t) = softmax(W_o h_t + b_o)."""
        gates = fed + linear(state.memory["hidden"], self.lstm.weight_hh_l0)  # (captions, 4 * hidden)
        hidden, cell = lstm_update(gates, state.memory["cell"])  # (captions, hidden)
        output = hidden + state.per_caption("skip") if self.config.feature_skip else hidden
        return {"hidden": output}, state.remember(hidden=hidden, cell=cell)

    def unroll(self, state: DecoderState, words: Tensor, tags: Tensor, present: Tensor) -> Tensors:
        # A CPU gains most from skipping the padding, and an accelerator from a single call.
        if words.is_cpu:
            return super().unroll(state, words, tags, present)
        return self._unroll_at_once(state, words, present)

    def _unroll_at_once(self, state: DecoderState, words: Tensor, present: Tensor) -> Tensors:
        first = (state.memory["hidden"][None], state.memory["cell"][None])
        outputs, _ = self.lstm(self.embed_words(words), first)  # (captions, steps, hidden)
        if self.config.feature_skip:
            outputs = outputs + state.per_caption("skip")[:, None]
        return {"hidden": outputs[present]}


def describe_flow(clips: Tensor) -> Tensor:
    """(clips, frames, 3, H, W) to (clips, FLOW_SIZE), from -1 to 1. All are 0 where nothing moves.

    Where brightness changes, its change in time times its slope in space points along the motion (Horn and Schunck,
    1981). That holds while a thing moves less than its blur, so it is read at several scales.
    """
    pyramid = list(accumulate(_SIDES, _shrunk, initial=clips.float()))[1:]
    half = clips.shape[1] // 2 + 1  # frames
    spans = (slice(None, half), slice(-half, None))
    return torch.cat([_describe_span([level[:, span] for level in pyramid]) for span in spans], 1).to(clips.dtype)


def close_ups(clips: Tensor) -> Tensor:
    """(clips, 3, H, W): the part of a frame that changes most, enlarged. Where nothing moves, it is the whole frame."""
    rows, small = torch.arange(len(clips)), _shrunk(clips.float(), _SIDES[0])
    amount = _change(small).abs().sum(2)
    busiest = amount.sum((2, 3)).argmax(1)
    weights, places = amount[rows, busiest][:, None] + _FLOOR, _places(amount)
    weights = weights / weights.sum((2, 3), keepdim=True)
    centres = (weights * places).sum((2, 3))  # (clips, x and y)
    deviations = (weights * (places - centres[..., None, None]).square()).sum((2, 3)).sqrt()
    reach = (_CLOSE_UP_DEVIATIONS * deviations.amax(1, keepdim=True)).clamp(_CLOSEST, 1.0)
    windows = torch.cat([reach.expand(-1, 2).diag_embed(), centres.clamp(reach - 1, 1 - reach)[..., None]], 2)
    frames = clips[rows, busiest].float()
    grid = functional.affine_grid(windows, list(frames.shape), align_corners=False)
    return functional.grid_sample(frames, grid, padding_mode="reflection", align_corners=False).to(clips.dtype)


def _shrunk(clips: Tensor, side: int) -> Tensor:
    frames = functional.interpolate(clips.flatten(0, 1), (side, side), mode="bilinear", antialias=True)
    return frames.unflatten(0, clips.shape[:2])


def _change(clips: Tensor) -> Tensor:
    return functional.softshrink(clips.diff(dim=1), _NOISE)


def _describe_span(pyramid: list[Tensor]) -> Tensor:
    change = _change(pyramid[0])  # (clips, pairs, 3, side, side)
    amount = change.abs().sum(2)
    totals = amount.sum((2, 3))  # (clips, pairs)
    centres = torch.einsum("cpyx,dyx->cpd", amount, _places(amount)) / (totals[..., None] + _FLOOR)
    both_move = (totals[:, 1:] > 0) & (totals[:, :-1] > 0)
    drift = (centres.diff(dim=1) * both_move[..., None]).sum(1) / both_move.sum(1, keepdim=True).clamp(min=1)
    colours = change.sum((1, 3, 4)) / (change.abs().sum((1, 3, 4)) + _FLOOR)
    flows = [_flows(frames, centres, totals > 0) for frames in pyramid]
    how_much = amount.mean((1, 2, 3))[:, None].sqrt()
    return torch.cat([*flows, colours, (_DRIFT_SCALE * drift).tanh(), how_much.tanh()], 1)


def _flows(frames: Tensor, centres: Tensor, moves: Tensor) -> Tensor:
    """The shares of the motion that go right, down, outwards and clockwise about the `centres` of change."""
    between = (frames[:, 1:] + frames[:, :-1]) / 2
    slopes = torch.stack(torch.gradient(between, dim=(4, 3)), 2)  # (clips, pairs, x and y, 3, side, side)
    votes = -(frames.diff(dim=1)[:, :, None] * slopes).sum(3) * moves[..., None, None, None]
    outwards = functional.normalize(_places(frames) - centres[..., None, None], dim=2)
    (right, down), (x, y) = votes.unbind(2), outwards.unbind(2)
    flows = torch.stack([right, down, right * x + down * y, down * x - right * y], 1)
    return flows.sum((2, 3, 4)) / (votes.norm(dim=2).sum((1, 2, 3))[:, None] + _FLOOR)


def _places(like: Tensor) -> Tensor:
    """(x and y, side, side): the middle of each cell, from -1 to 1."""
    side = like.shape[-1]
    steps = (2 * torch.arange(side, device=like.device) + 1) / side - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"))
