# The defaults for --model lstm. The trainers' own defaults fill in the rest.
version: 1
model: lstm
backbone: microsoft/resnet-50
batch_size: 64
