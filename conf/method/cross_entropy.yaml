# @package _global_
# Soft cross-entropy.
defaults:
  - override /strong: sgd

method:
  _target_: w2s_torch.loop.WithLoss
  loss:
    _target_: w2s_torch.solvers.CrossEntropy
