"""The one policy-gradient step, and the objectives that use it."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.func import functional_call

from caption_metrics.diagnostics import diagnose
from caption_metrics.tokenizers import split_captions
from dataset_scripts.loading import as_rows
from dataset_scripts.schema import without_model_captions
from modeling_captioning.decoding import Tensors
from trainers.arguments import (
    CaptionTrainingArguments,
    GPCTrainingArguments,
    RLOOTrainingArguments,
    SCSTTrainingArguments,
)
from trainers.baselines import NAMED_BASELINES, Baseline, Rewards, SharedSamples
from trainers.cross_entropy import CaptionTrainer
from trainers.rewards import (
    MixedReward,
    RewardFunction,
    RewardTerms,
    Rollouts,
    listed_rewards,
    name_of,
    reads_references,
    score_rollouts,
    split_reward,
)
from trainers.rows import Batch, Examples, require_columns, with_captions

logger = logging.getLogger(__name__)

_LENGTH_SIGMA, _LEAST_KEPT_REWARD = 6, 0.3


class SCSTTrainer(CaptionTrainer):
    """Self-critical sequence training: a sample's reward, less the greedy caption's, weighs its log-probability.

    Takes the arguments of `CaptionTrainer`, with a model that XE has warmed up, and also:

    Args:
        reward_funcs: A function or a list of them, as in TRL. Each takes `completions` and the data's columns as
            keywords, and returns a number for each caption. Names such as "cider_d" may stand among them. If none
            needs people's captions, the data need have none. By default, `args.reward`.
        reward_weights: One for each of those. By default, `args.reward_weights`.
        reward: One function of `(captions, references, row)`, which scores several captions of one input.
        baseline: What to compare a sample with, in place of the objective's own.

    Example:
        >>> args = SCSTTrainingArguments("after-scst", learning_rate=5e-5)
        >>> SCSTTrainer("after-xe", args, train_dataset=data["train"], eval_dataset=data["validation"]).train()
    """

    args: SCSTTrainingArguments
    arguments_class: type[SCSTTrainingArguments] = SCSTTrainingArguments
    objective = "scst"
    reports_lost_text = False  # Rewards read whole captions.

    def __init__(
        self,
        *args: Any,
        reward_funcs: RewardFunction | str | Sequence[RewardFunction | str] | None = None,
        reward_weights: Sequence[float] | None = None,
        reward: RewardFunction | None = None,
        baseline: Baseline | None = None,
        **kwargs: Any,
    ) -> None:
        if reward is not None and reward_funcs is not None:
            raise ValueError("Give reward_funcs or reward, not both.")
        self._reward_funcs, self._reward_weights = reward if reward_funcs is None else reward_funcs, reward_weights
        self._given_baseline = baseline
        super().__init__(*args, **kwargs)
        self._note_start()

    def _terms_with(self, args: Any) -> RewardTerms:
        weights = args.reward_weights if self._reward_weights is None else self._reward_weights
        if self._reward_funcs is not None:
            return listed_rewards(self._reward_funcs, weights)
        if weights is not None:
            raise ValueError("reward_weights needs reward_funcs. In `reward`, write a weight as in 0.5*bleu_4.")
        return split_reward(args.reward)

    def _learnt_from(self, dataset: Dataset, args: CaptionTrainingArguments) -> Dataset:
        """A reward takes captions as references, which a model's never are."""
        terms, dataset = self._terms_with(args), without_model_captions(dataset)
        if terms.metrics:
            return with_captions(dataset, "training")
        require_columns(dataset := as_rows(dataset), "training")
        # A function that is offered references and has no use for them is welcome to data that has none.
        needs_them = any(reads_references(function) for _, function in terms.functions) and any(dataset["captions"][:])
        return with_captions(dataset, "training") if needs_them or self._keeps_supervising(args) else dataset

    def _keeps_supervising(self, args: Any) -> bool:
        """Weights that only the supervised loss reaches must get a gradient, even a zero one, on several devices."""
        weight = self.captioner.supervised_weight if args.supervised_weight is None else args.supervised_weight
        return bool(weight) or bool(self.captioner.task_names())

    def _hp_search_setup(self, trial: Any) -> None:
        """`train` calls this once the model and the arguments are final, and before it loads a checkpoint."""
        super()._hp_search_setup(trial)
        if self.model_init is not None:
            self._note_start()

    def _note_start(self) -> None:
        self._starting_temperature = self.captioner.temperature
        self.baseline = self._given_baseline or self._own_baseline()
        chosen = self.args.supervised_weight
        self._supervised_weight = self.captioner.supervised_weight if chosen is None else chosen
        self._supervises, self._terms = self._keeps_supervising(self.args), self._terms_with(self.args)
        if self.baseline.corpus and self.train_dataset and not any(self.train_dataset["captions"][:]):
            raise ValueError("GPC compares with the data's captions, and it has none. Set m_l to 0, or use RLOO.")
        # Taken before any checkpoint is loaded, so that a resumed run is held to the same model.
        self._starting_weights = {
            name: weight.detach().clone()
            for name, weight in self.model.named_parameters()
            if self.args.kl_weight and weight.requires_grad
        }

    def _own_baseline(self) -> Baseline:
        return NAMED_BASELINES[self.args.baseline] if self.args.baseline else Baseline(greedy=True)

    def _own_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"supervised_weight": self._supervised_weight}
        if self._reward_funcs is not None:
            functions = [f"{weight:g}*{name_of(function)}" for weight, function in self._terms.functions]
            settings["reward"] = "+".join(filter(None, [self._terms.metrics, *functions]))
        if self.baseline != self._own_baseline():
            settings["baseline"] = type(self.baseline).__name__
        return settings

    def _restore_best(self) -> None:
        super()._restore_best()
        is_start = self._best.weights and self._best.summary["step"] == 0
        self.captioner.set_temperature(self._starting_temperature if is_start else self.args.temperature)

    def _training_examples(self) -> Examples:
        return Examples(self._training_rows, captions_per_example=None, with_targets=False)

    def _weight_in_step(self, batch: Batch) -> int:
        return len(batch["rows"])

    @cached_property
    def _reward(self) -> MixedReward:
        return MixedReward(self._terms, self._training_rows.dataset, self._scoring_tokenizer, self.args.share_reward)

    def _batch_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Algorithm 1, lines 6 to 9: decode without gradients, score once, and replay the samples."""
        rows, trained = batch["rows"], self.args.num_samples
        # Not before the first step: the validation at the start is of the model as it came.
        self.captioner.set_temperature(self.args.temperature)
        with self.accelerator.autocast():
            samples_drawn = trained + self.baseline.further_samples
            rollouts = Rollouts.drawn(self.captioner, batch["inputs"], samples_drawn, self.baseline.greedy)
        rewards = self._score(rows, rollouts.texts, rollouts.ended)
        advantages = self.baseline.advantages(rewards)
        if self._passes == (0, 1):
            self._warn_of_length_penalty(rows, rollouts.texts)

        targets = self._one_caption_each(rows) if self._supervises else {}
        replay = rollouts.first(trained)
        starting_log_probs = self._starting_log_probs(batch["inputs"], replay) if self.args.kl_weight else None
        output = model(**batch["inputs"], **targets, **replay, label_smoothing=self.args.label_smoothing_factor)
        weights, divergence = advantages.to(output.log_probs), {}
        if self.args.kl_weight:
            # Taken off the reward, the log-ratio gives an unbiased gradient of the KL divergence.
            ratios = output.log_probs.detach() - starting_log_probs
            weights, divergence = weights - self.args.kl_weight * ratios, {"kl": ratios.mean()}
        loss = -(weights * output.log_probs).mean()  # Eq. 13
        if self._supervises:  # MLAIC's Eq. 16
            loss = self._supervised_weight * output.loss + (1 - self._supervised_weight) * loss

        samples = diagnose(
            [text for texts in rollouts.texts for text in texts[:trained]], None, self._scoring_tokenizer
        )
        unit = 1 if self._terms.functions else 100  # Scores are shown times 100.
        self._note(
            reward=unit * rewards.samples.mean(),
            baseline=unit * (rewards.samples - advantages).mean(),
            advantage=unit * advantages.mean(),
            **self._mean_of_each_reward(len(rows)),
            entropy=output.entropy,
            **divergence,
            **samples,
        )
        return loss

    def _mean_of_each_reward(self, inputs: int) -> dict[str, Tensor]:
        """Over the trained samples, under TRL's names. A lone metric is the `reward` already."""
        if len(self._reward.latest) == 1 and not self._terms.functions:
            return {}
        return {
            f"rewards/{name}/mean": torch.from_numpy(values).view(inputs, -1)[:, : self.args.num_samples].nanmean()
            for name, values in self._reward.latest.items()
        }

    def _warn_of_length_penalty(self, rows: Sequence[int], decoded: list[list[str]]) -> None:
        if self._terms != RewardTerms("cider_d", []):
            return
        penalties = []
        for row, texts in zip(rows, decoded, strict=True):
            own, references = (
                torch.tensor([len(tokens) for tokens in split_captions(group, self._scoring_tokenizer)])
                for group in (texts[:1], self._training_rows.captions[row])
            )
            penalties.append(torch.exp(-((own - references) ** 2) / (2 * _LENGTH_SIGMA**2)).mean())
        if (kept := float(torch.stack(penalties).mean())) < _LEAST_KEPT_REWARD:
            logger.warning(
                "The samples differ so much in length from their references that CIDEr-D's length penalty leaves "
                "%.0f%% of the reward, and RL has little to learn from. --reward rouge_l suits long descriptions.",
                100 * kept,
            )

    def _score(self, rows: Sequence[int], decoded: list[list[str]], ended: list[list[bool]]) -> Rewards:
        return score_rollouts(self._reward, self.baseline, self._training_captions, rows, decoded, ended)

    @torch.no_grad()
    def _starting_log_probs(self, inputs: Tensors, replay: Tensors) -> Tensor:
        return functional_call(self.model, self._starting_weights, kwargs=inputs | replay).log_probs

    def _one_caption_each(self, rows: Sequence[int]) -> dict[str, Tensor]:
        counts = torch.tensor([len(self._training_rows.captions[row]) for row in rows])
        choices = (torch.rand(len(rows)) * counts).long()
        return self._prepare_input(self._training_rows.targets(rows, choices[:, None].tolist()))


class RLOOTrainer(SCSTTrainer):
    """REINFORCE leave-one-out (Kool et al., 2019): each of an input's samples is compared with the others.

    Example:
        >>> RLOOTrainer("after-xe", RLOOTrainingArguments("after-rloo"), train_dataset=data["train"]).train()
    """

    arguments_class = RLOOTrainingArguments
    objective = "rloo"


class GPCTrainer(SCSTTrainer):
    """Generalised pairwise comparison: SCST's step, with `m_l + m_m + m_h` captions in the baseline.

    Example:
        >>> GPCTrainer("after-xe", GPCTrainingArguments("after-gpc", m_l=2), train_dataset=data["train"]).train()
    """

    args: GPCTrainingArguments
    arguments_class = GPCTrainingArguments
    objective = "gpc"

    def _own_baseline(self) -> Baseline:
        args = self.args
        if 0 < args.m_m < args.num_samples:
            return SharedSamples(corpus=args.m_l, sample_weight=args.m_m, greedy=bool(args.m_h))
        return Baseline(corpus=args.m_l, further_samples=args.m_m, greedy=bool(args.m_h))
