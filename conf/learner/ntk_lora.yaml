# A linear model on the gradients of the pretrained model in data.weak or data.strong, in its LoRA
# adapters and head.
defaults:
  - /solver@solver: ridge
  - _self_

_target_: w2s_torch.NTKHead
module:
  _target_: w2s_torch.learners.Pretrained
  gradient_checkpointing: false  # recompute activations in the backward pass, to save memory
  lora:
    _target_: w2s_torch.learners.LoRA
    rank: 8
    targets: null  # module names, such as [q_proj,v_proj]; null adapts every linear layer
bias: null  # an unpenalized intercept; null fits one
budget_gb: null  # memory for per-example gradients; null is a quarter of the available memory
