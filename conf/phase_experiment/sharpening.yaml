# @package _global_
# One phase diagram at four sizes.
panels:
  n50: {n: 50, title: n = 50}
  n1e3: {n: 1e3, title: n = 10³}
  n1e5: {n: 1e5, title: n = 10⁵}
  n1e9: {n: 1e9, title: n = 10⁹}
