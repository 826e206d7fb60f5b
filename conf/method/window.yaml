# @package _global_
# Cross-entropy on the rows where the student's confidence is low (EleutherAI).
defaults:
  - override /strong: sgd

method:
  _target_: w2s_torch.loop.WithLoss
  loss:
    _target_: w2s_torch.solvers.Window
    radius: 0.15
