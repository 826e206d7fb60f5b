# @package _global_
# Cross-entropy mixed with the student's own entropy (EleutherAI).
defaults:
  - override /strong: sgd

method:
  _target_: w2s_torch.loop.WithLoss
  loss:
    _target_: w2s_torch.solvers.Entropy
    weight: 0.5
