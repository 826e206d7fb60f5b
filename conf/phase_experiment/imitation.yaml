# @package _global_
# The tri-level ensemble, and labels that are not one-sparse.
strong: {p: 3, q: 1.2, r: 0.3}
weak: {p: 1.3, q: 1.0, r: 0.25}
x: {range: [0.2, 2.6], steps: 25}
y: {key: null}
arms: [student]
theorem: false
panels:
  tri_level:
    title: Tri-level, n = 50
    <<: &small {n: 50, trials: 100}
    series: &with_teacher
      teacher: {arms: [weak]}
      middle_0: &low {middle: 0, label: middle = 0}
      middle_6: &mid {middle: 0.6, label: middle = 0.6}
      middle_12: &high {middle: 1.2, label: middle = 1.2}
  tri_level_agreement:
    title: Agreement with the teacher, n = 50
    <<: *small
    metric: agreement
    series: {middle_0: *low, middle_6: *mid, middle_12: *high}
  tri_level_large:
    title: Tri-level, n = 10⁹ (predicted)
    n: 1e9
    trials: 0
    x: {steps: 121}
    series: *with_teacher
  not_sparse:
    title: Labels that are not one-sparse, n = 10⁷
    n: 1e7
    series:
      spread_0: {spread: 0, label: spread = 0}
      spread_1: {spread: 0.1, label: spread = 0.1}
      spread_5: {spread: 0.5, label: spread = 0.5}
