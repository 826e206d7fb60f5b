# @package _global_
# Multilabel supervision, scored on the multiclass problem; and the error against k in failure.
labels: multilabel
metric: argmax_accuracy
y: {key: null}
theorem: false
panels:
  supervision:
    title: Weak multilabels beat clean one-hot labels
    strong: {p: 2.4, q: 1.1, r: 0.5}
    weak: {p: 1.3, q: 0.7, r: 0.5}
    u: 1.5
    t: 0.4
    x: {key: n, range: [100, 25600], steps: 5}
    trials: 32
    max_rows: 400
    series:
      teacher: {arms: [weak]}
      multilabels: {arms: [student], label: hard multilabels}
      logits: {arms: [student], pseudolabels: logits, label: logits}
      one_hot: {arms: [strong_clean], labels: multiclass, label: one-hot}
  failure:
    title: In failure, at n = 10⁴
    n: 1e4
    strong: {p: 2.2, q: 1.35, r: 0.3}
    weak: {p: 1.4, q: 1.1, r: 0.3}
    u: 1.2
    x: {key: k, range: [2, 10], steps: 9}
    n_test: 20000
    log: true
    series:
      one_hot: {arms: [strong_clean], labels: multiclass, label: multiclass}
      exact_match: {arms: [student], metric: exact_match, label: exact match}
