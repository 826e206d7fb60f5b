# @package _global_
# The distance between a trained MLP and its identically trained linearization, by width.
defaults:
  - override /strong: finetune
  - override /data: digits
  - _self_

data:
  n: 200
  strong:
    name: pixels

strong:
  module:
    depth: 1
  solver:
    loss:
      _target_: w2s_torch.solvers.Squared
    optimizer: sgd
    epochs: 100
    batch_size: null
    schedule: constant

study:
  _target_: w2s_torch.cli.studies.run_width
  widths: [16, 64, 256, 1024, 4096]
  trials: 3
