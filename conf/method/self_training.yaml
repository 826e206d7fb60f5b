# @package _global_
# Refit the student on its own labels.
defaults:
  - override /strong: ridge

method:
  _target_: w2s_torch.loop.SelfTraining
  rounds: 3
  keep_shares: true  # match the teacher's class prior in every round
