"""MLAIC: "A Multi-task Learning Approach for Image Captioning" (Zhao et al., 2018). Equations are the paper's."""

from .configuration_captioning import OLDEST_TRANSFORMERS  # noqa: F401

# isort: split
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import safetensors.torch
import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from transformers import GenerationMixin, initialization

from .configuration_captioning import CaptionerConfig
from .decoding import Decoded, DecoderState, Step, Tensors
from .layers import Linear, LSTMCell, at_least_float32
from .model_folder import TAGS_NAME, stored_tensors
from .modeling_base import Caption, Captioner, CaptionerOutput
from .processing_captioning import IGNORED, CaptioningProcessor
from .vision import masked_mean

_GATE_SLOPE = 4  # An LSTM's state is small, and would hardly open or close the gate.


TAG_DICTIONARY_VERSION = 1
_NEVER = -1e4  # It fits float16.

_REPEAT_BIAS_AT_START = -3.0  # nats
_REPEAT_PACE = 10  # Adam moves a weight by about its rate in a step. "a" must lose its bias in the first hundred.

_FEWEST_NUMBERS = 2**12  # In a smaller grid, a call for each caption costs more than it saves.
# Within this, a key whose exponential leaves the range of float32 saturates the tanh anyway.
_LARGEST_QUERY = 32


@strict
class MlaicConfig(CaptionerConfig):
    """The multi-task captioner of Zhao et al. (2018). See `CaptionerConfig` for the shared settings.

    Args:
        hidden_size: Units of the language LSTM.
        attention_lstm_size: Units of the attention LSTM.
        attention_size: Width of the layer that scores each cell of the grid.
        grid_size: Cells along each side of the grid.
        shared_layer: A trained layer over the grid, as wide as the attention's, which captioning and the object task
            share even if the backbone is frozen. Not in the paper.
        feature_scale: Multiplies what the LSTMs and the attention take from the features.
        feature_skip: The attended feature also goes, through a linear layer, to the output. Not in the paper.
        skip_gate: The language LSTM decides how much of that to let through. Not in the paper.
        repeat_bias: Each word learns how unlikely it is to come again. Without it, the picture calls for the same
            noun in every place of a caption. Not in the paper.
        object_names: The object categories. With none, there is no classifier and no gate ("w/o object").
        object_words: Pairs of a category's index and a token that names it.
        tag_names: The supertags. With none, there is no tag head and no tag feedback ("w/o syntax").
        object_weight, word_weight, tag_weight: The lambdas of Eq. 13.
        supervised_weight: The beta of Eq. 16: the share of Eq. 13 that stays in the loss during RL.

    Example:
        >>> MlaicConfig(grid_size=7, object_names=["dog", "ball"], tag_names=["N", "NP/N"])
    """

    model_type = "mlaic"

    shared_embedding: bool | None = False
    attention_lstm_size: int = 1000
    attention_size: int = 512
    tag_embedding_size: int = 100
    grid_size: int = 14
    shared_layer: bool = False
    feature_scale: float | int = 1.0
    feature_skip: bool = False
    skip_gate: bool = False
    repeat_bias: bool = False
    object_names: list[str] | None = None
    object_words: list[list[int]] | None = None
    tag_names: list[str] | None = None
    object_weight: float | int = 0.2
    word_weight: float | int = 0.7
    tag_weight: float | int = 0.1
    supervised_weight: float | int = 0.005


class MlaicForConditionalGeneration(Captioner, GenerationMixin):
    """A top-down attention captioner that also learns to name objects and to tag its words.

    h1 and c1 are the state of the attention LSTM, and h2 and c2 that of the language LSTM.

    Example:
        >>> processor = CaptioningProcessor.from_backbone("microsoft/resnet-50", captions)
        >>> model = MlaicForConditionalGeneration.from_backbone(
        ...     "microsoft/resnet-50", processor, object_names=["dog", "ball"], tag_names=["N", "NP/N"]
        ... )
    """

    config: MlaicConfig
    word_given_tag: Tensor | None
    config_class = MlaicConfig
    card_title = "MLAIC captioner"
    card_summary = (
        "Two LSTMs attend to a grid of features and write the caption (Zhao et al., "
        '"A Multi-task Learning Approach for Image Captioning", 2018).'
    )
    # The paper's model and rates, in the recipe mlaic-coco, learn too slowly for the few steps of a small data set.
    default_recipe: ClassVar[dict[str, Any]] = {
        "architecture": {
            "embedding_size": 256,
            "hidden_size": 256,
            "attention_lstm_size": 256,
            "attention_size": 128,
            "shared_layer": True,
            "shared_embedding": None,
            "feature_scale": 0.15,
            "feature_skip": True,
            "skip_gate": True,
            "repeat_bias": True,
        },
        "object_synonyms": 8,
        # Consensus scores the same, and picks captions that name more things in worse grammar.
        "decoding": {"num_beams": 12, "length_penalty": 1.0},
        "xe": {"learning_rate": 2e-3, "batch_size": 4, "captions_per_example": 5},
        "rl": {"batch_size": 32},
    }
    default_decoding: ClassVar[dict[str, Any]] = {"num_beams": 5, "length_penalty": 0.7}

    def __init__(self, config: MlaicConfig) -> None:
        super().__init__(config)
        tag_size = config.tag_embedding_size if config.tag_names else 0
        h1_size, h2_size = config.attention_lstm_size, config.hidden_size
        if config.shared_layer:
            self.shared_layer = SharedLayer(config.feature_size, config.attention_size)
        self.attention_lstm = LSTMCell(h2_size + config.embedding_size + tag_size, h1_size)
        # Eq. 2 feeds the same mean feature at every step, so its weights stand apart and are applied once.
        self.mean_to_gates = Linear(config.feature_size, 4 * h1_size, bias=False)
        self.attention_key = Linear(config.feature_size, config.attention_size)
        self.attention_query = Linear(h1_size, config.attention_size, bias=False)
        self.attention_score = nn.Linear(config.attention_size, 1, bias=False)
        self.language_lstm = LSTMCell(config.feature_size + h1_size, h2_size)
        if config.feature_skip:
            self.skip = Linear(config.feature_size, h2_size)
        if config.feature_skip and config.skip_gate:
            self.skip_gate = Linear(h2_size, h2_size)
        if config.repeat_bias:
            self.repeat_bias = RepeatBias(config.vocab_size)
        if config.tag_names:
            # The last row stands for no tag: at the start, and where a parse is masked.
            self.tag_embedding = nn.Embedding(len(config.tag_names) + 1, tag_size)
            self.tag_head = nn.Linear(h2_size, len(config.tag_names))
        self.register_buffer("word_given_tag", None, persistent=False)
        if config.object_names:
            self.object_classifier = ObjectClassifier(config.feature_size, len(config.object_names))
        if config.object_names and config.object_words:
            self.object_gate = ObjectGate(h2_size, len(config.object_names), config.object_words)
        self.post_init()

    def start(self, features: Tensor, mask: Tensor | None = None) -> DecoderState:
        """What depends on the image alone."""
        grid = self.standardizer(features)  # z_1 to z_L, Eq. 1: (inputs, cells, channels)
        if self.config.shared_layer:
            grid = self.shared_layer(grid)
        mean = self.feature_dropout(masked_mean(grid, mask))  # (inputs, channels)
        scale = self.config.feature_scale
        context = {
            "grid": grid,
            "keys": self.attention_key(grid) * scale,  # (inputs, cells, attention)
            "mean_gates": self.mean_to_gates(mean * scale),  # (inputs, 4 * h1)
        }
        if mask is not None:
            context["padding"] = ~mask
        if self.config.object_names:
            context["object_logits"] = self.object_classifier(mean)  # (inputs, categories)
        h1 = grid.new_zeros(len(grid), self.config.attention_lstm_size)
        h2 = grid.new_zeros(len(grid), self.config.hidden_size)
        said = {"said": grid.new_zeros(len(grid), 0, dtype=torch.long)} if self.config.repeat_bias else {}
        return self.first_state(context, {"h1": h1, "c1": h1, "h2": h2, "c2": h2, **said})

    def feed(self, words: Tensor, tags: Tensor | None) -> Tensor:
        """The embeddings of the last word and of its tag: (captions, embedding + tag embedding)."""
        if not self.config.tag_names:
            return self.embed_words(words)
        no_tag = len(self.config.tag_names)
        tags = torch.full_like(words, no_tag) if tags is None else tags.where(tags != IGNORED, no_tag)
        return torch.cat([self.embed_words(words), self.embedding_dropout(self.tag_embedding(tags))], 1)

    def advance(self, state: DecoderState, fed: Tensor) -> tuple[Tensors, DecoderState]:
        last = state.memory

        # The attention LSTM reads the language state, the last word and tag, and the mean feature.
        x1 = torch.cat([last["h2"], fed], 1)  # Eq. 2
        h1, c1 = self.attention_lstm(x1, (last["h1"], last["c1"]), state.per_caption("mean_gates"))  # Eq. 3

        # Its state picks the cells to look at.
        query = self.attention_query(h1)  # (captions, attention)
        scores = attention_scores(state.context["keys"], query, state.inputs, self.attention_score.weight[0])  # Eq. 5
        if "padding" in state.context:
            scores = scores.masked_fill(state.per_caption("padding"), -torch.inf)
        weights = scores.softmax(-1)  # (captions, cells)
        attended = state.ungroup(state.group_by_input(weights) @ state.context["grid"])  # Eq. 4: (captions, channels)

        # The language LSTM reads what was seen there.
        seen = self.feature_dropout(attended * self.config.feature_scale)
        x2 = torch.cat([seen, h1], 1)  # Eq. 6
        h2, c2 = self.language_lstm(x2, (last["h2"], last["c2"]))  # Eq. 7

        readout = {"hidden": h2 + self._skipped(seen, h2) if self.config.feature_skip else h2, "attention": weights}
        if hasattr(self, "object_gate"):
            readout["object_mass"] = self.object_gate(last["h2"], state.per_caption("object_logits"))
        return readout, state.remember(h1=h1, c1=c1, h2=h2, c2=c2)

    def _skipped(self, seen: Tensor, h2: Tensor) -> Tensor:
        return (
            self.skip(seen) * (_GATE_SLOPE * self.skip_gate(h2)).sigmoid() if self.config.skip_gate else self.skip(seen)
        )

    def step(self, state: DecoderState, words: Tensor, tags: Tensor | None = None) -> Step:
        readout, state = self.advance(state, self.feed(words, tags))
        if self.config.repeat_bias:
            readout["said"] = torch.cat([state.memory["said"], words[:, None]], 1)
            state = state.remember(said=readout["said"])
        return self.gated_step(state, readout, words)

    def unroll(self, state: DecoderState, words: Tensor, tags: Tensor, present: Tensor) -> Tensors:
        readout = super().unroll(state, words, tags, present)
        return readout | {"said": said_by_step(words)[present]} if self.config.repeat_bias else readout

    def read_out(self, state: DecoderState, readout: Tensors) -> tuple[Tensor, Tensor | None]:
        word_logits, tag_logits = super().read_out(state, readout)  # Eq. 8: (rows, vocabulary)
        if self.config.tag_names:
            tag_logits = at_least_float32(self.tag_head(self.output_dropout(readout["hidden"])))  # Eq. 9: (rows, tags)
        if hasattr(self, "object_gate"):
            word_logits = self.object_gate.add_mass(word_logits, readout["object_mass"])  # Eq. 10
        if self.config.repeat_bias:
            word_logits = self.repeat_bias(word_logits, readout["said"])
        return word_logits, tag_logits

    def choose_tags(self, tag_logits: Tensor, words: Tensor) -> Tensor:
        """The likeliest tag given the word, by Bayes' rule. Training never feeds a word with a tag it cannot have."""
        if self.word_given_tag is not None:
            tag_logits = tag_logits + self.word_given_tag[words]
        return tag_logits.argmax(-1)

    @torch.no_grad()
    def own_tags(self, words: Tensor, inputs: Tensors) -> Tensor:
        """The tags that decoding would feed back with `words`, (inputs, captions, steps)."""
        state = self.start_from(inputs).fan_out(words.shape[1])
        present = self.is_present(words)
        fed, tags, chosen = words.new_full(words.shape[:2], self.config.bos_token_id).flatten(), None, []
        for word in words.where(present, self.config.pad_token_id).flatten(0, 1).T:
            _, tag_logits, state = self.step(state, fed, tags)
            fed, tags = word, self.choose_tags(cast(Tensor, tag_logits), word)
            chosen.append(tags)
        return torch.stack(chosen, 1).view_as(words).where(present, IGNORED)

    def fair_word_loss(self, inputs: Tensors, labels: Tensor, output: CaptionerOutput) -> Tensor:
        """A true tag gives away something of the words that follow it, so the model's own are fed back."""
        if not self.config.tag_names:
            return super().fair_word_loss(inputs, labels, output)
        return self(**inputs, labels=labels, tag_labels=self.own_tags(labels, inputs)).word_loss

    def supervise(
        self,
        state: DecoderState,
        readout: Tensors,
        labels: Tensor,
        tags: Tensor | None,
        objects: Tensor | None,
        smoothing: float,
    ) -> Tensors:
        """Eq. 13: the weighted sum of three losses, each a mean over captions."""
        config, present = self.config, self.is_present(labels)  # (inputs, captions, steps)
        captions = present[..., 0].sum(1)  # (inputs,)
        word_logits, tag_logits = self.logits(state, readout)
        results = {"word_loss": self._word_loss(word_logits, labels[present], smoothing) / captions.sum()}  # Eq. 12
        loss = config.word_weight * results["word_loss"]
        if tag_logits is not None:
            tags = torch.full_like(labels, IGNORED) if tags is None else tags
            results["tag_loss"] = functional.cross_entropy(tag_logits, tags[present], reduction="sum") / captions.sum()
            results["predicted_tags"] = torch.full_like(labels, IGNORED).masked_scatter(present, tag_logits.argmax(-1))
            loss = loss + config.tag_weight * results["tag_loss"]
        if config.object_names:
            results["object_logits"] = logits = at_least_float32(state.context["object_logits"])
            objects = torch.zeros_like(logits) if objects is None else objects
            # Eq. 11. An image's loss counts once for each of its captions, as if they came apart.
            results["object_loss"] = (object_margin_loss(logits, objects) * captions).sum() / captions.sum()
            loss = loss + config.object_weight * results["object_loss"]
        return {"loss": loss, **results}

    @classmethod
    def from_backbone(
        cls,
        backbone: str | Path,
        processor: CaptioningProcessor,
        object_names: Sequence[str] | None = None,
        object_synonyms: Mapping[str, Sequence[str]] | None = None,
        **settings: Any,
    ) -> Self:
        """As for the LSTM captioner. `object_names` and `tag_names` switch the two extra tasks on.

        `object_synonyms` has further words for the gate to favour, as in `{"person": ["man", "woman"]}`.
        """
        settings |= {"object_names": object_names, "object_synonyms": object_synonyms}
        return super().from_backbone(backbone, processor, **settings)

    @classmethod
    def _untrained(cls, processor: CaptioningProcessor, settings: dict[str, Any]) -> Self:
        synonyms = settings.pop("object_synonyms", None) or {}
        if names := settings.pop("object_names", None):
            settings |= {"object_names": list(names), "object_words": words_naming(names, synonyms, processor)}
        return super()._untrained(processor, settings)

    def attach_tag_dictionary(self, content: bytes) -> None:
        self.attach(TAGS_NAME, content)
        table = word_given_tag(content, self.config.vocab_size, len(self.config.tag_names or ()))
        self.word_given_tag = table.to(self.device)

    def read_files(self, source: str | Path, **hub_options: Any) -> None:
        super().read_files(source, **hub_options)
        if TAGS_NAME in self.files:
            self.attach_tag_dictionary(self.files[TAGS_NAME])

    def task_names(self) -> dict[str, list[str]]:
        tasks = {"tags": self.config.tag_names, "objects": self.config.object_names}
        return {task: names for task, names in tasks.items() if names}

    @property
    def supervised_weight(self) -> float:
        return self.config.supervised_weight

    def prepare_for_training(self, rows: Any) -> None:
        if rows.tags is not None and self.word_given_tag is None:
            self.attach_tag_dictionary(count_tags(rows.tagged_tokens()))

    def token_weights(self) -> Tensors:
        return super().token_weights() | ({"repeats": self.repeat_bias.bias} if self.config.repeat_bias else {})

    def replace_token_weights(self, weights: Tensors) -> None:
        added = len(weights["bias"]) - self.config.vocab_size
        super().replace_token_weights(weights)
        if self.config.repeat_bias:
            self.repeat_bias.bias = nn.Parameter(weights["repeats"])
        if self.word_given_tag is not None:  # A word that never had a tag favours none.
            self.word_given_tag = functional.pad(self.word_given_tag, (0, 0, 0, added))

    def card_entries(self) -> dict[str, Any]:
        skip = {"feature_skip": True} if self.config.feature_skip else {}
        return super().card_entries() | skip | {task: len(names) for task, names in self.task_names().items()}

    @property
    def details(self) -> list[str]:
        return [*super().details, "return_attention", *(f"return_{task}" for task in self.task_names())]

    def add_details(self, written: list[list[Caption]], inputs: Tensors, found: Decoded, asked: set[str]) -> None:
        super().add_details(written, inputs, found, asked)
        config: Any = self.config
        tokenizer = self.processor.tokenizer
        if asked & {"return_attention", "return_objects"}:
            seen = self.explain(inputs["features"], found.words, found.tags, inputs.get("feature_mask"))
        for item, captions in enumerate(written):
            for rank, caption in enumerate(captions):
                ids, details = found.words[item, rank].tolist(), caption.details
                tokens = [tokenizer.decode([token]) for token in ids if token not in tokenizer.all_special_ids]
                if asked & {"return_tags", "return_attention"}:
                    details["tokens"] = tokens
                if "return_tags" in asked and found.tags is not None:
                    details["tags"] = [config.tag_names[tag] for tag in found.tags[item, rank, : len(tokens)]]
                if "return_attention" in asked:
                    details["attention"] = seen["attention"][item, rank, : len(tokens)].cpu().numpy()
                if "return_objects" in asked:
                    named = zip(config.object_names, seen["object_probabilities"][item].tolist(), strict=True)
                    details["objects"] = dict(sorted(named, key=lambda entry: -entry[1]))

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, ObjectGate | RepeatBias):
            module.reset_parameters()
        elif self.config.shared_layer and module is self.shared_layer.up:
            initialization.zeros_(self.shared_layer.up.weight)

    @torch.no_grad()
    def explain(
        self, features: Tensor, words: Tensor, tags: Tensor | None, feature_mask: Tensor | None = None
    ) -> Tensors:
        """For captions (inputs, captions, steps): `object_probabilities`, and `attention` (..., rows, columns).

        Stored features form no grid, so their `attention` is (..., regions).
        """
        with self.without_dropout():
            state = self.start_from({"features": features, "feature_mask": feature_mask})
            (readout,) = self.read_captions(state, (words, tags))
        attention = torch.zeros(*words.shape, readout["attention"].shape[1], device=words.device)
        attention[self.is_present(words)] = readout["attention"].float()
        side = self.config.grid_size
        seen = {"attention": attention if self.config.stored_features else attention.unflatten(-1, (side, side))}
        if self.config.object_names:
            seen["object_probabilities"] = self.object_classifier.probabilities(state.context["object_logits"])
        return seen


def words_naming(
    categories: Sequence[str], synonyms: Mapping[str, Sequence[str]], processor: CaptioningProcessor
) -> list[list[int]]:
    """Pairs of a category's index and a known token of its name, or of a synonym."""
    spellings = processor.token_ids(
        [" ".join([name.replace("_", " "), *synonyms.get(name, ())]) for name in categories]
    )
    unknown = processor.tokenizer.unk_token_id
    return [[index, token] for index, tokens in enumerate(spellings) for token in tokens if token != unknown]


class SharedLayer(nn.Module):
    """Stands in for a fine-tuned CNN where the CNN is frozen: both tasks read its output, and both train it.

    It is residual, and starts by changing nothing.
    """

    def __init__(self, feature_size: int, size: int) -> None:
        super().__init__()
        self.down, self.up = Linear(feature_size, size), Linear(size, feature_size, bias=False)

    def forward(self, grid: Tensor) -> Tensor:
        """(inputs, cells, channels), to the same."""
        return grid + self.up(self.down(grid).relu())


class ObjectClassifier(nn.Module):
    calibration: Tensor

    def __init__(self, feature_size: int, categories: int) -> None:
        super().__init__()
        self.linear = nn.Linear(feature_size, categories)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def forward(self, mean_feature: Tensor) -> Tensor:
        # The margin loss only ranks an image's categories. Centring fixes the level that it leaves free.
        logits = self.linear(mean_feature)
        return logits - logits.mean(1, keepdim=True)

    def probabilities(self, logits: Tensor) -> Tensor:
        slope, offset = self.calibration.float()
        return (slope * logits.float() + offset).sigmoid()


class ObjectGate(nn.Module):
    """Eq. 10. `pairs` holds a category and a token that names it; W has one weight for each pair."""

    tokens: Tensor
    pair_categories: Tensor
    pair_columns: Tensor

    def __init__(self, hidden_size: int, categories: int, pairs: Sequence[Sequence[int]]) -> None:
        super().__init__()
        tokens = sorted({token for _, token in pairs})
        columns = {token: column for column, token in enumerate(tokens)}
        self.register_buffer("tokens", torch.tensor(tokens))
        self.register_buffer("pair_categories", torch.tensor([category for category, _ in pairs]))
        self.register_buffer("pair_columns", torch.tensor([columns[token] for _, token in pairs]))
        self.pair_weights = nn.Parameter(torch.empty(len(pairs)))
        self.gate = nn.Linear(hidden_size + categories, len(tokens))

    def reset_parameters(self) -> None:
        initialization.ones_(self.pair_weights)

    def forward(self, last_hidden: Tensor, object_logits: Tensor) -> Tensor:
        """The logarithm of the mass that each naming token gains."""
        gate = self.gate(torch.cat([last_hidden, object_logits], 1)).sigmoid()
        evidence = object_logits[:, self.pair_categories] * self.pair_weights
        return gate * evidence.new_zeros(gate.shape).index_add(1, self.pair_columns, evidence)

    def add_mass(self, word_logits: Tensor, gained: Tensor) -> Tensor:
        """In place. log(exp(a) + exp(b)) is a + softplus(b - a)."""
        rise = functional.softplus(gained.to(word_logits.dtype) - word_logits.index_select(1, self.tokens))
        return word_logits.index_add_(1, self.tokens, rise)


def object_margin_loss(logits: Tensor, counts: Tensor) -> Tensor:
    """MLAIC's Eq. 11, per image: each present category must outscore each absent one by 1.

    A present category weighs its share of the image's instances, so an image without objects adds nothing.
    """
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    shortfall = functional.relu(1 - logits[:, :, None] + logits[:, None, :])  # (images, present, absent)
    return (shortfall * shares[:, :, None] * (counts == 0)[:, None, :]).sum((1, 2))


def count_tags(pairs: Iterable[tuple[int, int]]) -> bytes:
    """The tag dictionary, as the content of a file: how often each token had each supertag in training."""
    distinct, counts = torch.tensor(list(pairs), dtype=torch.long).view(-1, 2).unique(dim=0, return_counts=True)
    return safetensors.torch.save(
        {"version": torch.tensor(TAG_DICTIONARY_VERSION), "pairs": distinct.contiguous(), "counts": counts}
    )


def word_given_tag(content: bytes, words: int, tags: int) -> Tensor:
    """log p(word | tag), (words, tags). The row of a word that never had a tag is 0, and so favours none."""
    table = torch.zeros(words, tags)
    with stored_tensors(content, "tag dictionary", TAG_DICTIONARY_VERSION) as stored:
        table[stored["pairs"].unbind(1)] = stored["counts"].float()
    log_probs = (table / table.sum(0).clamp(min=1)).log().clamp(min=_NEVER)
    return log_probs.where(table.any(1, keepdim=True), 0)


class RepeatBias(nn.Module):
    """A learnt bias against each word that a caption already holds."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(vocab_size))

    def reset_parameters(self) -> None:
        initialization.constant_(self.bias, _REPEAT_BIAS_AT_START / _REPEAT_PACE)

    def forward(self, logits: Tensor, said: Tensor) -> Tensor:
        """`logits` is (rows, vocabulary), and `said` (rows, steps) holds each row's tokens so far."""
        is_said = torch.zeros_like(logits).scatter(1, said, 1.0)
        return logits + is_said * (_REPEAT_PACE * self.bias)


def said_by_step(words: Tensor) -> Tensor:
    """(captions, steps) to (captions, steps, steps). The start token stands in for the words that are yet to come."""
    is_past = torch.ones(words.shape[1], words.shape[1], dtype=torch.bool, device=words.device).tril()
    return words[:, None].where(is_past, words[:, :1, None])


def attention_scores(keys: Tensor, queries: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Additive attention, w . tanh(key + query), up to a constant: (captions, cells).

    Keys are (inputs, cells, size), and queries (captions, size). `inputs` says which keys each query meets.
    """
    if (
        keys.is_cpu
        and keys.dtype == queries.dtype == weight.dtype == torch.float32
        and not torch.compiler.is_compiling()
        and keys[0].numel() >= _FEWEST_NUMBERS
        and queries.abs().max() < _LARGEST_QUERY
    ):
        return _ScoresByCaption.apply(keys, queries, inputs, weight)
    return (keys.index_select(0, inputs) + queries[:, None]).tanh() @ weight


class _ScoresByCaption(torch.autograd.Function):
    """Works on one caption at a time, which fits a CPU's cache, and computes it again for the gradient.

    tanh(k + q) = 2 / (1 + exp(-2k) exp(-2q)) - 1, so a pair of a key and a query needs no exponential of its own.
    """

    @staticmethod
    def forward(context: Any, keys: Tensor, queries: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        keys, queries = (part.mul(-2 / math.log(2)).exp2_() for part in (keys, queries))  # Quicker than `exp`.
        context.save_for_backward(keys, queries, inputs, weight)
        return torch.stack([active @ weight for _, active in _sigmoids(keys, queries, inputs)]).mul_(2)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        keys, queries, inputs, weight = context.saved_tensors
        for_keys, for_queries, for_weight = map(torch.zeros_like, (keys, queries, weight))
        for (row, active), own, for_query in zip(_sigmoids(keys, queries, inputs), gradient, for_queries, strict=True):
            for_weight.addmv_(active.T, own)
            slope = active.addcmul_(active, active, value=-1)
            for_query.addmv_(slope.T, own)
            for_keys[row].addcmul_(slope, own[:, None])
        return for_keys.mul_(4 * weight), for_queries.mul_(4 * weight), None, for_weight.mul_(2)


def _sigmoids(key_factors: Tensor, query_factors: Tensor, inputs: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each caption's input, and its sigmoid(2k + 2q) in a buffer that the next one overwrites."""
    buffer, ones = torch.empty_like(key_factors[0]), torch.ones_like(query_factors[0])
    for row, query in zip(inputs.tolist(), query_factors, strict=True):
        yield row, torch.addcmul(ones, key_factors[row], query, out=buffer).reciprocal_()
