"""Every field of `TrainingArguments` is either honoured or refused. A test fails when transformers adds one."""

from dataclasses import MISSING, fields
from typing import Any

from transformers import TrainingArguments

HONOURED = {
    "by Trainer": """
        output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type
        lr_scheduler_kwargs warmup_steps optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon
        optim_target_modules gradient_accumulation_steps max_grad_norm bf16 fp16 tf32 activation_checkpointing
        activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs torch_compile
        torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config use_cache torch_empty_cache_steps
        logging_strategy logging_steps logging_first_step log_on_each_node log_level log_level_replica report_to
        run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay
        eval_on_start save_strategy save_steps save_on_each_node restore_callback_states_from_checkpoint
        full_determinism seed data_seed use_cpu accelerator_config dataloader_drop_last ddp_find_unused_parameters
        ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout debug skip_memory_metrics
        local_rank ignore_data_skip
    """,
    "by our trainers": """
        average_tokens_across_devices label_smoothing_factor auto_find_batch_size per_device_eval_batch_size
        save_only_model save_total_limit enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id
        hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better
        dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context dataloader_in_order resume_from_checkpoint disable_tqdm
    """,
    # Captions leave the device after each batch, and are gathered as objects. A model gets only the columns that it
    # reads. A loss that is not finite stops training, and so is never logged.
    "whatever their value": """
        eval_accumulation_steps eval_use_gather_object remove_unused_columns logging_nan_inf_filter
    """,
    "by the calling script": "do_train do_eval do_predict",
}

_SHARDING = "models are not sharded; use --lora-rank, or accelerate launch for plain data parallelism"
_CAPTIONS = "compute_metrics gets all captions and references at once, as text"
_FULL_EVAL = "validation picks the weights, and so leaves their precision alone; use bf16 or fp16"
# The values that are accepted, and why others are not.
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
