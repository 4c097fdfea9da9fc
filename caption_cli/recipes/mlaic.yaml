# The defaults for --model mlaic: the paper's sizes, loss weights and beam. Its XE learning rate, in mlaic-coco, is too
# slow for the few hundred steps that a small data set gives.
version: 1
model: mlaic
backbone: microsoft/resnet-50
learning_rate: 2.0e-3
rl_learning_rate: 5.0e-5
xe:
  batch_size: 10
  captions_per_example: 5
rl:
  batch_size: 32
