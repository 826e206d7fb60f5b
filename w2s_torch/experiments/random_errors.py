"""`experiment=random_errors`: a real teacher against a control with random errors."""

from typing import Any

from w2s_torch import Learner, Result, W2SData, weak_to_strong
from w2s_torch.loop import Auto, Method, with_random_errors

_RUN_OPTIONS = ("arms", "eval_every", "group", "fit_cache", "tracker")


def compare_random_errors(
    data: W2SData,
    weak: Learner | None,
    strong: Learner | Auto,
    *,
    method: Method | None = None,
    pseudolabels: str = "hard",
    seed: int = 0,
    **options: Any,
) -> dict[str, Result]:
    """Fit the same student under the real teacher, and under one with as many random errors.

    The control is built from true pool labels, so it is not a result of weak supervision.

    Args:
        data: The rows, with every true label.
        weak: The teacher's learner, or None if `data` has a teacher's outputs.
        strong: The student.
        method: The method of both runs.
        pseudolabels: The pseudolabel type of the real run. The control's is `hard`.
        seed: The seed of the control's errors.
        **options: Further arguments of `weak_to_strong`.

    Returns:
        The results `real` and `control`.

    Raises:
        InputError: `data` has no test rows, or a row without a true label.
    """
    real = weak_to_strong(data, weak, strong, method=method, pseudolabels=pseudolabels, **options)
    trainer = {key: value for key, value in options.items() if key not in _RUN_OPTIONS}
    control_data = with_random_errors(data, real.teacher, seed, **trainer)
    control = weak_to_strong(
        control_data, strong=strong, method=method, pseudolabels="hard", **options
    )
    return {"real": real, "control": control}
