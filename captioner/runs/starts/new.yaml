# For pictures and clips that the bundled model does not suit.
objective: xe
likely_words: true
keep_style: true
backbone: google/siglip2-base-patch16-224
learning_rate: 3.0e-3
architecture: {embedding_size: 256, hidden_size: 256, feature_skip: true, feature_scale: 0.2, feature_dropout: 0.3}
decoding: {num_beams: 12, length_penalty: 1.0, consensus_samples: 32}
eval_strategy: steps
eval_steps: 0.25
