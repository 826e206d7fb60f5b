_target_: w2s_torch.sources.builtin.Digits
seed: ${seed}
n: 100
m: null
n_test: 600
n_validation: null  # labeled rows to hold out from every fit
weak:
  name: null  # pooled, 4 x 4
  size: null
  features: null
  layer: null
  pooling: null
  weights: null
  revision: null
  precision: null
  device: null
strong:
  name: null  # random, 576 features
  size: null
  features: null
  layer: null
  pooling: null
  weights: null
  revision: null
  precision: null
  device: null
