# @package _global_
# A ridge student's accuracy against m and the penalty, measured and predicted. Also takes strong=ntk.
defaults:
  - override /strong: ridge
  - _self_

pseudolabels: hard

study:
  _target_: w2s_torch.cli.studies.run_real_theory
  sizes: null  # values of m; null is nine, from 20 to a third of the pool
  penalties: [0, 0.001, 0.01, 0.1, 1, 3, 10]  # times the features' total variance; 0 is MNI
  trials: 10
