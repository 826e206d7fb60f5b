"""Weak-to-strong generalization, from the Gaussian model to finetuning."""

lazy from w2s_torch.data.choices import Choices
lazy from w2s_torch.data.module import W2SData
lazy from w2s_torch.inference.student import load_student
lazy from w2s_torch.learners.finetune import FineTune
lazy from w2s_torch.learners.learner import Learner
lazy from w2s_torch.learners.ntk import NTKHead
lazy from w2s_torch.learners.probe import LinearProbe
lazy from w2s_torch.loop.cross_validation import cross_validate_student
lazy from w2s_torch.loop.methods.auto.method import Auto
lazy from w2s_torch.loop.result import Result
lazy from w2s_torch.loop.run import weak_to_strong
lazy from w2s_torch.loop.stages import (
    evaluate,
    fit_reference,
    fit_student,
    fit_teacher,
    generate_pseudolabels,
)
lazy from w2s_torch.utils.errors import InputError

__all__ = [
    "Auto",
    "Choices",
    "FineTune",
    "InputError",
    "Learner",
    "LinearProbe",
    "NTKHead",
    "Result",
    "W2SData",
    "cross_validate_student",
    "evaluate",
    "fit_reference",
    "fit_student",
    "fit_teacher",
    "generate_pseudolabels",
    "load_student",
    "weak_to_strong",
]
