# @package _global_
# Finetune on the labels of `auto`, and then fit `auto` on the adapted features.
defaults:
  - override /strong: finetune_full

method:
  _target_: w2s_torch.loop.Relabel
  use_clean: select  # select, train or none, as for strong=auto
  keep: 0.6  # the most confident fraction of each class, on which the model is finetuned
  loss:
    _target_: w2s_torch.solvers.CrossEntropy
