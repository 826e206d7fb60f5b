# @package _global_
# Bootstrapping: each student labels the pool for a stronger one.
defaults:
  - override /strong: ridge

method:
  _target_: w2s_torch.loop.Chain
  links: null  # a list of learners, or null for two ridge probes
