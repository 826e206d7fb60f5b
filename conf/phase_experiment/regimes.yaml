# @package _global_
# The paper's two regime plots, at its exponents. The axis ranges and n are ours. A trial costs
# s³ with s = n^r, so the first row is simulated at an n where s is about 200, and the second
# is predicted.
x: {key: strong.p, range: [1.8, 3.6], steps: 10}
y: {key: u, range: [0.5, 1.8], steps: 10}
arms: [student]
trials: 16
panels:
  first:
    <<: &first {kind: regimes, strong: {q: 0.9, r: 0.8}, weak: {p: 1.4, q: 0.9, r: 0.4}}
    n: 750
  second:
    <<: &second {kind: regimes, strong: {q: 0.9, r: 0.5}, weak: {p: 1.1, q: 0.9, r: 0.2}}
    n: 4e4
  first_large: {<<: *first, n: 1e20, trials: 0}
  second_large: {<<: *second, n: 1e20, trials: 0}
