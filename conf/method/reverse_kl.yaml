# @package _global_
# KL(student ‖ teacher) (Mulgund & Pabbaraju, 2025).
defaults:
  - override /strong: sgd

method:
  _target_: w2s_torch.loop.WithLoss
  loss:
    _target_: w2s_torch.solvers.ReverseKL
