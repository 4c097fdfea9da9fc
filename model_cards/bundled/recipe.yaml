# What the bundled model was trained with.
version: 1
backbone: google/siglip2-base-patch16-224
objective: xe
min_count: 8
architecture:
  embedding_size: 384
  hidden_size: 384
  feature_skip: true
  feature_scale: 0.2
  feature_dropout: 0.0
  embedding_dropout: 0.1
  dropout: 0.1
decoding: {num_beams: 12, length_penalty: 1.0, consensus_samples: 32, no_repeat_ngram_size: 4}
eval_strategy: steps
eval_on_start: false
text: {num_train_epochs: 4, learning_rate: 3.0e-3, batch_size: 128, eval_steps: 0.125, keep_best_model: false}
xe: {num_train_epochs: 1, learning_rate: 2.0e-4, batch_size: 64, eval_steps: 0.5}
