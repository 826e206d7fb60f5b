# @package _global_
# The subset ensemble, with the paper's procedure: MNI twice, hard pseudolabels, no bias.
defaults:
  - override /weak: mni
  - override /strong: mni

pseudolabels: hard
bias: false

data:
  _target_: w2s_torch.sources.gaussian.Gaussian
  seed: ${seed}
  n: 50
  m: null  # or u, for m = n^u; with neither, u is 1.3
  u: null
  n_test: null  # linear learners are scored exactly; others on 2,000 rows
  strong: {p: 2, q: 0.6, r: 0.6}  # n^p features; n^r of them hold n^-q of the variance
  weak: {p: 1.4, q: 0.9, r: 0.5}
  labels: binary  # multilabel, multiclass
  k: null  # or t, for k = c_k * floor(n^t)
  t: null
  c_k: 1
  correlation: 0.0  # between any two label directions
  spread: 0.0  # the fraction of a label direction outside the favored features
  middle: null  # tri-level: the student's eigenvalue n^middle for the teacher's unfavored features
  whitened: false  # the teacher's weights act on the unscaled coordinates
