# @package _global_
# Give every pseudolabel the same total weight.
defaults:
  - override /strong: ridge

method:
  _target_: w2s_torch.loop.Balanced
