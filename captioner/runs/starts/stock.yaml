# For a model of transformers. The number of steps, the folds and RL are as in vlm.yaml, but the rates are its own.
model: stock
trained_folds: 2
batch_size: 8
xe:
  fewest_steps: 90
  most_epochs: 12
  warmup_steps: 0.1
  eval_strategy: steps
  eval_steps: 0.333
rl:
  reward: cider_d+typed_rouge_l
  share_reward: true
  fewest_steps: 30
  most_epochs: 4
  warmup_steps: 0.1
