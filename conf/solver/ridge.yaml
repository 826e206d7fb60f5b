_target_: w2s_torch.solvers.Ridge
alpha: null  # a penalty, a list to choose from, or null for leave-one-out on a default grid
standardize: null  # null standardizes columns of mixed scales if alpha is null
