# @package _global_
# One fit to all the pseudolabels.
defaults:
  - override /strong: ridge

method:
  _target_: w2s_torch.loop.Plain
