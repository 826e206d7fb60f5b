_target_: w2s_torch.solvers.Averaging
