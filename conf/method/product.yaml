# @package _global_
# The product loss (Burns et al., 2023).
defaults:
  - override /strong: sgd

method:
  _target_: w2s_torch.loop.WithLoss
  loss:
    _target_: w2s_torch.solvers.Product
