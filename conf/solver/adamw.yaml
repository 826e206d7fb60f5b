# The default solver of a pretrained model.
defaults:
  - sgd
  - _self_

optimizer: adamw
epochs: 3
batch_size: 32
warmup: 0.1
gradient_clip_norm: 1.0
