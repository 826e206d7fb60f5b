# @package _global_
# The lower tail of the maximum of N Gaussians with correlation rho.
panels:
  probability:
    kind: tail
    title: The lower tail of the maximum
    series: &cases
      half: {rho: 0.5, delta: 0, label: "ρ = 0.5, δ = 0"}
      half_high: {rho: 0.5, delta: 0.5, label: "ρ = 0.5, δ = 0.5"}
      strong: {rho: 0.7, delta: 0, label: "ρ = 0.7, δ = 0"}
      weak: {rho: 0.25, delta: 0.5, label: "ρ = 0.25, δ = 0.5"}
  ratio:
    kind: tail_ratio
    title: The ratio tends to a constant
    series: *cases
