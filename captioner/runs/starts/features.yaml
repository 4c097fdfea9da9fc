# For stored features. Their dropout is the model's default, which depends on their width.
objective: xe
likely_words: true
keep_style: true
learning_rate: 3.0e-3
architecture: {embedding_size: 256, hidden_size: 256, feature_skip: true, feature_scale: 0.2}
decoding: {num_beams: 12, length_penalty: 1.0, consensus_samples: 32}
eval_strategy: steps
eval_steps: 0.25
