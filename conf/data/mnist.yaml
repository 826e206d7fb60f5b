_target_: w2s_torch.sources.builtin.Mnist
root: null  # null downloads to the cache directory
seed: ${seed}
n: 200
m: 10000
n_test: 2000
n_validation: null  # labeled rows to hold out from every fit
weak:
  name: null  # pooled, 7 x 7
  size: null
  features: null
  layer: null
  pooling: null
  weights: null
  revision: null
  precision: null
  device: null
strong:
  name: null  # timm/resnet18.a1_in1k, at 96 pixels; `random` needs no download
  size: null
  features: null
  layer: null
  pooling: null
  weights: null
  revision: null
  precision: null
  device: null
