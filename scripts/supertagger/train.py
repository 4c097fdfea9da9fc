"""Rebuilds the bundled tagger: python -m scripts.supertagger.train --help"""

import argparse
import json
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from transformers import AutoTokenizer, BertModel

from dataset_scripts.supertags.parses import Parse, read_parses
from dataset_scripts.supertags.tagger import (
    FORMAT,
    PIECES_PER_WORD,
    VERSION,
    WINDOW_WORDS,
    Supertagger,
    as_caption,
    dequantize,
    score_tagger,
)
from scripts.supertagger.fragments import CaptionMaker, with_contractions

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_ENCODER_SIZES = ("hidden_size", "num_attention_heads", "layer_norm_eps", "hidden_act")
_BATCH_PIECES, _IGNORED = 384, -100
_ENCODER_RATE, _NEW_LAYER_RATE, _WARM_UP = 4e-4, 3e-3, 0.06

Batch = tuple[torch.Tensor, torch.Tensor]

SPECIAL_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
POSITIONS = WINDOW_WORDS * PIECES_PER_WORD + 2

EMBEDDINGS = "encoder.embeddings.word_embeddings.weight"
EMBEDDING_BITS = 2
LAYER_BITS = 5


def start_tagger(encoder: str, tags: list[str], layers: int, lstm_size: int) -> Supertagger:
    """The first layers of a pretrained BERT, narrowed, with the English part of its vocabulary."""
    pretrained, vocabulary = BertModel.from_pretrained(encoder), AutoTokenizer.from_pretrained(encoder).get_vocab()
    english = (piece for piece in sorted(vocabulary, key=vocabulary.get) if piece.isascii() and piece[0] != "[")
    # Numbers all behave alike, so those of three digits or more are spelt out in pieces.
    pieces = SPECIAL_PIECES + [piece for piece in english if not (piece.isdigit() and len(piece) > 2)]
    sizes = {name: getattr(pretrained.config, name) for name in _ENCODER_SIZES}
    sizes |= {"num_hidden_layers": layers, "max_position_embeddings": POSITIONS}
    sizes["intermediate_size"] = pretrained.config.intermediate_size // 2
    tagger = Supertagger(pieces, tags, sizes, lstm_size)

    weights = {f"encoder.{name}": weight for name, weight in pretrained.state_dict().items()}
    for layer in range(layers):
        _narrow_feed_forward(weights, f"encoder.encoder.layer.{layer}", sizes["intermediate_size"])
    positions = "encoder.embeddings.position_embeddings.weight"
    weights[positions] = weights[positions][:POSITIONS]
    # The embeddings are most of the file. They are rounded first and frozen, so the layers learn to live with it.
    embeddings = weights[EMBEDDINGS][[vocabulary[piece] for piece in pieces]]
    weights[EMBEDDINGS] = dequantize(*quantize(embeddings, EMBEDDING_BITS), EMBEDDING_BITS)
    tagger.load_state_dict({name: weights.get(name, new) for name, new in tagger.state_dict().items()})
    tagger.encoder.embeddings.word_embeddings.requires_grad_(False)
    return tagger


def _narrow_feed_forward(weights: dict[str, torch.Tensor], layer: str, size: int) -> None:
    """Keeps the units with the largest weights, for a smaller and faster tagger."""
    into, bias, out = (
        f"{layer}.{name}" for name in ("intermediate.dense.weight", "intermediate.dense.bias", "output.dense.weight")
    )
    kept = (weights[into].norm(dim=1) * weights[out].norm(dim=0)).topk(size).indices
    weights |= {into: weights[into][kept], bias: weights[bias][kept], out: weights[out][:, kept]}


def make_epochs(gold: Sequence[Parse], epochs: int, rng: random.Random) -> list[list[Parse]]:
    """Each epoch has every gold sentence, and half as many made-up captions, new each time."""
    maker = CaptionMaker(gold, rng)
    return [
        [as_caption(with_contractions(sentence) if rng.random() < 0.3 else sentence) for sentence in gold]
        + [maker.caption() for _ in range(len(gold) // 2)]
        for _ in range(epochs)
    ]


def fit(tagger: Supertagger, epochs: list[list[Parse]], dev: Sequence[Parse], rng: random.Random) -> None:
    batches = [_batches(tagger, sentences, rng) for sentences in epochs]
    steps = sum(map(len, batches))
    groups = [
        {"params": [weight for weight in tagger.encoder.parameters() if weight.requires_grad], "lr": _ENCODER_RATE},
        {"params": [*tagger.lstm.parameters(), *tagger.head.parameters()], "lr": _NEW_LAYER_RATE},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
    )
    has_bfloat16 = hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    for number, epoch in enumerate(batches, 1):
        tagger.train()
        for pieces, labels in epoch:
            with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16):
                logits = tagger(pieces)[:, 1:-1].flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(
                logits.float(), labels.flatten(), ignore_index=_IGNORED, reduction="sum", label_smoothing=0.05
            )
            (loss / _BATCH_PIECES).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        accuracy = score_tagger(tagger.eval().tag, dev)["accuracy"]
        print(f"epoch {number} of {len(batches)}: dev accuracy {accuracy:.2f}", file=sys.stderr)


def _batches(tagger: Supertagger, sentences: list[Parse], rng: random.Random) -> list[Batch]:
    tag_ids = {tag: index for index, tag in enumerate(tagger.tags)}
    by_length = defaultdict(list)
    for sentence in filter(None, rng.sample(sentences, len(sentences))):
        pieces, owners = tagger.encode([word for word, _ in sentence[:WINDOW_WORDS]])
        by_length[len(pieces)].append((pieces, [tag_ids.get(sentence[owner][1], _IGNORED) for owner in owners]))
    batches = []
    for length, examples in by_length.items():
        count = -(-len(examples) * length // _BATCH_PIECES)
        for part in range(count):
            piece_rows, label_rows = zip(*examples[part::count], strict=True)
            batches.append((torch.tensor(piece_rows), torch.tensor(label_rows)))
    return rng.sample(batches, len(batches))


def save_tagger(tagger: Supertagger, path: Path) -> None:
    weights = tagger.state_dict()
    bits = {name: LAYER_BITS for name, weight in weights.items() if weight.dim() == 2 and "embeddings" not in name}
    write_weights(path, weights, {**bits, EMBEDDINGS: EMBEDDING_BITS}, tagger.about)


def write_weights(path: Path, weights: dict[str, torch.Tensor], bits: dict[str, int], about: dict[str, Any]) -> None:
    """Weights named in `bits` are quantized, and the rest kept in half precision."""
    stored = {}
    for name, weight in weights.items():
        if name in bits:
            codes, step = quantize(weight, bits[name])
            planes = (codes.numpy()[None] >> np.arange(bits[name], dtype=np.uint8)[:, None, None]) & 1
            stored[f"{name}:planes"] = torch.from_numpy(np.packbits(planes, axis=1))  # (bits, rows / 8, columns)
            stored[f"{name}:step"] = step.half()
        else:
            stored[name] = weight.half()
    path.write_bytes(save(stored, {FORMAT: json.dumps({**about, "version": VERSION}, separators=(",", ":"))}))


def quantize(matrix: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes (rows, columns) and a step (rows, 1) for each row, with the clipping that loses the least."""
    top = 2**bits - 1
    widest = matrix.abs().amax(1, keepdim=True).clamp(min=1e-4) / (top / 2)

    def codes(step: torch.Tensor) -> torch.Tensor:
        return (matrix / step + top / 2).round().clamp(0, top)

    steps = torch.stack([(widest * share).half().float() for share in torch.linspace(0.2, 1, 17)])
    errors = torch.stack([(dequantize(codes(step), step, bits) - matrix).square().sum(1) for step in steps])
    best = steps[errors.argmin(0), torch.arange(len(matrix))]
    return codes(best).to(torch.uint8), best


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a supertagger on gold sentences.", allow_abbrev=False)
    parser.add_argument("--train", type=Path, required=True, help="gold sentences, as word||TAG")
    parser.add_argument("--dev", type=Path, required=True, help="gold sentences to report accuracy on")
    parser.add_argument("--output", type=Path, required=True, help="the safetensors file to write")
    parser.add_argument("--encoder", default=ENCODER, help="an uncased BERT to start from (default: %(default)s)")
    parser.add_argument("--layers", type=int, default=2, help="how many of its layers to keep (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=10, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        gold, dev = (list(filter(None, read_parses(path).parses)) for path in (args.train, args.dev))
        args.output.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    rng = random.Random(args.seed)
    torch.manual_seed(args.seed)
    epochs = make_epochs(gold, args.epochs, rng)
    counts = Counter(tag for sentence in epochs[0] for _, tag in sentence if tag)
    tagger = start_tagger(args.encoder, sorted(tag for tag in counts if counts[tag] > 1), args.layers, lstm_size=128)
    fit(tagger, epochs, dev, rng)
    save_tagger(tagger, args.output)
    print(
        json.dumps({"dev": score_tagger(Supertagger.load(args.output).tag, dev), "bytes": args.output.stat().st_size})
    )


if __name__ == "__main__":
    main()
