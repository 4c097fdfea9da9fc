# For training on from the bundled model.
objective: xe
keep_style: true
xe:
  learning_rate: 1.0e-3
  batch_size: 16
  # The rate peaks late, so that the first validation sees a model that has barely moved.
  warmup_steps: 0.5
  eval_strategy: steps
  eval_steps: 0.25
