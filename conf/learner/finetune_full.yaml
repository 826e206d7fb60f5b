# Trains every weight of the pretrained model in data.weak or data.strong, and a new head.
defaults:
  - /solver@solver: adamw
  - _self_

_target_: w2s_torch.FineTune
module:
  _target_: w2s_torch.learners.Pretrained
  dropout: false  # apply the model's dropout while training
  gradient_checkpointing: false  # recompute activations in the backward pass, to save memory
