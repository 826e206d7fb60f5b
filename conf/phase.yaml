defaults:
  - _self_
  - /command/common
  - logger: csv
  - phase_experiment: null

# The varied settings: u, n, m, strong.p, weak.q and the other exponents, k, t, middle, spread,
# correlation or alpha. Give range=[first,last] with steps, or values=[...], or neither.
x: {key: u, range: null, steps: 25, values: null}
y: {key: weak.q, range: null, steps: 18, values: null}  # y.key=null draws curves

n: 1e9
m: null  # or u, for m = n^u; with neither, u is 1.3
u: null
strong: {p: 3, q: 1.8, r: 0.2}  # n^p features; n^r of them hold n^-q of the variance
weak: {p: 2, q: 1.45, r: 0.15}
labels: binary  # multilabel, multiclass
k: null  # or t, for k = c_k * floor(n^t)
t: null
c_k: 1
correlation: 0.0
spread: 0.0
middle: null
whitened: false
student: mni  # averaging, ridge
teacher: null  # the student's solver, if null
alpha: null  # ridge's penalty
pseudolabels: hard  # logits

arms: [weak, student]  # also ceiling, strong_clean
trials: 64  # for each cell; 0 gives only the prediction
max_rows: 256  # a cell whose sketch is larger is only predicted
n_test: 2000  # rows sampled for exact match and multiclass accuracy
seed: 0

metric: accuracy  # survival, contamination, agreement, exact_match, argmax_accuracy
log: false  # a logarithmic scale for the curves' metric
theorem: true  # draw the thresholds, and where the theorem does not apply or differs from ours
title: ""
panels: null  # NAME: overrides of the settings above; its `series` override them in turn
columns: 2
overwrite: false  # replace files that are not unmodified outputs of this command

hydra:
  job:
    name: w2s-phase
  help:
    app_name: w2s-phase
    template: |
      w2s-phase: phase diagrams and curves of the Gaussian model, simulated and predicted.

      experiment=NAME draws a predefined figure: regimes, small_n, sharpening, thresholds,
      clean_labels_fail, multiclass, whole_curve, imitation, tail.

      Change any setting with KEY=VALUE. With the choices made so far, they are:

      $CONFIG
      -m KEY=A,B,… sweeps. --hydra-help lists Hydra's own flags.
