defaults:
  - /network@module: mlp
  - /solver@solver: ridge
  - _self_

_target_: w2s_torch.NTKHead
kernel: null  # traced, summed or full; null is full for sgd, and otherwise a one-output network's
form: null  # dual or primal; null is primal for sgd, and otherwise dual
bias: null  # an unpenalized intercept; null fits one, except under sgd
offset: false  # keep the network's initial output in the scores
projection: null  # a number of random features, to approximate the kernel
budget_gb: null  # memory for per-example gradients; null is a quarter of the machine's
save_rows: false  # true stores the training rows and dual coefficients in place of primal weights
