_target_: w2s_torch.learners.MLP
width: 512
depth: 2  # hidden layers
seed: ${seed}
