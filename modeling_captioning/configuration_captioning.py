"""The settings of a captioner: the config that every architecture extends, and the options of decoding.

Each file that a model folder's config names imports this one first, so that too old a transformers is named before
another import fails in a way that does not.
"""

import dataclasses
import difflib
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Literal

import transformers

OLDEST_TRANSFORMERS = (5, 10)

if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST_TRANSFORMERS:
    _needed = ".".join(map(str, OLDEST_TRANSFORMERS))
    raise ImportError(
        f"This model needs transformers {_needed} or later, and {transformers.__version__} is installed. "
        f'Run: pip install -U "transformers>={_needed}"'
    )

FORMAT_VERSION = 2  # It added likely words.

_KEYS_OF_TRANSFORMERS = {
    "attn_implementation",
    "auto_map",
    "custom_pipelines",
    "experts_implementation",
    "model_type",
    "name_or_path",
    "num_labels",
    "output_attentions",
    "torch_dtype",
    "use_cache",
}


# The defaults leave the model's distribution as it is; those of transformers sample from the top 50.
DECODING_DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": 21,
    "min_new_tokens": 0,
    "min_length": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "num_beams": 1,
    "length_penalty": 1.0,
    "consensus_samples": 0,
    "likely_word_bonus": 0.0,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "suppress_tokens": None,
    "non_final_tokens": None,
    "bad_words_ids": None,
    "logits_processor": None,
    "stopping_criteria": None,
    "return_dict_in_generate": False,
}
_WITHOUT_EFFECT = {"bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "use_cache"}
_LEAST = {
    "max_new_tokens": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_new_tokens": 0,
    "top_k": 0,
    "consensus_samples": 0,
}


class CaptionerConfig(transformers.PreTrainedConfig):
    """What all captioners share. An architecture adds its own settings as fields of a subclass.

    Example:
        >>> class GruConfig(CaptionerConfig):
        ...     model_type = "gru-captioner"
        ...     hidden_size: int = 128

    Args:
        vision_config: The backbone's configuration, or a dict of it.
        backbone_name, backbone_revision: Where the backbone's weights came from, and the commit if it is pinned.
        stored_features: The model has no backbone, and reads features that were computed elsewhere.
        feature_size: Channels of the backbone's output, or of the stored features.
        pooling: How the backbone sums a picture up: its own `pooler`, its `first` token, or the `mean`.
        stage_sizes: Channels of each stage, if the feature joins several stages of the backbone.
        train_backbone: Fine-tune the backbone from pixels. A frozen backbone's features are cached.
        vocabulary_digest: Of the tokenizer's tokens and their ids, so that another model's is noticed.
        shared_embedding: The output layer's weights also embed the words. By default they do if `embedding_size`
            equals `hidden_size`.
        feature_dropout: Dropout on the backbone's features.
        embedding_dropout: Dropout on word embeddings.
        dropout: Dropout before the output layer.
        logit_temperature: Divides the word logits wherever they are used. RL sets it.
        has_likely_words: A classifier of likely words lies beside the weights. Training sets it.
    """

    sub_configs: ClassVar[dict[str, Any]] = {"vision_config": transformers.AutoConfig}
    has_no_defaults_at_init = True

    format_version: int = FORMAT_VERSION
    vision_config: Any = None
    backbone_name: str | None = None
    backbone_revision: str | None = None
    stored_features: bool = False
    feature_size: int = 2048
    pooling: Literal["pooler", "first", "mean"] = "pooler"
    stage_sizes: list[int] | None = None
    train_backbone: bool = False
    vocab_size: int = 10000
    vocabulary_digest: str | None = None
    pad_token_id: int = 0
    bos_token_id: int = 1
    eos_token_id: int = 2
    unk_token_id: int = 3
    embedding_size: int = 512
    hidden_size: int = 512
    shared_embedding: bool | None = None
    feature_dropout: float | int = 0.5
    embedding_dropout: float | int = 0.2
    dropout: float | int = 0.5
    logit_temperature: float | int = 1.0
    has_likely_words: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This model was saved in format {self.format_version}, and this version of captioner reads formats "
                f"up to {FORMAT_VERSION}. Upgrade captioner, or load the model with trust_remote_code=True."
            )
        self._refuse_unknown_keys(kwargs)
        if self.shared_embedding is None:
            self.shared_embedding = self.embedding_size == self.hidden_size
        self._refuse_impossible_values()
        if not self.stored_features and not isinstance(self.vision_config, transformers.PreTrainedConfig):
            self.vision_config = _backbone_config(**(self.vision_config or {"model_type": "resnet"}))
        super().__post_init__(**kwargs)

    def _refuse_unknown_keys(self, given: dict[str, Any]) -> None:
        names = [field.name for field in dataclasses.fields(self)]
        for key in given:
            if key in _KEYS_OF_TRANSFORMERS or key.startswith("_"):
                continue
            similar = difflib.get_close_matches(key, names, n=1, cutoff=0.8)
            # Another version of transformers may have added keys of its own to a saved file.
            if similar or self.transformers_version is None:
                hint = f" Did you mean {similar[0]!r}?" if similar else ""
                raise ValueError(f"{type(self).__name__} has no setting {key!r}.{hint}")

    def _refuse_impossible_values(self) -> None:
        if self.shared_embedding and self.embedding_size != self.hidden_size:
            raise ValueError("shared_embedding needs embedding_size to equal hidden_size. Change one, or set it False.")
        if self.stored_features and (self.train_backbone or self.vision_config is not None):
            raise ValueError("A model of stored features has no backbone. Leave out train_backbone and vision_config.")
        for name, value in vars(self).items():
            if name.endswith("dropout") and not 0 <= value < 1:
                raise ValueError(f"{name} is {value}, but it is a probability: use at least 0 and less than 1.")
            if name.endswith("_size") and value < 1:
                raise ValueError(f"{name} is {value}, but it must be 1 or more.")
            if name.endswith(("_scale", "_temperature")) and not value > 0:
                raise ValueError(f"{name} is {value}, but it must be above 0.")
            if name.endswith("_weight") and value < 0:
                raise ValueError(f"{name} is {value}, but a loss weight must be 0 or more.")

    @property
    def attends(self) -> bool:
        """Whether the decoder reads each region of an input, or only their summary."""
        return hasattr(self, "grid_size")

    @property
    def has_one_feature(self) -> bool:
        """Whether the decoder reads just a backbone's pooled feature, among which a text tower can place words."""
        return not (self.stored_features or self.attends or self.stage_sizes)

    @property
    def encoded_size(self) -> int:
        """Channels that `encode` gives. Any beyond `feature_size` describe motion."""
        return self.feature_size

    @property
    def banned_token_ids(self) -> list[int]:
        """Tokens that the model reads but never writes."""
        return [self.pad_token_id, self.bos_token_id, self.unk_token_id]


def _backbone_config(model_type: str, **settings: Any) -> transformers.PreTrainedConfig:
    # Code loaded from a model folder registers nothing with the Auto classes.
    if model_type == I3DConfig.model_type:
        return I3DConfig(**settings)
    return transformers.AutoConfig.for_model(model_type, **settings)


class I3DConfig(transformers.PreTrainedConfig):
    """
    Args:
        hidden_size: Width of the features. Published weights have 1024; other multiples of 128 scale every layer.
        num_frames: How many frames to sample from a clip. The network itself takes any number.
        num_classes: Size of the action classifier, or 0 for none.
    """

    model_type = "i3d"

    hidden_size: int = 1024
    num_frames: int = 64
    num_classes: int = 0

    def __post_init__(self, **kwargs: Any) -> None:
        for name, least in (("hidden_size", 128), ("num_frames", 1), ("num_classes", 0)):
            value = getattr(self, name)
            if type(value) is not int or value < least:
                raise ValueError(f"I3D's {name} is {value!r}; give a whole number of {least} or more")
        if self.hidden_size % 128:
            raise ValueError(f"I3D's hidden_size is {self.hidden_size}; give a multiple of 128, usually 1024")
        super().__post_init__(**kwargs)


def merged_options(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """The options of decoding. A later layer wins, and what the decoders cannot honour is refused."""
    options = dict(DECODING_DEFAULTS)
    for layer in layers:
        chosen = {
            name: value
            for name, value in layer.items()
            if value is not None and name not in _WITHOUT_EFFECT and not name.startswith("_")
        }
        if unknown := [name for name, value in chosen.items() if name not in DECODING_DEFAULTS and value is not False]:
            raise ValueError(
                f"Decoding does not support {', '.join(unknown)}. It supports {', '.join(DECODING_DEFAULTS)}."
            )
        refuse_wrong_types(chosen)
        if "max_length" in chosen:
            options["max_new_tokens"] = None
        if chosen.get("do_sample"):
            options["num_beams"] = 1
        if chosen.get("num_beams", 1) > 1:
            options["do_sample"] = False
        if chosen.get("do_sample") or chosen.get("num_beams") == 1:
            options["consensus_samples"] = 0
        options.update(chosen)
    if options["max_new_tokens"] is None:
        options["max_new_tokens"] = options["max_length"] - 1
    _refuse_impossible(options)
    return options


def options_to_save(options: dict[str, Any]) -> dict[str, Any]:
    """Those that are no default. transformers refuses to save a setting that the chosen way of decoding ignores."""
    ignored = {"max_length"}
    if not options["do_sample"]:
        ignored |= {"temperature", "top_k", "top_p"}
    if options["num_beams"] == 1:
        ignored |= {"length_penalty", "likely_word_bonus", "early_stopping"}
    return {
        name: value for name, value in options.items() if name not in ignored and value != DECODING_DEFAULTS.get(name)
    }


def refuse_wrong_types(chosen: dict[str, Any]) -> None:
    for name in chosen.keys() & DECODING_DEFAULTS.keys():
        value = chosen[name]
        if name in ("suppress_tokens", "non_final_tokens"):
            kind, fits = "a list of token ids", _is_list_of(Integral, value)
        elif name == "bad_words_ids":
            kind = "a list of lists of token ids"
            fits = _is_list_of(list | tuple, value) and all(word and _is_list_of(Integral, word) for word in value)
        elif name in ("logits_processor", "stopping_criteria"):
            kind, fits = "a list of functions of (input_ids, scores)", _is_list_of(Callable, value)
        elif isinstance(DECODING_DEFAULTS[name], bool):
            kind, fits = "true or false", value in (True, False)
        elif isinstance(DECODING_DEFAULTS[name], float):
            kind, fits = "a number", isinstance(value, Real)
        else:
            kind, fits = "a whole number", isinstance(value, Integral)
        if not fits:
            raise ValueError(f"{name} is {value!r:.60}, but it must be {kind}.")


def _is_list_of(kind: Any, value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(one, kind) for one in value)


def _refuse_impossible(options: dict[str, Any]) -> None:
    for name, least in _LEAST.items():
        if not isinstance(options[name], int) or options[name] < least:
            raise ValueError(f"{name} is {options[name]!r}, but it must be a whole number of {least} or more.")
    for name in ("temperature", "top_p", "repetition_penalty"):
        if not options[name] > 0:
            raise ValueError(f"{name} is {options[name]!r}, but it must be above 0.")
    if options["top_p"] > 1:
        raise ValueError(f"top_p is {options['top_p']}, but it is a probability: use at most 1.")
    if options["do_sample"] and options["num_beams"] > 1:
        raise ValueError("Decoding either samples or searches: set do_sample=False or num_beams=1.")
    if options["consensus_samples"] and options["num_beams"] == 1:
        raise ValueError("consensus_samples picks among the captions of beam search: set num_beams to 2 or more.")
    if not options["do_sample"] and options["num_return_sequences"] > options["num_beams"]:
        raise ValueError(
            f"num_return_sequences is {options['num_return_sequences']}, but num_beams is {options['num_beams']}. "
            "Use at least as many beams, or do_sample=True."
        )


def describe_decoding(options: dict[str, Any]) -> str:
    """A short phrase to stand beside a score."""
    if options["do_sample"]:
        kind, shown = "sampling", ["temperature", "top_k", "top_p"]
    elif options["num_beams"] > 1:
        kind, shown = f"beam {options['num_beams']}, length penalty {options['length_penalty']:g}", []
        if options["consensus_samples"]:
            kind += f", consensus with {options['consensus_samples']} samples"
        else:
            shown.append("likely_word_bonus")
    else:
        kind, shown = "greedy", []
    shown += ["no_repeat_ngram_size", "repetition_penalty"]
    return ", ".join(
        [kind, *(f"{name} {options[name]:g}" for name in shown if options[name] != DECODING_DEFAULTS[name])]
    )
