# For SmolVLM, and for training on from a model that came from it.
objective: xe
likely_words: true
folds: null  # Few inputs cross-validate.
trained_folds: 2  # Each takes minutes.
per_device_eval_batch_size: 32
xe:
  learning_rate: 1.2e-3
  batch_size: 8
  num_train_epochs: 2
  # Prose does best after a third of these steps, and captions that are more alike later. Validation decides.
  fewest_steps: 90
  most_epochs: 12
  warmup_steps: 0.1
  eval_strategy: steps
  eval_steps: 0.333
rl:
  reward: cider_d+typed_rouge_l
  share_reward: true
  learning_rate: 2.0e-4
  temperature: 0.7
  batch_size: 8
  num_train_epochs: 1
  fewest_steps: 30
  most_epochs: 4
  warmup_steps: 0.1
