"""Raw captions in, publishable scores out, with bootstrap intervals and a paired randomisation test."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from caption_metrics.meteor import MeteorError, require_meteor, why_unavailable
from caption_metrics.metrics import METRICS, WITHOUT_JAVA, Aggregating, parse_metrics
from caption_metrics.ngrams import Tokens
from caption_metrics.references import Batch, DocumentFrequencies, References
from caption_metrics.tokenizers import as_list, flatten_references, split_captions, suggest_tokenizer, usual_tokenizer

# Raised whenever the same captions could get another score.
SCORER_VERSION = 1
_SCALE = 100
# Resamples times items held in memory at once.
_BLOCK_CELLS = 1 << 21
# Sums taken in another order differ in their last bits, and a tie must stay a tie.
_TIE = 1e-12

_logger = logging.getLogger(__name__)


def score(
    predictions: Sequence[str],
    references: Sequence[Sequence[str]],
    metrics: str | Iterable[str] | None = None,
    *,
    tokenizer: str = "auto",
    document_frequencies: DocumentFrequencies | str | os.PathLike[str] | None = None,
    end_token: bool = False,
    per_item: bool = False,
    intervals: bool = False,
    baseline: Sequence[str] | None = None,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> dict[str, Any]:
    """Scores raw captions on the ×100 scale of papers; returns each score, `count` and `signature`.

    Args:
        predictions: One caption for each item.
        references: One or more captions for each item.
        metrics: Any of "bleu", "rouge_l", "cider_d" and "meteor". By default all, less METEOR if it cannot run.
        tokenizer: "ptb", "words", "words-tr" (Turkish), "characters" or "whitespace". "auto" goes by the stored
            document frequencies, or else by the references' script, and picks "ptb" for English.
        document_frequencies: A table for CIDEr-D, or its path. By default they are counted in `references`.
        end_token: Count a token at the end of every caption, as rewards do and papers do not.
        per_item: Add `per_item`: each score for each item.
        intervals: Add `intervals`: each score's bootstrap interval, as [low, high].
        baseline: Another system's captions of the same items. Adds `comparison`: for each score the `baseline`'s,
            the `difference` from it, that difference's `interval`, and a paired test's two-sided `p_value`.
        confidence: Of the intervals.
        resamples: For the intervals and the test.
        seed: For the intervals and the test.

    Example:
        >>> result = score(["a dog runs", "a cat"], [["A dog runs."], ["A cat."]], "rouge_l")
        >>> round(result["rouge_l"])
        100
    """
    check_resampling(confidence, resamples, seed)
    captions, sizes = flatten_references(references)
    systems = [_one_per_item(predictions, "predictions", len(sizes))]
    if baseline is not None:
        systems.append(_one_per_item(baseline, "baseline", len(sizes)))
    if document_frequencies is not None and not isinstance(document_frequencies, DocumentFrequencies):
        document_frequencies = DocumentFrequencies.load(document_frequencies)
    if document_frequencies and end_token:
        raise ValueError("stored document frequencies do not count the end token: leave out one of the two")
    tokenizer = choose_tokenizer(tokenizer, captions, document_frequencies)
    names = _choose_metrics(metrics, tokenizer, end_token)
    if tokenizer in ("ptb", "whitespace"):
        _warn_of_loose_accents(chain(captions, *systems))
    if "cider_d" in names and (document_frequencies.documents if document_frequencies else len(sizes)) == 1:
        _logger.warning(
            "CIDEr-D is 0 for one item alone: it ignores n-grams that every item's references hold. Score more "
            "items, or give stored document frequencies (--document-frequencies, or document_frequencies=)."
        )

    def encode(texts: Sequence[str]) -> Tokens:
        return Tokens.of(split_captions(texts, tokenizer), repeat(True) if end_token else None)

    prepared = References(encode(captions), sizes, tokenizer, document_frequencies)
    batches = [Batch(prepared, np.arange(len(sizes)), encode(system)) for system in systems]

    result: dict[str, Any] = {"count": len(sizes), "signature": _signature(prepared, end_token)}
    if intervals or baseline is not None:
        result["signature"] += f"|confidence:{confidence:g}|resamples:{resamples}|seed:{seed}"
    for name in names:
        try:
            statistics = [METRICS[name].statistics(batch) for batch in batches]
        except MeteorError as error:
            if metrics is not None:
                raise
            _logger.warning("METEOR is left out: %s.", error)
            continue
        add_scores(result, METRICS[name], statistics, per_item, intervals, (confidence, resamples, seed))
    return in_order(result)


def add_scores(
    result: dict[str, Any],
    metric: Aggregating,
    statistics: list[np.ndarray],
    per_item: bool,
    intervals: bool,
    resampling: tuple[float, int, int],
) -> None:
    """`statistics` are a system's, and then any baseline's. `resampling` is the confidence, resamples and seed."""
    own, *baselines = statistics
    confidence, resamples, seed = resampling
    scores = _scaled(metric.aggregate(own.sum(0)))
    result |= scores
    if per_item:
        result.setdefault("per_item", {}).update(_scaled(metric.aggregate(own)))
    if not (intervals or baselines):
        return
    resampled = bootstrap(metric, own, resamples, seed)
    if intervals:
        for name, values in resampled.items():
            result.setdefault("intervals", {})[name] = percentile_interval(_SCALE * values, confidence)
    for other in baselines:
        other_scores = _scaled(metric.aggregate(other.sum(0)))
        other_resampled = bootstrap(metric, other, resamples, seed)
        for name, p_value in paired_p_values(metric, own, other, resamples, seed).items():
            result.setdefault("comparison", {})[name] = {
                "baseline": other_scores[name],
                "difference": scores[name] - other_scores[name],
                "interval": percentile_interval(_SCALE * (resampled[name] - other_resampled[name]), confidence),
                "p_value": p_value,
            }


def in_order(result: dict[str, Any]) -> dict[str, Any]:
    """The scores come first."""
    return dict(sorted(result.items(), key=lambda entry: not isinstance(entry[1], float)))


def choose_tokenizer(asked: str, references: Sequence[str], frequencies: DocumentFrequencies | None = None) -> str:
    """Resolves "auto", and objects to a tokenizer that does not suit the text or the stored table."""
    if frequencies:
        if asked not in ("auto", frequencies.tokenizer):
            raise ValueError(
                f"the document frequencies were counted with the tokenizer {frequencies.tokenizer!r}, not {asked!r}: "
                "score with that one, or count them again"
            )
        return frequencies.tokenizer
    suggested = suggest_tokenizer(references)
    if asked == "auto":
        if suggested != "ptb":
            _logger.info("Scoring with the tokenizer %r, which suits the references' script.", suggested)
        return suggested
    if asked == "ptb" and suggested != "ptb":
        _logger.warning("The tokenizer 'ptb' is made for English; %r suits the references' script.", suggested)
    elif asked == "words" and suggested == "words-tr":
        _logger.warning("The references look Turkish, where the lower case of I is ı. Add --language tr.")
    elif asked.startswith("words") and suggested == "characters" and usual_tokenizer(references) != "characters":
        _logger.warning("Some references are written without spaces, and count as one word. 'characters' cuts them.")
    return asked


def _choose_metrics(metrics: str | Iterable[str] | None, tokenizer: str, end_token: bool) -> list[str]:
    if metrics is None:
        if end_token:
            return list(WITHOUT_JAVA)
        reason = "its word lists are English" if tokenizer not in ("ptb", "whitespace") else why_unavailable()
        if reason:
            _logger.warning("METEOR is left out: %s.", reason)
        return list(WITHOUT_JAVA if reason else METRICS)
    names = parse_metrics(metrics)
    if "meteor" in names:
        if end_token:
            raise ValueError("METEOR cannot count the end token: leave out one of the two")
        require_meteor()
    return names


def _warn_of_loose_accents(captions: Iterable[str]) -> None:
    loose = (text for text in captions if isinstance(text, str) and not unicodedata.is_normalized("NFC", text))
    if example := next(loose, None):
        _logger.warning(
            "%.60r is not in Unicode form NFC. As in pycocoevalcap, an accent written apart from its letter does not "
            "match one joined to it: normalise the text, or use the tokenizer 'words'.",
            example,
        )


def _one_per_item(captions: Sequence[str], name: str, items: int) -> list[str]:
    captions = as_list(captions, name)
    if len(captions) != items:
        raise ValueError(f"{name} has {len(captions)} captions, but references has {items} items: give one for each")
    return captions


def _scaled(scores: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: (_SCALE * values).tolist() for name, values in scores.items()}


def _signature(references: References, end_token: bool) -> str:
    fewest, most = references.per_item.min(), references.per_item.max()
    stored = references.stored_frequencies
    parts = {
        "version": SCORER_VERSION,
        "tokenizer": references.tokenizer,
        "references": fewest if fewest == most else f"{fewest}-{most}",
        "df": f"stored-{stored.documents}-{stored.fingerprint}" if stored else "scored-set",
        "end-token": "yes" if end_token else "no",
    }
    return "|".join(f"{name}:{value}" for name, value in parts.items())


def check_resampling(confidence: float, resamples: int, seed: int) -> None:
    if not 0 < confidence < 1:
        raise ValueError(f"the confidence is {confidence}: give a share between 0 and 1, such as 0.95")
    if not 1 <= resamples <= 1_000_000:
        raise ValueError(f"the number of resamples is {resamples}: give one from 1 to 1,000,000, such as 1000")
    if seed < 0:
        raise ValueError(f"the seed is {seed}: give 0 or more")


def bootstrap(metric: Aggregating, statistics: np.ndarray, resamples: int, seed: int) -> dict[str, np.ndarray]:
    """Each score on resamples of the items. One seed draws the same items for every metric and system."""
    generator, items = np.random.default_rng(seed), len(statistics)
    totals = []
    for size in _blocks(resamples, items):
        draws = generator.integers(items, size=(size, items)) + items * np.arange(size)[:, None]
        totals.append(np.bincount(draws.ravel(), minlength=size * items).reshape(size, items) @ statistics)
    return metric.aggregate(np.concatenate(totals))


def percentile_interval(values: np.ndarray, confidence: float) -> list[float]:
    return np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist()


def interval_of_mean(values: Sequence[float] | np.ndarray) -> list[float]:
    """A 95% bootstrap interval, for a score that is a mean over items."""
    generator, items = np.random.default_rng(0), len(values)
    means = [generator.choice(values, (size, items)).mean(1) for size in _blocks(1000, items)]
    return percentile_interval(np.concatenate(means), 0.95)


def paired_p_values(
    metric: Aggregating, first: np.ndarray, second: np.ndarray, resamples: int, seed: int
) -> dict[str, float]:
    """How often swapping the two systems' captions, item by item at random, gives a gap as wide as the one seen."""
    generator, items, change = np.random.default_rng(seed), len(first), second - first
    swaps = (generator.integers(2, size=(size, items), dtype=np.uint8) @ change for size in _blocks(resamples, items))
    # Row 0 swaps nothing. Counting it among the resamples keeps the test valid, and p above 0.
    moved = np.concatenate([np.zeros_like(change[:1]), *swaps])
    firsts, seconds = metric.aggregate(first.sum(0) + moved), metric.aggregate(second.sum(0) - moved)
    gaps = {name: np.abs(firsts[name] - seconds[name]) for name in firsts}
    return {name: float(np.mean(gap >= gap[0] - _TIE)) for name, gap in gaps.items()}


def _blocks(resamples: int, items: int) -> Iterator[int]:
    size = max(1, _BLOCK_CELLS // items)
    return (min(size, resamples - start) for start in range(0, resamples, size))
