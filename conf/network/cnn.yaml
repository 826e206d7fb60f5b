_target_: w2s_torch.learners.CNN
channels: 32
width: 128
seed: ${seed}
