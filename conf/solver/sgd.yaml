_target_: w2s_torch.solvers.GradientDescent
loss:
  _target_: w2s_torch.solvers.CrossEntropy
optimizer: sgd  # or adam, adamw
lr: null  # estimated for sgd; 0.001 for adam (0.03 on standardized columns); a pretrained model's default
momentum: 0.9
epochs: 20
batch_size: 128
schedule: cosine  # or linear, constant
warmup: 0.0
weight_decay: 0.0
holdout: 0.0  # the fraction of rows held out for early stopping
patience: 3
centre: true
seed: ${seed}
standardize: null  # null standardizes columns of mixed scales if lr is null
head_lr: null  # the rate of a finetuned network's last layer; null follows lr
gradient_clip_norm: null
