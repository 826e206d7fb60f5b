# @package _global_
# The model ladder, under the protocol of EleutherAI/w2s.
defaults:
  - burns
  - override /strong: finetune_eleutherai
  - _self_

ceiling_split: pool

study:
  models: [Qwen/Qwen1.5-0.5B, meta-llama/Meta-Llama-3-8B]
