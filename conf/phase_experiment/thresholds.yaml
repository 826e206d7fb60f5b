# @package _global_
# Curves for different n cross at the threshold: u_derived = 1.2, or with a whitened teacher,
# u_published = 1.6.
x: {range: [0.8, 2.2], steps: 15}
y: {key: null}
arms: [student]
trials: 200
panels:
  subset:
    title: The subset ensemble
    series: &sizes
      n1e3: {n: 1e3, label: n = 10³}
      n1e5: {n: 1e5, label: n = 10⁵}
      n1e7: {n: 1e7, label: n = 10⁷}
      n1e9: {n: 1e9, label: n = 10⁹}
  whitened:
    title: With a whitened teacher
    whitened: true
    series: *sizes
