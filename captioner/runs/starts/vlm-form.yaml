# On top of vlm.yaml, for captions that follow a form. Those must be learnt to the letter, where prose would overfit.
xe:
  learning_rate: 2.0e-3
  num_train_epochs: 3
  fewest_steps: 60
  most_epochs: 12
  eval_steps: 0.5
