"""Joins a model's `start` and `step` into one graph, which writes a picture's whole caption.

It decodes as `modeling_captioning` does. Captions are (rows, steps) of tokens, with -1 for the end token and after it.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from captioner.exports.builder import Builder, Values
from modeling_captioning import confidence
from modeling_captioning.decoding import BLOCK, LEAST_SHARE_OF_BEST, evenly_spread
from modeling_captioning.modeling_base import AROUND_BLANKS

_NEVER = -np.inf
FLOAT, WHOLE = TensorProto.FLOAT, TensorProto.INT64

Parts = dict[str, onnx.GraphProto]  # `start`, `step` and, if the model has an n-gram table, `agreement`.


def decoder_graph(model: Any, parts: Parts, options: dict[str, Any], samples: int) -> onnx.ModelProto:
    """From `features` and `with_confidence` to `tokens` and `confidence`.

    A model of facts also takes their `context_ids`, and a `rank`. If that is 0 or more, it searches widely, as for a
    caption with no blank slot. It gives all those `beams` with their `beam_scores`, and the `tokens` of that rank.
    """
    decoder = _Decoder(model, parts, options)
    g = decoder.graph
    inputs = [*parts["start"].input, helper.make_tensor_value_info("with_confidence", TensorProto.BOOL, [])]
    best, outputs = g.Identity([0]), {}
    captions, scores = decoder.beam_search(options, decoder.steps) if options["num_beams"] > 1 else decoder.greedy()
    if model.processor.context_columns:
        inputs.append(helper.make_tensor_value_info("rank", WHOLE, [1]))
        is_wide = g.Squeeze(g.GreaterOrEqual("rank", 0))
        beams, beam_scores = decoder.beam_search(options | AROUND_BLANKS, g.Where(is_wide, decoder.steps, 0))
        outputs = {"beams": (beams, WHOLE), "beam_scores": (beam_scores, FLOAT)}
        captions = g.Where(is_wide, g.Gather(beams, g.Max("rank", 0)), captions)
    if "agreement" in parts:
        times = decoder.steps if options["consensus_samples"] else g.Where("with_confidence", decoder.steps, 0)
        compared = {"candidates": captions, "samples": decoder.samples(samples, times)}
        agreed = g.call(parts["agreement"], compared)["cider_d"]
        if options["consensus_samples"]:
            best = g.ArgMax(g.Where(g.Greater(scores, _NEVER), agreed, _NEVER))
        outputs["confidence"] = (g.Squeeze(decoder.confidence(g.Gather(agreed, best))), FLOAT)
    tokens = g.Reshape(g.Gather(captions, best), [-1])
    outputs["tokens"] = (g.Compress(tokens, g.GreaterOrEqual(tokens, 0)), WHOLE)
    return g.model(inputs, outputs)


class _Decoder:
    def __init__(self, model: Any, parts: Parts, options: dict[str, Any]) -> None:
        self.graph, self.model, self.options, self.steps = Builder(), model, options, options["max_new_tokens"]
        self._step, self._end, self._size = parts["step"], model.config.eos_token_id, model.config.vocab_size
        first = self.graph.call(parts["start"], {entry.name: entry.name for entry in parts["start"].input})
        self._evidence = first.pop("token_evidence", None)
        self._context = {name: value for name, value in first.items() if name.startswith("context_")}
        self._first = {name: value for name, value in first.items() if name not in self._context}

    def _opening(self, rows: int) -> Values:
        """What a loop carries: the model's memory, the last `words`, and the `tokens` so far."""
        g = self.graph
        memory = {name: g.Gather(value, [0] * rows) for name, value in self._first.items()}
        start = {"words": [self.model.config.bos_token_id] * rows, "tokens": np.zeros((rows, 0), np.int64)}
        return memory | {name: g.Identity(value) for name, value in start.items()}

    def _read(self, state: Values) -> Values:
        return self.graph.call(self._step, self._context | state)

    def _extended(self, state: Values, output: Values, words: str, parents: str | None = None) -> Values:
        g = self.graph

        def inherited(value: str) -> str:
            return g.Gather(value, parents) if parents else value

        following = {name: inherited(output[f"next_{name}"]) for name in state if name.startswith("memory_")}
        if "tags" in state:  # The tag that is likeliest given the word.
            logits, table = inherited(output["tag_logits"]), self.model.word_given_tag
            logits = logits if table is None else g.Add(logits, g.Gather(table.numpy(), words))
            following["tags"] = g.ArgMax(logits, axis=1, keepdims=0)
        return following | {
            "words": words,
            "tokens": g.Concat(inherited(state["tokens"]), g.Unsqueeze(words, [1]), axis=1),
        }

    def _constrained(self, scores: str, state: Values, position: str) -> str:
        g, options, tokens = self.graph, self.options, state["tokens"]
        never = self._among([*self.model.config.banned_token_ids, *(options["suppress_tokens"] or [])])
        is_early = g.Less(position, max(options["min_new_tokens"], options["min_length"] - 1))
        dangles = g.And(
            g.Gather(self._among(options["non_final_tokens"] or []), state["words"]), g.Greater(position, 0)
        )
        no_end = g.And(g.Unsqueeze(g.Or(is_early, dangles), [1]), self._among([self._end]))
        scores = g.Where(g.Or(never, no_end), _NEVER, scores)
        if not (size := options["no_repeat_ngram_size"]):
            return scores
        # A token may not come again if the `size` - 1 before it are the last ones.
        repeats, padded = g.Equal(tokens, tokens), g.Pad(tokens, [0, size, 0, 0], -2)
        for back in range(1, size):
            before = g.Slice(padded, [size - back], [-back], [1])
            repeats = g.And(repeats, g.Equal(before, g.Gather(padded, [-back], axis=1)))
        return g.ScatterElements(scores, tokens, g.Where(repeats, _NEVER, 0.0), axis=1, reduction="add")

    def _among(self, tokens: list[int]) -> np.ndarray:
        return np.isin(np.arange(self._size), tokens)

    def _padded(self, tokens: str) -> str:
        g = self.graph
        ends = g.CumSum(g.Cast(g.Equal(tokens, self._end), to=WHOLE), 1)
        return g.Slice(
            g.Pad(g.Where(g.Greater(ends, 0), -1, tokens), [0, 0, 0, self.steps], -1), [0], [self.steps], [1]
        )

    def _write(self, rows: int, times: Any, choose: Any) -> str:
        g = self.graph

        def step(position: str, state: Values) -> tuple[str, Values]:
            output = self._read(state)
            following = self._extended(state, output, choose(output["logits"], state, position))
            has_ended = g.ReduceMax(g.Cast(g.Equal(following["tokens"], self._end), to=WHOLE), [1])
            return g.Equal(g.ReduceMin(has_ended), 0), following

        return self._padded(g.loop(times, self._opening(rows), step)["tokens"])

    def greedy(self) -> tuple[str, None]:
        g = self.graph
        return self._write(1, self.steps, lambda *step: g.ArgMax(self._constrained(*step), axis=1, keepdims=0)), None

    def samples(self, count: int, times: Any) -> str:
        g, uniforms = self.graph, 1 - evenly_spread(count, self.steps).numpy()

        def drawn(weights: str, uniform: str) -> str:
            sums = g.CumSum(weights, 1)
            return g.ReduceSum(g.Cast(g.Less(sums, g.Mul(g.Gather(sums, [-1], axis=1), uniform)), to=WHOLE), [1])

        def choose(logits: str, _: Values, position: str) -> str:
            shifted = g.Sub(logits, g.ReduceMax(logits, [1]))
            weights = g.Where(g.Less(shifted, np.log(LEAST_SHARE_OF_BEST)), 0.0, g.Exp(shifted))
            blocks = g.Reshape(g.Pad(weights, [0, 0, 0, -self._size % BLOCK]), [count, -1, BLOCK])
            block = drawn(g.ReduceSum(blocks, [2], keepdims=0), g.Gather(uniforms[..., :1], position, axis=1))
            inside = drawn(g.GatherND(blocks, block, batch_dims=1), g.Gather(uniforms[..., 1:], position, axis=1))
            return g.Reshape(g.Add(g.Mul(block, BLOCK), inside), [-1])

        return self._write(count, times, choose)

    def beam_search(self, options: dict[str, Any], times: Any) -> tuple[str, str]:
        """The captions, best first, and their log-probability / tokens ** length_penalty."""
        g, beams, penalty = self.graph, options["num_beams"], float(options["length_penalty"])
        tried = min(2 * beams, self._size)
        bonus = float(options["likely_word_bonus"]) if self._evidence and not options["consensus_samples"] else 0.0
        wanted = beams if options["consensus_samples"] or bonus else options["num_return_sequences"]

        def step(position: str, state: Values) -> tuple[str, Values]:
            output, length = self._read(state), g.Cast(g.Add(position, 1), to=FLOAT)
            log_probs = self._constrained(g.LogSoftmax(output["logits"]), state, position)
            totals = g.Reshape(g.Add(g.Unsqueeze(state["scores"], [1]), log_probs), [-1])
            totals, places = g.TopK(totals, [tried], outputs=2)
            parents, words = g.Div(places, self._size), g.Mod(places, self._size)
            ends = g.Or(g.Equal(words, self._end), g.Equal(position, self.steps - 1))

            final = g.Where(g.And(ends, np.arange(tried) < beams), g.Div(totals, g.Pow(length, penalty)), _NEVER)
            whole = self._padded(g.Concat(g.Gather(state["tokens"], parents), g.Unsqueeze(words, [1]), axis=1))
            final, order = g.TopK(g.Concat(state["final"], final, axis=0), [beams], outputs=2)
            ended = g.Gather(g.Concat(state["ended"], whole, axis=0), order)

            scores, going = g.TopK(g.Where(ends, _NEVER, totals), [min(beams, tried)], outputs=2)
            following = self._extended(state, output, g.Gather(words, going), g.Gather(parents, going))
            longest = g.Min(g.Add(length, float(self.model.search_horizon)), float(self.steps))
            reach = g.Max(g.Pow(g.Add(length, 1.0), penalty), g.Pow(longest, penalty))
            may_win = g.Greater(g.Div(g.Gather(scores, 0), reach), g.Gather(final, wanted - 1))
            return may_win, following | {"scores": scores, "final": final, "ended": ended}

        more = {"scores": [0.0], "final": [_NEVER] * beams, "ended": np.full((beams, self.steps), -1)}
        last = g.loop(times, self._opening(1) | {name: g.Identity(value) for name, value in more.items()}, step)
        if not bonus:
            return last["ended"], last["final"]
        gained = g.Mul(self._word_evidence(last["ended"], beams), bonus)
        scores, order = g.TopK(g.Add(last["final"], gained), [beams], outputs=2)
        return g.Gather(last["ended"], order), scores

    def _word_evidence(self, captions: str, beams: int) -> str:
        g, tokens = self.graph, self.graph.Where(self.graph.Less(captions, 0), self._end, captions)
        values = g.Gather(g.Squeeze(self._evidence, [0]), tokens)
        # Scattered over the vocabulary, a token that comes twice counts once.
        spread = g.ScatterElements(g.ConstantOfShape([beams, self._size]), tokens, values, axis=1)
        return g.ReduceSum(spread, [1], keepdims=0)

    def confidence(self, agreement: str) -> str:
        g, calibration, config = self.graph, self.model.calibration(), self.model.config
        logarithm = g.Log(g.Add(g.Cast(agreement, to=FLOAT), confidence.LEAST_AGREEMENT))
        if calibration is None:
            return g.Sigmoid(g.Mul(logarithm, confidence.USUAL_SLOPE))
        vector = g.ReduceMean(g.Reshape("features", [-1, config.encoded_size]), [0], keepdims=0)
        offset = g.Sub(g.Slice(vector, [0], [config.feature_size]), calibration.mean.numpy())
        distance = g.Max(g.ReduceL2(offset), 1e-9)
        explained = g.ReduceSumSquare(g.MatMul(g.Div(offset, distance), calibration.directions.numpy()))
        signals = g.Add(g.Concat(explained, g.Reciprocal(distance), axis=0), 1e-9)
        usual = g.ReduceProd(g.Min(g.Div(signals, calibration.least_usual.numpy() + 1e-9), 1.0))
        slope, intercept = calibration.line.tolist()
        kept = g.Max(g.Pow(usual, float(confidence.STEEPNESS)), confidence.LEAST_SHARE_KEPT)
        return g.Mul(g.Sigmoid(g.Add(g.Mul(logarithm, slope), intercept)), kept)
