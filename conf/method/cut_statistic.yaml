# @package _global_
# Keep the rows whose neighbors have the same pseudolabel (Lang et al., 2022).
defaults:
  - override /strong: ridge

method:
  _target_: w2s_torch.loop.CutStatistic
  keep: 0.5
  per_class: false  # keep that fraction of each pseudolabel
  neighbours: 20
