# @package _global_
# Keep the rows with the highest teacher confidence.
defaults:
  - override /strong: ridge

method:
  _target_: w2s_torch.loop.MostConfident
  keep: 0.5
  per_class: false  # keep that fraction of each pseudolabel
