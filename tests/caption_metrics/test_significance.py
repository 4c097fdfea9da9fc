from itertools import product

import numpy as np
import pytest

from caption_metrics import score, scoring
from caption_metrics.metrics import METRICS
from caption_metrics.ngrams import Tokens
from caption_metrics.references import Batch, References


@pytest.fixture(scope="module")
def equal_systems():
    """Each metric's statistics of 2,000 items, for two systems that garble the same captions equally often."""
    rng = np.random.default_rng(0)
    truths = [rng.integers(30, size=rng.integers(5, 12)) for _ in range(2000)]

    def garbled(truth):
        words = np.where(rng.random(len(truth)) < 0.3, rng.integers(30, size=len(truth)), truth)
        return [str(word) for word in words[rng.random(len(truth)) < 0.9]]

    references = References(Tokens.of(garbled(t) for t in truths for _ in range(3)), np.full(2000, 3), "whitespace")
    batches = [Batch(references, np.arange(2000), Tokens.of(map(garbled, truths))) for _ in range(2)]
    return {name: [METRICS[name].statistics(batch) for batch in batches] for name in ("bleu", "rouge_l", "cider_d")}


@pytest.mark.parametrize("name", ["bleu", "rouge_l", "cider_d"])
def test_equal_systems_are_told_apart_at_the_stated_rate(equal_systems, name):
    rng, (first, second) = np.random.default_rng(1), equal_systems[name]
    samples = (rng.choice(len(first), 50, replace=False) for _ in range(2000))
    trials = [scoring.paired_p_values(METRICS[name], first[s], second[s], 199, i) for i, s in enumerate(samples)]
    for key in trials[0]:
        # Three standard errors of 2,000 trials.
        assert np.mean([trial[key] <= 0.05 for trial in trials]) == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize(("name", "key"), [("bleu", "bleu_4"), ("cider_d", "cider_d")])
def test_intervals_cover_the_true_score_at_about_the_stated_rate(equal_systems, name, key):
    rng, metric, population = np.random.default_rng(2), METRICS[name], equal_systems[name][0]
    truth = metric.aggregate(population.sum(0))[key]
    resampled = (scoring.bootstrap(metric, rng.choice(population, 200), 300, seed)[key] for seed in range(500))
    intervals = [scoring.percentile_interval(values, 0.95) for values in resampled]
    assert np.mean([low <= truth <= high for low, high in intervals]) == pytest.approx(0.95, abs=0.03)


def test_the_p_value_equals_that_of_rescoring_every_swap():
    references = [["a b c d e"], ["b c d e f"], ["c d e f g"], ["d e f g h"], ["e f g h i"]]
    ours, theirs = ["a b c d", "b c d e f", "c d", "d e f g", "e f x"], ["a b", "b x d e", "c d e", "h", "e f g x"]
    gaps = []
    for swaps in product([0, 1], repeat=5):
        sides = [[(ours, theirs)[swap ^ side][item] for item, swap in enumerate(swaps)] for side in (0, 1)]
        gaps.append(abs(score(sides[0], references, "bleu")["bleu_2"] - score(sides[1], references, "bleu")["bleu_2"]))
    result = score(ours, references, "bleu", baseline=theirs, resamples=20_000)["comparison"]["bleu_2"]
    assert result["p_value"] == pytest.approx(np.mean(np.array(gaps) >= gaps[0] - 1e-9), abs=0.01)
    assert result["difference"] == pytest.approx(gaps[0])
    assert result["baseline"] == score(theirs, references, "bleu")["bleu_2"]


def test_a_better_system_is_found_and_an_identical_one_is_not():
    references = [[f"item {number} is here"] for number in range(40)]
    good, bad = [group[0] for group in references], [f"item {number}" for number in range(40)]
    better = score(good, references, "cider_d", baseline=bad)["comparison"]["cider_d"]
    assert better["p_value"] == 1 / 1001
    assert better["interval"][0] > 0
    same = score(good, references, "cider_d", baseline=good)["comparison"]["cider_d"]
    assert (same["p_value"], same["difference"], same["interval"]) == (1, 0, [0, 0])


def test_the_seed_alone_decides_an_interval(monkeypatch):
    references = [["a b c d e f"]] * 30
    predictions = [" ".join("abcdef"[: number % 7]) for number in range(30)]

    def interval(seed):
        return score(predictions, references, "rouge_l", intervals=True, seed=seed)["intervals"]["rouge_l"]

    first = interval(0)
    assert first != interval(1)
    monkeypatch.setattr(scoring, "_BLOCK_CELLS", 210)
    assert interval(0) == pytest.approx(first)
