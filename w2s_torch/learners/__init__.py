"""The Learner interface and its heads."""

lazy from w2s_torch.learners.finetune import FineTune
lazy from w2s_torch.learners.learner import Learner
lazy from w2s_torch.learners.ntk import NTKHead
lazy from w2s_torch.learners.probe import LinearProbe
lazy from w2s_torch.learners.sklearn_classifier import SklearnClassifier
lazy from w2s_torch.models import LoRA, Pretrained
lazy from w2s_torch.models.architectures import CNN, MLP, Architecture, LastBlocks

__all__ = [
    "CNN",
    "MLP",
    "Architecture",
    "FineTune",
    "LastBlocks",
    "Learner",
    "LinearProbe",
    "LoRA",
    "NTKHead",
    "Pretrained",
    "SklearnClassifier",
]
