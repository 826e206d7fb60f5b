defaults:
  - _self_
  - /command/common
  - /command/sweep
  - weak: logistic
  - strong: auto
  - method: null
  - logger: csv
  - data: digits
  - launcher: null
  - experiment: null

seed: 0
method: null  # setting one also changes the default student, from auto to ridge or sgd
pseudolabels: soft  # hard, soft or logits
bias: true  # whether linear probes fit one
arms: null  # such as [weak,student,ceiling], to skip a reference; null fits all
ceiling_split: pool  # the rows whose true labels the ceiling is fitted on: pool or clean
pool_holdout: null  # the fraction of the pool held out for the objective; 0.1 under a tuning sweeper
eval_every: null  # add test accuracy and teacher agreement to the curves every K optimizer steps
save_probs: false  # add probabilities to predictions.parquet
overwrite: false  # replace files that are not unmodified outputs of this command
trainer:  # any setting of Lightning's Trainer; callbacks and logger take _target_
  accelerator: auto
  devices: 1  # processes on each node
  num_nodes: 1
study: null  # the function of a named experiment and its arguments, or the models of a ladder

hydra:
  job:
    name: w2s
  help:
    app_name: w2s
    header: "w2s: fit a weak teacher, pseudolabel a pool, and fit a strong student on it."
