# @package _global_
# Accuracy against m: chance, success, chance at m = d, then imitation. Averaging is gradient
# descent stopped after one step. The teacher is MNI throughout.
teacher: mni
y: {key: null}
arms: [student]
theorem: false
panels:
  small:
    title: n = 40, d = 529
    n: 40
    strong: {p: 1.7, q: 0.7, r: 0.2}
    weak: {p: 1.4, q: 1.0, r: 0.2}
    x: {key: m, values: [2, 5, 12, 30, 70, 150, 300, 440, 529, 640, 1000, 3e3, 1e4, 1e5, 1e6]}
    trials: 32
    max_rows: 600
    series:
      teacher: {arms: [weak]}
      mni: {label: MNI}
      ridge: {student: ridge, alpha: 5000, label: "ridge, α = 5,000"}
      averaging: {student: averaging, label: averaging}
  large:
    title: n = 10⁹, d = n²
    strong: {p: 2, q: 0.8, r: 0.2}
    weak: {p: 1.4, q: 1.1, r: 0.2}
    x: {key: u, range: [0, 3], steps: 46}
    series:
      teacher: {arms: [weak]}
      mni: {label: MNI}
      ridge: {student: ridge, alpha: 1e23, label: "ridge, α = 10²³"}
      averaging: {student: averaging, label: averaging}
