# @package _global_
# A control, which reads true pool labels: the same student under the real teacher, and under one
# that makes as many errors at random.
defaults:
  - override /strong: ridge
  - _self_

pseudolabels: hard

study:
  _target_: w2s_torch.cli.studies.run_random_errors
