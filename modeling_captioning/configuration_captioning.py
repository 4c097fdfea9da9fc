"""The settings that every architecture has. Each adds its own beside its model."""

import dataclasses
import difflib
from typing import Any, ClassVar, Literal

from transformers import AutoConfig, PreTrainedConfig

from .configuration_i3d import I3DConfig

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


class CaptionerConfig(PreTrainedConfig):
    """What all captioners share.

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

    sub_configs: ClassVar[dict[str, Any]] = {"vision_config": AutoConfig}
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
        if not self.stored_features and not isinstance(self.vision_config, PreTrainedConfig):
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
    def encoded_size(self) -> int:
        """Channels that `encode` gives. Any beyond `feature_size` describe motion."""
        return self.feature_size

    @property
    def banned_token_ids(self) -> list[int]:
        """Tokens that the model reads but never writes."""
        return [self.pad_token_id, self.bos_token_id, self.unk_token_id]


def _backbone_config(model_type: str, **settings: Any) -> PreTrainedConfig:
    # Code loaded from a model folder registers nothing with the Auto classes.
    if model_type == I3DConfig.model_type:
        return I3DConfig(**settings)
    return AutoConfig.for_model(model_type, **settings)
