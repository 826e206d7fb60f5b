# @package _global_
# The paper's experiment at n = 50, with exponents of our own: one student and two teachers.
# u runs from 1 to 1.5. Both thresholds lie below that for one teacher, and above it for the other.
n: 50
strong: {p: 2.6, q: 1.3, r: 0.3}
x: {key: m, range: [50, 340], steps: 8}
y: {key: null}
arms: [weak, student, ceiling]
trials: 400
panels:
  mni_success:
    title: MNI, predicted success
    weak: &accurate_teacher {p: 1.4, q: 1.1, r: 0.2}
  mni_failure:
    title: MNI, predicted failure
    weak: &noisy_teacher {p: 2, q: 1.8, r: 0.2}
  averaging_success:
    title: Averaging, predicted success
    weak: *accurate_teacher
    student: averaging
  averaging_failure:
    title: Averaging, predicted failure
    weak: *noisy_teacher
    student: averaging
