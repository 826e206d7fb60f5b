_target_: w2s_torch.sources.builtin.Cifar10
root: null  # null downloads to the cache directory
seed: ${seed}
n: 2000
m: 10000
n_test: 2000
n_validation: null  # labeled rows to hold out from every fit
weak:
  name: null  # random
  size: null
  features: null
  layer: null
  pooling: null
  weights: null
  revision: null
  precision: null
  device: null
strong:
  name: null  # timm/resnet18.a1_in1k, at 128 pixels
  size: null
  features: null
  layer: null
  pooling: null
  weights: null
  revision: null
  precision: null
  device: null
