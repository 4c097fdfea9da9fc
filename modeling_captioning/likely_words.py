"""MLAIC's idea for every model: a multi-label classifier tells the decoder which words an input calls for.

With few captions, one linear layer on a pooled feature knows more of colours, brands and kinds than a decoder learns.
`trainers/likely_words.py` fits it.
"""

import json
from typing import Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from .model_folder import stored_tensors

LIKELY_WORDS_VERSION = 1
LIST_OPENING = "Likely words:"
PROMPT_TOKENS = 14  # About six words, each with its comma.
LISTED_WORDS = 6
_SHOWN = 8
_TENSORS = ("centre", "weight", "bias", "frequency", "spellings", "first_tokens", "word_of_first_token", "gate_weight")


class LikelyWords(nn.Module):
    """`pooled` is one feature of each input, (inputs, channels).

    Attributes:
        words: As they were typed.
        centre: (channels,), the mean direction of the training inputs.
        weight, bias: (words, channels) and (words,).
        frequency: (words,), the share of training captions that have each word.
        spellings: (words, length), each word's tokens and a comma, padded below 0. Empty if no prompt lists them.
        first_tokens, word_of_first_token: The tokens that begin a word, and which word that is.
        gate_weight: A decoder sees the input too, so at 1 the gate would count the same evidence twice.
    """

    centre: Tensor
    weight: Tensor
    bias: Tensor
    frequency: Tensor
    spellings: Tensor
    first_tokens: Tensor
    word_of_first_token: Tensor
    gate_weight: Tensor

    def __init__(self, words: list[str], **tensors: Tensor) -> None:
        super().__init__()
        self.words = words
        for name in _TENSORS:
            # Their sizes change with each fit, so they have a file of their own beside the model's weights.
            self.register_buffer(name, tensors[name], persistent=False)

    @property
    def are_in_prompt(self) -> bool:
        return self.spellings.numel() > 0

    def logits(self, pooled: Tensor) -> Tensor:
        """(inputs, words), of the chance that a caption of the input has the word."""
        directions = directions_from(self.centre.float(), pooled.float())
        with torch.autocast(pooled.device.type, enabled=False):
            return functional.linear(directions, self.weight.float(), self.bias.float())

    def evidence(self, pooled: Tensor) -> Tensor:
        """(inputs, words), from -1 to 1: by how much the input makes each word likelier than it usually is."""
        return self.logits(pooled).sigmoid() - self.frequency.float()

    def named(self, pooled: Tensor) -> list[dict[str, float]]:
        """For each input, the probabilities of the words that it calls for most."""
        best = self.evidence(pooled).topk(min(_SHOWN, len(self.words))).indices
        rows = zip(best.tolist(), self.logits(pooled).sigmoid().gather(1, best).tolist(), strict=True)
        return [{self.words[word]: chance for word, chance in zip(*row, strict=True)} for row in rows]

    def prompt(self, evidence: Tensor) -> Tensor:
        """(inputs, PROMPT_TOKENS): the list of those words, cut to one length so that a batch needs no padding."""
        best = evidence.topk(min(PROMPT_TOKENS, len(self.words))).indices
        if len(self.words) < PROMPT_TOKENS:
            best = best.repeat(1, PROMPT_TOKENS)[:, :PROMPT_TOKENS]
        tokens = self.spellings[best].flatten(1)  # (inputs, words * length)
        earliness = torch.arange(tokens.shape[1], 0, -1, device=tokens.device) * (tokens >= 0)
        return tokens.gather(1, earliness.topk(PROMPT_TOKENS).indices)

    def as_text(self, evidence: Tensor) -> str:
        """The list of one input's words, for a prompt that is text."""
        best = evidence.topk(min(LISTED_WORDS, len(self.words))).indices.tolist()
        return f"{LIST_OPENING} {', '.join(self.words[word] for word in best)}"

    def gate(self, pooled: Tensor) -> Tensor:
        """(inputs, first tokens): what is added to their logits, as in MLAIC's Eq. 10.

        By Bayes' rule, the input multiplies the chance of a word by p(word | input) / p(word).
        """
        log_ratios = functional.logsigmoid(self.logits(pooled)) - self.frequency.float().log()
        return self.gate_weight.float() * log_ratios[:, self.word_of_first_token]

    def token_evidence(self, pooled: Tensor, vocab_size: int) -> Tensor:
        """(inputs, vocabulary): each word's evidence, at the tokens that begin it."""
        evidence = self.evidence(pooled)[:, self.word_of_first_token]
        return evidence.new_zeros(len(evidence), vocab_size).index_add(1, self.first_tokens, evidence)

    def bonuses(self, pooled: Tensor, captions: Tensor) -> Tensor:
        """(inputs, captions): the evidence for the words of `captions`, (inputs, captions, steps). Each counts once."""
        has_token = (captions[..., None] == self.first_tokens).any(2)  # (inputs, captions, first tokens)
        return (has_token * self.evidence(pooled)[:, None, self.word_of_first_token]).sum(-1)

    def gate_after(self, gate: Tensor, last_tokens: Tensor) -> Tensor:
        """A caption that has a word no longer calls for it."""
        return gate.masked_fill(last_tokens[:, None] == self.first_tokens, 0)

    def to_bytes(self) -> bytes:
        words = torch.tensor(list(json.dumps(self.words).encode()), dtype=torch.uint8)
        tensors = {name: getattr(self, name).cpu().contiguous() for name in _TENSORS}
        return safetensors.torch.save({"version": torch.tensor(LIKELY_WORDS_VERSION), "words": words, **tensors})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with stored_tensors(content, "classifier of likely words", LIKELY_WORDS_VERSION) as stored:
            return cls(json.loads(stored["words"].numpy().tobytes()), **{name: stored[name] for name in _TENSORS})


def directions_from(centre: Tensor, pooled: Tensor) -> Tensor:
    """What all inputs share tells none of them apart."""
    return functional.normalize(functional.normalize(pooled) - centre)
