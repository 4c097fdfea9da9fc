# On top of vlm.yaml, for captions with names or numbers. After a third of the steps, a model has their style and
# muddles their parts, and a fold has too few inputs to show that.
xe:
  eval_steps: 0.666
