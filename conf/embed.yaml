defaults:
  - /command/common
  - weak: null  # data=gaussian overrides these two groups, so they must exist
  - strong: null
  - data: digits
  - _self_

seed: 0
output: embeddings.npz  # or .safetensors, .pt, .parquet, or a directory for .npy files
overwrite: false  # replace files that are not unmodified outputs of this command

hydra:
  run:
    dir: .
  job:
    name: w2s-embed
  help:
    app_name: w2s-embed
    template: |
      w2s-embed: encode a data set into an embeddings file, which `w2s data=file` reads.

      Choose data=digits, mnist, fashion_mnist, cifar10, image_folder, text or sciq.
      Change any setting with KEY=VALUE. With the choices made so far, they are:

      $CONFIG
