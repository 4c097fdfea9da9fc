"""What a user of `Trainer` expects."""

import dataclasses

import pytest
import torch
from transformers import Seq2SeqTrainingArguments, TrainingArguments

from dataset_scripts import load_captions
from trainers import CaptionTrainer, CaptionTrainingArguments, GPCTrainer, GPCTrainingArguments
from trainers.arguments import REFUSED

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


def test_every_training_argument_is_either_honoured_or_refused():
    listed = [*" ".join(HONOURED.values()).split(), *REFUSED]
    assert sorted(listed) == sorted(entry.name for entry in dataclasses.fields(TrainingArguments))


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_argument_is_named(name, tmp_path):
    with pytest.raises(ValueError, match=f"^{name} is 'anything', but it must be left out: "):
        CaptionTrainingArguments(str(tmp_path), **{name: "anything"})


@pytest.mark.parametrize("trainer_class", [CaptionTrainer, GPCTrainer])
def test_plain_arguments_train_as_ours_with_the_same_values(trainer_class, tiny_model_folder, shapes, tmp_path):
    given = {"output_dir": str(tmp_path), "max_steps": 2, "save_strategy": "no", "learning_rate": 0.01}
    theirs = {"per_device_train_batch_size": 8, "weight_decay": 0, "label_smoothing_factor": 0, "max_grad_norm": 1}
    weights = []
    for args in (TrainingArguments(**given), trainer_class.arguments_class(**given, **theirs, warmup_steps=0)):
        trainer = trainer_class(tiny_model_folder, args, train_dataset=shapes["train"])
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_plain_arguments_are_refused_like_ours(tiny_model_folder, tmp_path):
    with pytest.raises(ValueError, match="batch_eval_metrics"):
        CaptionTrainer(tiny_model_folder, TrainingArguments(str(tmp_path), batch_eval_metrics=True))
    with pytest.raises(ValueError, match="no use for generation_num_beams"):
        CaptionTrainer(tiny_model_folder, Seq2SeqTrainingArguments(str(tmp_path), generation_num_beams=4))


def test_a_search_trains_a_new_model_for_each_trial_and_seeks_the_highest_score(make_model, shapes, tmp_path):
    from optuna.samplers import GridSampler

    rates = [0.0, 0.03]
    trainer = CaptionTrainer(
        model_init=lambda: make_model("lstm", shapes["train"]["captions"], dropout=0.0, feature_dropout=0.0),
        args=CaptionTrainingArguments(str(tmp_path), max_steps=40, eval_strategy="steps", eval_steps=40),
        train_dataset=shapes["train"],
        eval_dataset=shapes["validation"],
    )
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", rates)},
        n_trials=2,
        sampler=GridSampler({"learning_rate": rates}),
    )
    assert best.hyperparameters == {"learning_rate": 0.03}
    assert len(list(tmp_path.glob("run-*/checkpoint-40"))) == 2
    trainer.args.learning_rate = 0.03
    trainer.train()
    (stage,) = trainer.record["stages"]
    assert stage["objective"] == "xe" and stage["validation"]["metrics"]["cider_d"] == best.objective


def test_a_search_can_vary_the_baseline(tiny_model_folder, shapes, tmp_path):
    args = GPCTrainingArguments(str(tmp_path), max_steps=1, save_strategy="no")
    splits = {"train_dataset": shapes["train"], "eval_dataset": shapes["test"]}
    trainer = GPCTrainer(model_init=lambda: tiny_model_folder, args=args, **splits)
    trainer.hyperparameter_search(lambda trial: {"m_l": trial.suggest_int("m_l", 7, 7)}, n_trials=1)
    assert trainer.baseline.corpus == 7


@pytest.mark.parametrize(("metric", "deciding"), [("cider_d", "validation"), ("eval_test_rouge_l", "test")])
def test_one_of_several_validation_sets_picks_the_model(make_trainer, tiny_model_folder, shapes, metric, deciding):
    sets = {name: shapes[name] for name in ("validation", "test")}
    trainer = make_trainer("xe", tiny_model_folder, shapes["train"], sets, max_steps=1, metric_for_best_model=metric)
    trainer.train()
    assert trainer.record["stages"][-1]["validation"]["inputs"] == len(shapes[deciding])
    together = trainer.evaluate()
    for name, rows in sets.items():
        assert together[f"eval_{name}_cider_d"] == trainer.evaluate(rows)["eval_cider_d"]


def test_a_transform_is_refused_and_not_run_once(make_trainer, tiny_model_folder, shapes):
    augmented = shapes["train"].with_transform(lambda batch: batch)
    for use in (lambda: make_trainer("xe", tiny_model_folder, augmented), lambda: load_captions(augmented)):
        with pytest.raises(ValueError, match="with_transform"):
            use()
