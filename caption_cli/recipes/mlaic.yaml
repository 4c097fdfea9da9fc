# The defaults for --model mlaic: the paper's sizes, loss weights, learning rates and beam.
version: 1
model: mlaic
backbone: microsoft/resnet-50
learning_rate: 5.0e-4
rl_learning_rate: 5.0e-5
xe:
  batch_size: 10
  captions_per_example: 5
rl:
  batch_size: 32
