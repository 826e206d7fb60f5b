_target_: w2s_torch.solvers.Logistic
C: null  # an inverse penalty, a list to choose from, or null for a cross-validated path
folds: 5
tolerance: null  # relative to the objective; null is 1e-12 on small problems and 5e-8 on large ones
standardize: null  # null standardizes columns of mixed scales if C is null
