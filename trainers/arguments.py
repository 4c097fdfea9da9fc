"""The settings of each trainer, and the fields of `TrainingArguments` that are refused."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Self

from transformers import TrainingArguments

from caption_common.options import refuse_names_of_trl
from caption_metrics.tokenizers import TOKENIZERS
from modeling_captioning.devices import best_device
from trainers.baselines import NAMED_BASELINES
from trainers.rewards import split_reward

# Defaults that depend on what training starts from: random weights, pretrained ones, or pretrained ones under LoRA.
STARTS = ("scratch", "pretrained", "lora")
_XE_DEFAULTS = {
    "learning_rate": (2e-3, 2e-5, 3e-4),
    "weight_decay": (0.1, 0.0, 0.0),
    "label_smoothing_factor": (0.1, 0.0, 0.0),
    "num_train_epochs": (8.0, 1.0, 1.0),
    "per_device_train_batch_size": (64, 8, 8),
    "per_device_eval_batch_size": (32, 8, 8),
    # A pretrained model may hold layers that a caption does not pass through.
    "ddp_find_unused_parameters": (False, True, True),
}
_RL_DEFAULTS = _XE_DEFAULTS | {
    "learning_rate": (2e-4, 2e-6, 5e-5),
    "weight_decay": (0.0, 0.0, 0.0),
    "num_train_epochs": (4.0, 1.0, 1.0),
    # XE with label smoothing leaves a model so flat that its samples say little about its best captions.
    "temperature": (0.4, 1.0, 1.0),
}
LEAVE_ONE_OUT_SAMPLES = 4

_SHARDING = "models are not sharded; use --lora-rank, or accelerate launch for plain data parallelism"
_CAPTIONS = "compute_metrics gets all captions and references at once, as text"
_FULL_EVAL = "validation picks the weights, and so leaves their precision alone; use bf16 or fp16"
# The values that are accepted, and why others are not. A test lists all other fields, and fails when one is added.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config", "parallelism_config"), ((None, False, "", [], {}), _SHARDING)),
    **dict.fromkeys(("batch_eval_metrics", "include_for_metrics"), ((False, []), _CAPTIONS)),
    **dict.fromkeys(("bf16_full_eval", "fp16_full_eval"), ((False,), _FULL_EVAL)),
    "eval_do_concat_batches": ((True,), _CAPTIONS),
    "prediction_loss_only": ((False,), "validation always writes captions"),
    "neftune_noise_alpha": ((None, 0), "noise would make RL's replay differ from its samples"),
    "include_num_input_tokens_seen": (("no", False), "the inputs are pictures, not tokens"),
    "label_names": ((None, ["labels"]), "labels are made from the column captions"),
    "length_column_name": (("length",), "examples are not grouped by length"),
    "train_sampling_strategy": (("random", "sequential"), "only random and sequential are supported"),
}


def _setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class CaptionTrainingArguments(TrainingArguments):
    """`TrainingArguments` with defaults that suit a captioner. A batch counts examples: see `captions_per_example`.

    A setting that is left at None gets the default that suits the model.

    Example:
        >>> CaptionTrainingArguments("xe", num_train_epochs=4, captions_per_example=5)
    """

    _defaults: ClassVar[dict[str, Any]] = _XE_DEFAULTS

    learning_rate: float = _setting(None, "The peak learning rate.")
    weight_decay: float = _setting(None, "AdamW's weight decay.")
    warmup_steps: float = _setting(0.03, "Steps of warm-up, or below 1 their share of all steps.")
    label_smoothing_factor: float = _setting(None, "The share of each word's target that is spread over all words.")
    max_grad_norm: float = _setting(5.0, "The norm to which gradients are clipped.")
    num_train_epochs: float = _setting(None, "An XE epoch visits every caption; an RL epoch every input.")
    per_device_train_batch_size: int = _setting(None, "Examples in a training batch, on each device.")
    per_device_eval_batch_size: int = _setting(None, "Inputs in an evaluation batch, on each device.")
    eval_strategy: str = _setting("epoch", "When to validate: epoch, steps or no.")
    eval_on_start: bool = _setting(True, "Validate before the first step, so that the starting model can win.")
    metric_for_best_model: str | None = _setting(
        "auto", "The validation score that picks the model. auto is cider_d, with ROUGE-L and facts where they help."
    )
    logging_steps: float = _setting(100, "Steps between log lines.")
    save_total_limit: int | None = _setting(1, "Checkpoints kept. Each also holds the best weights so far.")
    ddp_find_unused_parameters: bool | None = _setting(None, "Whether a step may leave weights untouched.")
    ddp_broadcast_buffers: bool | None = _setting(False, "No buffer changes in a training step.")
    dataloader_num_workers: int = _setting(None, "By default up to 8, where an accelerator reads pixels; else 0.")

    captions_per_example: int = _setting(1, "Captions of one input that share an XE example, and its encoding.")
    backbone_learning_rate: float | None = _setting(None, "For a trainable backbone; by default learning_rate / 10.")
    keep_best_model: bool = _setting(True, "End with the weights that validated best, not with the last.")
    scoring_tokenizer: str = _setting("auto", "How scores and rewards cut captions into tokens.")

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        refuse_names_of_trl(settings)  # The generated `__init__` would only say that they are unexpected.
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self._left_open = [name for name in self._defaults if getattr(self, name) is None]
        for name in self._left_open:
            setattr(self, name, self._defaults[name][0])
        self.chooses_workers = self.dataloader_num_workers is None
        self.dataloader_num_workers = self.dataloader_num_workers or 0
        self._require("learning_rate", self.learning_rate >= 0, "0 or more")
        self._require("backbone_learning_rate", (self.backbone_learning_rate or 0) >= 0, "0 or more")
        self._require("num_train_epochs", self.num_train_epochs > 0 or self.max_steps > 0, "above 0")
        self._require("label_smoothing_factor", 0 <= self.label_smoothing_factor < 1, "at least 0 and below 1")
        self._require("scoring_tokenizer", self.scoring_tokenizer in ("auto", *TOKENIZERS), f"in {tuple(TOKENIZERS)}")
        for name in (
            "captions_per_example",
            "per_device_train_batch_size",
            "per_device_eval_batch_size",
            "gradient_accumulation_steps",
        ):
            self._require(name, getattr(self, name) >= 1, "1 or more")
        refuse_unsupported(self)
        self._require("keep_best_model", self.metric_for_best_model or not self.keep_best_model, "off without a metric")
        # The stock mechanism needs a checkpoint at each validation, and cannot pick step 0.
        self.keep_best_model = self.keep_best_model or vars(self)["load_best_model_at_end"]
        self.load_best_model_at_end = False
        # Without this, processes on a machine with no accelerator would not find each other.
        self.use_cpu: bool = self.use_cpu or best_device().type == "cpu"
        self.dataloader_pin_memory: bool = self.dataloader_pin_memory and not self.use_cpu
        self.data_seed: int | None = self.seed if self.data_seed is None else self.data_seed
        # Left open, the Space that `report_to="trackio"` makes would be public.
        self.hub_private_repo: bool | None = self.hub_private_repo is not False
        self.remove_unused_columns = False
        self.logging_nan_inf_filter = False
        # Our trainers always do both, in their own ways: see `splitting.py` and `StopSignals`.
        self.auto_find_batch_size = self.enable_jit_checkpoint = False
        super().__post_init__()
        self._require("accelerator_config", not self.accelerator_config.dispatch_batches, "without dispatch_batches")

    @classmethod
    def defaults_for(cls, start: str) -> dict[str, Any]:
        """The defaults that this package chooses, for one of `STARTS`."""
        inherited = set(fields(TrainingArguments))
        ours = {entry.name: entry.default for entry in fields(cls) if entry not in inherited}
        ours |= {name: values[STARTS.index(start)] for name, values in cls._defaults.items()} | {"seed": cls.seed}
        return {name: value for name, value in ours.items() if value is not None}

    def use_defaults_for(self, start: str) -> None:
        """Settles the settings that were left at None, unless they have been changed since."""
        for name in self._left_open:
            if getattr(self, name) == self._defaults[name][0]:
                setattr(self, name, self._defaults[name][STARTS.index(start)])
        self._left_open = []

    def _require(self, name: str, holds: object, rule: str) -> None:
        if not holds:
            raise ValueError(f"{name} is {getattr(self, name)!r}, but it must be {rule}.")


@dataclass
class SCSTTrainingArguments(CaptionTrainingArguments):
    """Settings of self-critical training. A batch counts inputs.

    Example:
        >>> SCSTTrainingArguments("scst", reward="cider_d+0.5*bleu_4", temperature=1.0)
    """

    _defaults: ClassVar[dict[str, Any]] = _RL_DEFAULTS

    logging_steps: float = _setting(50, "Steps between log lines.")

    reward: str = _setting(
        "cider_d",
        "cider_d, cider_d_without_end, bleu_4, rouge_l, typed_rouge_l, facts, image_match, module:function, or a "
        "weighted sum.",
    )
    reward_weights: list[float] | None = _setting(None, "In Python, one for each of the trainer's reward_funcs.")
    share_reward: bool = _setting(False, "Inputs of a batch that get the same caption share its reward.")
    num_samples: int = _setting(
        None, "Sampled captions that are trained on, for each input: 1, or 4 for leave-one-out."
    )
    temperature: float = _setting(None, "Divides the logits of the policy. Below 1, samples are nearer to greedy.")
    baseline: str | None = _setting(None, "In place of the greedy caption's reward: leave-one-out or none.")
    kl_weight: float = _setting(0.0, "The penalty for each nat by which captions diverge from the starting model's.")
    supervised_weight: float | None = _setting(
        None, "The share of the supervised loss that stays; by default the model's: 0.005 for MLAIC, otherwise 0."
    )

    def __post_init__(self) -> None:
        split_reward(self.reward)
        self._require("baseline", self.baseline in (None, *NAMED_BASELINES), " or ".join(NAMED_BASELINES))
        among_samples = self.baseline == "leave-one-out"
        if self.num_samples is None:
            self.num_samples = LEAVE_ONE_OUT_SAMPLES if among_samples else 1
        self._require("num_samples", self.num_samples > among_samples, f"{1 + among_samples} or more")
        self._require("kl_weight", self.kl_weight >= 0, "0 or more")
        self._require("supervised_weight", 0 <= (self.supervised_weight or 0) <= 1, "from 0 to 1")
        super().__post_init__()
        self._require("temperature", self.temperature > 0, "above 0")


@dataclass
class RLOOTrainingArguments(SCSTTrainingArguments):
    """Settings of REINFORCE with the leave-one-out baseline.

    Example:
        >>> RLOOTrainingArguments("rloo", num_samples=8)
    """

    def __post_init__(self) -> None:
        self._require("baseline", self.baseline in (None, "leave-one-out"), "left out: use SCST with another")
        self.baseline = "leave-one-out"
        super().__post_init__()


@dataclass
class GPCTrainingArguments(SCSTTrainingArguments):
    """Settings of generalised pairwise comparison: how many captions of each kind a sample is compared with.

    Example:
        >>> GPCTrainingArguments("gpc", m_l=2, m_m=2, m_h=1)
    """

    m_l: int = _setting(2, "Captions drawn from the whole training set, which score low.")
    m_m: int = _setting(2, "Further samples from the model, which score in the middle.")
    m_h: int = _setting(1, "The greedy caption, which scores high: 0 or 1.")

    def __post_init__(self) -> None:
        self._require("baseline", self.baseline is None, "left out: GPC is a baseline, so use SCST with another")
        self._require("m_l", self.m_l >= 0, "0 or more")
        self._require("m_m", self.m_m >= 0, "0 or more")
        self._require("m_h", self.m_h in (0, 1), "0 or 1, since an input has one greedy caption")
        self._require("m_h", self.m_l + self.m_m + self.m_h, "1 when m_l and m_m are 0: GPC needs a comparison")
        super().__post_init__()


def refuse_unsupported(args: TrainingArguments) -> None:
    for name, (accepted, reason) in REFUSED.items():
        if getattr(args, name) not in accepted:
            raise ValueError(f"{name} is {getattr(args, name)!r}, but it must be left out: {reason}.")


def values_of(args: TrainingArguments) -> dict[str, Any]:
    """Plain arguments as keywords for ours. Their defaults count as chosen, as they would for `Trainer`."""
    known = {entry.name for entry in fields(TrainingArguments)}
    for entry in fields(args):
        is_set = entry.default is not MISSING and getattr(args, entry.name) != entry.default
        if entry.name not in {*known, "predict_with_generate"} and is_set:
            raise ValueError(f"The captioning trainers have no use for {entry.name}. Leave it out.")
    return {name: getattr(args, name) for name in known} | {"keep_best_model": args.load_best_model_at_end}
