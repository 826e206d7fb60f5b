# @package _global_
# The search of `auto`, on the tangent kernel of a pretrained model's LoRA adapters and head.
defaults:
  - override /strong: ntk_lora

method:
  _target_: w2s_torch.loop.KernelAuto
  use_clean: select  # select, train or none, as for strong=auto
