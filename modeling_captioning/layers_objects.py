"""MLAIC's object task: a layer that it shares with captioning, its classifier, and its gate on the words."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization

from .layers_linear import Linear
from .processing_captioning import CaptioningProcessor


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
