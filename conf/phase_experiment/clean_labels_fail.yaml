# @package _global_
# τ_weak = -0.2, τ_strong = -0.3, and u = 1.9 lies between u_published = 1.6 and q + r = 2.45.
strong: {p: 3.6, q: 2.25, r: 0.2}
weak: {p: 1.4, q: 1.1, r: 0.2}
u: 1.9
panels:
  accuracy:
    title: Pseudolabels succeed where clean labels fail
    x: {key: n, steps: 12}
    y: {key: null}
    arms: [weak, student, strong_clean]
    trials: 200
  spectrum:
    kind: gram
    title: The pool's spectrum is flat
    series:
      n15: {n: 15, label: n = 15}
      n30: {n: 30, label: n = 30}
      n60: {n: 60, label: n = 60}
      spiked: {n: 15, u: 2.8, label: "n = 15, u > q + r"}
