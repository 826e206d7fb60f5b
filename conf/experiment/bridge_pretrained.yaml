# @package _global_
# One teacher and one pool, and the students of the model in data.strong: a ridge probe and its
# forecast, the LoRA kernel, LoRA, the whole model, and the whole model under method=relabel.
defaults:
  - /learner@study.ntk: ntk_lora
  - /learner@study.lora: finetune_lora
  - /learner@study.full: finetune_full
  - override /data: mnist
  - override /strong: ridge
  - _self_

study:
  _target_: w2s_torch.cli.pretrained_bridge.run_pretrained_bridge
  relabel:
    _target_: w2s_torch.loop.Relabel
    use_clean: select
