# @package _global_
# One teacher and one pool of MNIST, three students on ResNet-18: a probe of its features, its last
# block linearized, and that block finetuned.
defaults:
  - /learner@study.ntk: ntk
  - /learner@study.finetune: finetune
  - override /network@study.ntk.module: resnet18
  - override /data: mnist
  - override /strong: ridge
  - _self_

data:
  m: 2000

study:
  _target_: w2s_torch.cli.studies.run_bridge
  finetune:
    module: ${study.ntk.module}
