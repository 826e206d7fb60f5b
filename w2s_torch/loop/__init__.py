"""The stages of a weak-to-strong run, and the methods that fit a student on pseudolabels."""

lazy from w2s_torch.loop.control import with_random_errors
lazy from w2s_torch.loop.cross_validation import cross_validate_student
lazy from w2s_torch.loop.label_model import LabelModel
lazy from w2s_torch.loop.method import Method, MethodInput, MethodOutput, Plain
lazy from w2s_torch.loop.methods.auto.method import Auto
lazy from w2s_torch.loop.methods.filters import Balanced, CutStatistic, MostConfident
lazy from w2s_torch.loop.methods.kernel_auto import KernelAuto
lazy from w2s_torch.loop.methods.losses import WithLoss
lazy from w2s_torch.loop.methods.relabel import Relabel
lazy from w2s_torch.loop.methods.relabeling import Chain, SelfTraining
lazy from w2s_torch.loop.result import Result
lazy from w2s_torch.loop.run import weak_to_strong
lazy from w2s_torch.loop.runner import FitRunner
lazy from w2s_torch.loop.several_teachers import FittedTeachers, fit_teachers
lazy from w2s_torch.loop.stages import (
    FittedArm,
    FittedStudent,
    evaluate,
    fit_reference,
    fit_student,
    fit_teacher,
    generate_pseudolabels,
)

__all__ = [
    "Auto",
    "Balanced",
    "Chain",
    "CutStatistic",
    "FitRunner",
    "FittedArm",
    "FittedStudent",
    "FittedTeachers",
    "KernelAuto",
    "LabelModel",
    "Method",
    "MethodInput",
    "MethodOutput",
    "MostConfident",
    "Plain",
    "Relabel",
    "Result",
    "SelfTraining",
    "WithLoss",
    "cross_validate_student",
    "evaluate",
    "fit_reference",
    "fit_student",
    "fit_teacher",
    "fit_teachers",
    "generate_pseudolabels",
    "weak_to_strong",
    "with_random_errors",
]
