# Trains LoRA adapters, with the settings of EleutherAI/w2s.
defaults:
  - finetune_lora
  - _self_

module:
  lora:
    alpha: 8

solver:
  lr:  # a number, or rates by model name
    default: 5.0e-4
    Meta-Llama-3-8B: 8.0e-5
    Mistral-7B-v0.1: 8.0e-5
    gemma-7b: 8.0e-5
  head_lr: ${w2s.double_rate:${.lr}}  # under Adam, one output at 2·lr equals their two at lr
  warmup: 0.08  # 40 updates on half of SciQ
  weight_decay: 0.1
  holdout: 0.1  # the epoch with the least loss on these rows is kept
