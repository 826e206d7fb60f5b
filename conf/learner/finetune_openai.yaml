# Trains every weight, with the settings of openai/weak-to-strong.
defaults:
  - finetune_full
  - _self_

solver:
  optimizer: adam
  lr:  # a number, or rates by model name
    default: 5.0e-5
    gpt2-large: 1.0e-5
    gpt2-xl: 1.0e-5
    Qwen-1_8B: 1.0e-5
    Qwen-7B: 1.0e-5
    Qwen-14B: 1.0e-5
    Qwen-72B: 1.0e-5
  head_lr: ${w2s.double_rate:${.lr}}  # under Adam, one output at 2·lr equals their two at lr
  epochs: 2
  warmup: 0.0
  gradient_clip_norm: null
