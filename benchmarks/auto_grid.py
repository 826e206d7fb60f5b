"""`auto` against its teacher and plain ridge under label shift: `python -m benchmarks.auto_grid`.

Every cell runs at one seed. Those in which `auto` is over a point below a baseline are repeated.
The real data sets need what `benchmarks.students` needs. `--match synthetic` needs nothing.
"""

import argparse
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from benchmarks import suite
from benchmarks.timing import print_table
from w2s_torch import W2SData, loop
from w2s_torch.utils.progress import track_progress

CLASS_COUNTS = {"synthetic-2": 2, "synthetic-5": 5, "MNIST-2": 2, "MNIST-10": 10, "SST-2": 2}
TOLERANCE = 0.02
_ROW_COUNTS = {"clean": 100, "pool": 1500, "test": 1200}
_TEACHER_ROW_COUNT = 100


@dataclass(frozen=True)
class Cell:
    """One setting of the grid.

    Attributes:
        dataset: A key of `CLASS_COUNTS`. `MNIST-2` is the digit 3 against the rest.
        imbalance: The ratio of the first class to the last in the pool and the test rows. The
            classes between decrease geometrically.
        sampling: The clean rows are `random`, equally many `per_class`, or equally many per class
            with the second class `absent`.
        teacher: `fitted` on the clean rows, or given: fitted on 100 other rows and calibrated to
            a uniform prior (`given-uniform`) or to the pool's (`given-pool`).
        pseudolabels: `soft` or `hard`.
        scales: The strong columns are `original`, gain one `huge` irrelevant column of scale
            3·10⁷, or are `mixed`: each multiplied by a log-uniform factor from 10⁻³ to 10³.
    """

    dataset: str
    imbalance: int
    sampling: str
    teacher: str
    pseudolabels: str = "soft"
    scales: str = "original"

    @property
    def name(self) -> str:
        """The settings, as one label for a table."""
        settings = (self.sampling, self.teacher, self.pseudolabels, self.scales)
        return ", ".join([f"{self.dataset} {self.imbalance}:1", *settings])

    def load_data(self, seed: int) -> W2SData:
        """Draw the clean, pool and test rows, and a given teacher's probabilities."""
        generator, class_count = np.random.default_rng(seed), CLASS_COUNTS[self.dataset]
        weak, strong, label = load_dataset(self.dataset, generator)
        prior = float(self.imbalance) ** -np.linspace(0, 1, class_count)
        prior /= prior.sum()
        counts = {split: generator.multinomial(size, prior) for split, size in _ROW_COUNTS.items()}
        if self.sampling != "random":
            counts["clean"] = np.full(class_count, _ROW_COUNTS["clean"] // class_count)
            counts["clean"][1] *= self.sampling != "absent"
        counts["clean"][-1] += np.count_nonzero(counts["clean"]) < 2
        counts["teacher"] = np.full(class_count, _TEACHER_ROW_COUNT // class_count)
        split = np.full(len(label), "", dtype="U7")
        for index in range(class_count):
            names = np.repeat(list(counts), [each[index] for each in counts.values()])
            split[generator.choice(np.flatnonzero(label == index), len(names), False)] = names
        rows = np.flatnonzero(np.isin(split, list(_ROW_COUNTS)))
        arrays = {"weak": weak[rows]}
        if self.teacher != "fitted":
            model = LogisticRegression(max_iter=1000)
            model.fit(weak[split == "teacher"], label[split == "teacher"])
            log_probabilities = np.log(model.predict_proba(weak[rows]).clip(1e-12))
            offset = np.log(prior) * (self.teacher == "given-pool")
            arrays = {"weak_probs": softmax(log_probabilities + offset, axis=1)}
        strong = strong[rows]
        if self.scales == "huge":
            strong = np.c_[strong, 3e7 * generator.normal(size=len(rows))]
        elif self.scales == "mixed":
            strong = strong * 10 ** generator.uniform(-3, 3, strong.shape[1])
        return W2SData.from_arrays(
            **arrays, strong=strong.astype("f4"), label=label[rows], split=split[rows]
        )


def load_dataset(name: str, generator: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return the standardized weak view, the strong view and the labels of all rows."""
    if name.startswith("synthetic"):
        label = np.arange(3000 * CLASS_COUNTS[name]) % CLASS_COUNTS[name]
        strong = 2.7 * np.eye(CLASS_COUNTS[name], 40)[label]
        strong += generator.normal(size=strong.shape)
        weak = strong[:, :15] + 1.2 * generator.normal(size=(len(label), 15))
    elif name == "SST-2":
        strong, label = suite.compute_features(name, "MiniLM"), suite.read_dataset(name)[1]
        weak = strong[:, :128]
    else:
        weak, strong = (
            suite.compute_features("MNIST", "5×5"),
            suite.compute_features("MNIST", "ResNet-18"),
        )
        label = suite.read_dataset("MNIST")[1]
        label = (label == 3).astype(int) if name == "MNIST-2" else label
    weak = weak - weak.mean(0)
    return (weak / weak.std()).astype("f4"), strong, label


def list_cells() -> list[Cell]:
    """Cross data set, imbalance, sampling and teacher; cycle through pseudolabels and scales."""
    teachers = ("fitted", "given-uniform", "given-pool")
    settings = product(CLASS_COUNTS, (2, 10, 50), ("random", "per_class", "absent"), teachers)
    cells = [Cell(*each) for each in settings if each[2] != "absent" or CLASS_COUNTS[each[0]] > 2]
    cells += [Cell(name, 1, "per_class", each) for name in CLASS_COUNTS for each in teachers[:2]]
    variants = [
        *product(("soft", "hard"), ("original", "huge", "mixed")),
        ("soft", "original"),  # a cycle of 7 is coprime with the size of every factor
    ]
    return [
        replace(cell, pseudolabels=variants[index % 7][0], scales=variants[index % 7][1])
        for index, cell in enumerate(cells)
    ]


def measure_cell(cell: Cell, seed: int) -> dict[str, float]:
    """Return the test accuracy of the teacher, plain ridge, and `auto` for each `use_clean`."""
    data = cell.load_data(seed)
    inputs = loop.generate_pseudolabels(data, loop.fit_teacher(data), cell.pseudolabels)
    methods = {"ridge": loop.Plain(), "select": loop.Auto("select"), "train": loop.Auto("train")}
    outputs = {name: loop.fit_student(inputs, method=each).output for name, each in methods.items()}
    students = {"none": outputs["select"].extra_students["student_none"]}
    students |= {name: output.student for name, output in outputs.items()}
    predictions = {"teacher": inputs.teacher.predict(data.test).class_indices.cpu()}
    for name, student in students.items():
        predictions[name] = data.task.predict_indices(student.compute_scores(data.test.strong))
    return {
        name: float((predicted == data.ground_truth.test).double().mean())
        for name, predicted in predictions.items()
    }


def is_below_baseline(accuracy: dict[str, float]) -> bool:
    """Whether `select` or `train` is over one point below the teacher, ridge or `none`."""
    baseline = max(accuracy["teacher"], accuracy["ridge"], accuracy["none"])
    return min(accuracy["select"], accuracy["train"]) < baseline - TOLERANCE / 2


def compute_margins(accuracy: pd.DataFrame, student: str) -> pd.DataFrame:
    """Compare `student` with its baselines, given accuracies indexed by cell and seed.

    Returns:
        For each cell: `margin`, the mean accuracy above the better of ridge and `none`; its
        standard `error` over seeds; and whether the cell `fails` by over two standard errors,
        with a margin below −`TOLERANCE` or with `student` below a teacher that ridge is not below.
    """
    differences = accuracy.rsub(accuracy[student], axis=0).groupby("cell")
    mean, error = differences.mean(), differences.sem()
    is_ridge_better = mean["ridge"] < mean["none"]
    margin = mean["ridge"].where(is_ridge_better, mean["none"])
    margin_error = error["ridge"].where(is_ridge_better, error["none"])
    is_below_teacher = mean["teacher"] + 2 * error["teacher"] < -TOLERANCE / 2
    is_below_teacher &= mean["ridge"] <= mean["teacher"]
    fails = (margin + 2 * margin_error < -TOLERANCE) | is_below_teacher
    return pd.DataFrame({"margin": margin, "error": margin_error, "fails": fails})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4, help="for the cells that are repeated")
    parser.add_argument("--repeat-all", action="store_true", help="repeat every cell")
    parser.add_argument("--match", default="", help="run the cells whose name contains this text")
    parser.add_argument("--output", type=Path, help="a CSV file for every accuracy")
    options = parser.parse_args()
    cells = [cell for cell in list_cells() if options.match in cell.name]
    records = []
    for cell in track_progress(cells, "Cells"):
        results = [measure_cell(cell, seed=0)]
        if options.repeat_all or is_below_baseline(results[0]):
            results += [measure_cell(cell, seed) for seed in range(1, options.seeds)]
        records += [{"cell": cell.name, "seed": seed, **each} for seed, each in enumerate(results)]
    accuracy = pd.DataFrame(records).set_index(["cell", "seed"])
    if options.output:
        accuracy.to_csv(options.output)
    print_summary(accuracy)


def format_margin(margin: float, error: float) -> str:
    """Format a margin and its standard error, which is NaN for a single seed."""
    return f"{margin:+.1f}" + ("" if np.isnan(error) else f" ± {error:.1f}")


def print_summary(accuracy: pd.DataFrame) -> None:
    """Print the number of failing cells and the six worst cells, for `select` and `train`."""
    means = 100 * accuracy.groupby("cell").mean()
    for student in ("select", "train"):
        margins = compute_margins(accuracy, student).sort_values("margin")
        print(f"{student}: {margins.fails.sum()} of {len(margins)} cells fail;", end=" ")
        print(f"mean margin {100 * margins.margin.mean():+.1f} points\n")
        print_table(
            ["cell", *means, f"margin of {student}"],
            (
                [name, *map("{:.1f}".format, means.loc[name]), format_margin(margin, error)]
                for name, margin, error in (100 * margins[["margin", "error"]][:6]).itertuples()
            ),
        )


if __name__ == "__main__":
    main()
