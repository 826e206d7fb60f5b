# @package _global_
# A run for few true labels and no test split. Its student uses all the clean rows, and
# cross-validation over those rows estimates the accuracy.
data:
  n_test: 0

study:
  _target_: w2s_torch.cli.cross_validation.run_cross_validation
  folds: 5
