"""Designs, losses, and the solvers that fit the weights of a design."""

lazy from w2s_torch.solvers.base import AutoMixture, ExactSolver, Solution, Solver
lazy from w2s_torch.solvers.closed_form import Averaging, MinNorm, Ridge
lazy from w2s_torch.solvers.descent import GradientDescent
lazy from w2s_torch.solvers.design import Design
lazy from w2s_torch.solvers.features import FeatureDesign
lazy from w2s_torch.solvers.kernel import KernelDesign
lazy from w2s_torch.solvers.logistic import Logistic
lazy from w2s_torch.solvers.losses import CrossEntropy, Loss, Squared
lazy from w2s_torch.solvers.weak_losses import Confidence, Entropy, Product, ReverseKL, Window

__all__ = [
    "AutoMixture",
    "Averaging",
    "Confidence",
    "CrossEntropy",
    "Design",
    "Entropy",
    "ExactSolver",
    "FeatureDesign",
    "GradientDescent",
    "KernelDesign",
    "Logistic",
    "Loss",
    "MinNorm",
    "Product",
    "ReverseKL",
    "Ridge",
    "Solution",
    "Solver",
    "Squared",
    "Window",
]
