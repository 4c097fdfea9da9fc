# Zhao et al. (2018) on MSCOCO. The paper gives no batch size, epochs, cut-off or regularisation, and no learning rate
# of the CNN's own: those are our choices. 448 pixels give its 14 x 14 grid.
version: 1
model: mlaic
objective: scst
backbone: microsoft/resnet-101
train_backbone: true
image_size: 448
learning_rate: 5.0e-4
backbone_learning_rate: 1.0e-5
rl_learning_rate: 5.0e-5
lr_scheduler_type: constant
warmup_steps: 0
weight_decay: 0.0
label_smoothing_factor: 0.0
temperature: 1.0
xe_epochs: 20
rl_epochs: 20
min_count: 5
uncaptioned: 0
object_synonyms: 0
xe: {batch_size: 16, captions_per_example: 5}
rl: {batch_size: 16}
architecture:
  embedding_size: 512
  hidden_size: 512
  attention_lstm_size: 1000
  attention_size: 512
  shared_embedding: false
  shared_layer: false
  feature_scale: 1.0
  feature_skip: false
  skip_gate: false
  repeat_bias: false
  feature_dropout: 0.0
  embedding_dropout: 0.0
  dropout: 0.5
decoding: {num_beams: 5, length_penalty: 0.0, no_repeat_ngram_size: 0}
