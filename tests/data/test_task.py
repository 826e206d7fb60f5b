"""Task types, stored tasks, and the parsing of the labels passed to `fit`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

from w2s_torch import InputError
from w2s_torch.data.task import Task, parse_targets
from w2s_torch.data.task_type import TaskType

TASKS = [Task(("no", "yes")), Task((3, 5, 7)), Task(("a", "b", "c"), multilabel=True)]
each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.type.name)


def draw_logits(task):
    return torch.randn(40, task.outputs, generator=torch.Generator().manual_seed(0)).double()


@pytest.mark.parametrize(
    ("classes", "multilabel", "expected"),
    [
        ([0, 1], False, TaskType.BINARY),
        ([0, 1, 2], False, TaskType.MULTICLASS),
        ([0, 1], True, TaskType.MULTILABEL),
    ],
)
def test_stored_description_determines_the_task_type(classes, multilabel, expected):
    description = {"type": "Task", "classes": classes, "multilabel": multilabel}
    task = Task.from_description(description)
    assert task.type is expected
    assert task.describe() == description
    assert copy.deepcopy(expected) is pickle.loads(pickle.dumps(expected)) is expected


@each_task
def test_probabilities_equal_scipy_and_invert_to_logits(task):
    logits = draw_logits(task)
    is_multiclass = task.type is TaskType.MULTICLASS
    expected = softmax(logits.numpy(), 1) if is_multiclass else expit(logits.numpy())
    probabilities = task.to_probabilities(logits)
    assert probabilities.shape == (40, len(task.classes))
    np.testing.assert_allclose(probabilities[:, -task.outputs :], expected)
    centered = logits - logits.mean(1, keepdim=True) * is_multiclass
    torch.testing.assert_close(task.to_logits(probabilities), centered)


@each_task
def test_grouped_logits_give_the_grouped_probabilities(task):
    logits = draw_logits(task)
    probabilities = task.type.to_probabilities(logits)
    grouped = task.type.group_probabilities(probabilities)
    torch.testing.assert_close(task.type.group_logits(logits).softmax(-1), grouped)
    assert torch.equal(task.type.ungroup_probabilities(grouped), probabilities)


@each_task
def test_hard_targets_encode_the_predicted_indices(task):
    logits = draw_logits(task)
    expected = task.make_hard_targets(task.predict_indices(logits)).values
    assert torch.equal(task.type.to_hard_targets(logits).float(), expected)


@pytest.mark.parametrize("task", TASKS[:2], ids=lambda task: task.type.name)
def test_cross_entropy_equals_scikit_learn(task):
    logits, labels = draw_logits(task), torch.arange(40) % len(task.classes)
    losses = task.type.compute_cross_entropy(logits, task.make_hard_targets(labels).values.double())
    assert float(losses.mean()) == pytest.approx(log_loss(labels, task.to_probabilities(logits)))


def test_hard_targets_split_ties_equally():
    scores = torch.tensor([[1.0, 1.0, -1.0], [0.0, 1.0, 2.0]])
    assert TaskType.MULTICLASS.to_hard_targets(scores).tolist() == [[0.5, 0.5, 0], [0, 0, 1]]
    assert TaskType.MULTICLASS.find_tied_rows(scores).tolist() == [True, False]
    assert TaskType.MULTILABEL.to_hard_targets(scores).tolist() == [[1, 1, 0], [0.5, 1, 1]]
    assert TaskType.MULTILABEL.find_tied_rows(scores).tolist() == [False, True]


def test_rounded_probabilities_are_normalized():
    task, targets = parse_targets([[0.33, 0.33, 0.33], [0.5, 0.25, 0.25]])
    assert task.type is targets.task_type is TaskType.MULTICLASS
    np.testing.assert_allclose(targets.values, [[1 / 3] * 3, [0.5, 0.25, 0.25]])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([[0.5, 0.5], [0.5, 0.7]], r"'y', row 1 .* sum to 1\.2.* multilabel=True"),
        ([0.5, 1.5], r"'y', row 1 .* 1\.5 is not a probability.* logits=True"),
        ([[1j, 0], [0, 1j]], "real numbers"),
    ],
)
def test_invalid_probabilities_raise_input_error(y, message):
    with pytest.raises(InputError, match=message):
        parse_targets(y)
