# For one or two captions of each input. docs/results.md gives what each ingredient adds.
version: 1
model: lstm
objective: xe
learning_rate: 4.0e-3
architecture: {embedding_size: 256, hidden_size: 256, feature_skip: true, feature_scale: 0.1, pool_stages: true}
decoding: {num_beams: 12, length_penalty: 1.0, consensus_samples: 32}
# Consensus is slow, so a stage validates four times.
eval_strategy: steps
eval_steps: 0.25
xe: {eval_on_start: false}
