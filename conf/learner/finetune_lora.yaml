# Trains LoRA adapters on the pretrained model in data.weak or data.strong, and a new head.
defaults:
  - finetune_full
  - _self_

module:
  lora:
    _target_: w2s_torch.learners.LoRA
    rank: 8
    alpha: null  # 2 * rank
    targets: null  # module names, such as [q_proj,v_proj]; null adapts every linear layer
