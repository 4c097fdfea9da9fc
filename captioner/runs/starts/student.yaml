# Over bundled.yaml, where a teacher wrote all the captions.
xe:
  num_train_epochs: 2
decoding: {num_beams: 24, length_penalty: 1.0, consensus_samples: 64}
