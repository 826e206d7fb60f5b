# @package _global_
# The auxiliary confidence loss (Burns et al., 2023).
defaults:
  - override /strong: sgd

method:
  _target_: w2s_torch.loop.WithLoss
  loss:
    _target_: w2s_torch.solvers.Confidence
    weight: 0.5
    warmup: 0.1  # a fraction of training
