# For training on from the bundled model, or from one that came from it.
objective: xe
likely_words: true
keep_style: true
folds: null  # Few inputs cross-validate.
xe:
  learning_rate: 1.0e-3
  batch_size: 16
  num_train_epochs: 4
  fewest_steps: 160
  most_epochs: 40
  # The rate peaks late, so that the first validation sees a model that has barely moved.
  warmup_steps: 0.5
  eval_strategy: steps
  eval_steps: 0.25
rl:
  reward: cider_d+typed_rouge_l
  share_reward: true
  learning_rate: 1.0e-4
  temperature: 0.7
  batch_size: 32
  num_train_epochs: 1
  fewest_steps: 150
  most_epochs: 10
  eval_strategy: steps
  eval_steps: 0.5
