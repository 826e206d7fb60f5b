defaults:
  - /network@module: mlp
  - /solver@solver: sgd
  - _self_

_target_: w2s_torch.FineTune
solver:
  optimizer: adam
  epochs: 10
  batch_size: 32
