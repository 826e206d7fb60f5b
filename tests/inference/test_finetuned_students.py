"""A saved finetuned student gets raw texts and images, and finds a base model that has moved."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from w2s_torch import FineTune, InputError, W2SData, load_student, weak_to_strong
from w2s_torch.inference.inputs import read_inference_rows
from w2s_torch.learners import Pretrained
from w2s_torch.solvers import GradientDescent
from w2s_torch.sources.text import TextFile

SOLVER = GradientDescent(optimizer="adamw", epochs=1, batch_size=16)


def test_student_of_pairs_reads_a_table_after_its_model_moved(tmp_path, models, reviews):
    model_directory = shutil.copytree(models / "gpt2", tmp_path / "gpt2")
    pairs = [tuple(text.rsplit(" ", 1)) for text in reviews[0]]
    table = pd.DataFrame(pairs, columns=["prompt", "reply"]).assign(label=reviews[1])
    table.to_csv(tmp_path / "pairs.csv", index=False)
    learner = FineTune(Pretrained(model_directory), SOLVER)
    source = TextFile(
        dataset=table, columns={"text": ["prompt", "reply"]}, n=20, strong=str(model_directory)
    )
    result = weak_to_strong(source.load(strong=learner.needs), strong=learner)
    result.save(tmp_path / "run")
    expected = result.student.compute_scores(pairs)
    assert expected.std() > 0

    student = load_student(tmp_path / "run", encoder=model_directory.rename(tmp_path / "moved"))
    rows, _ = read_inference_rows(student, tmp_path / "pairs.csv", {})
    for x in (rows, pairs, table):
        torch.testing.assert_close(student.compute_scores(x), expected)
    with pytest.raises(InputError, match="has the digest"):
        load_student(tmp_path / "run", encoder=models / "bert").predict(pairs)


def test_directly_fitted_image_student_reads_a_directory(tmp_path, models, photos):
    files = sorted(photos.rglob("*.png"))
    data = W2SData.from_arrays(strong=files, weak_label=[file.parent.name for file in files])
    labels = [files[row].parent.name for row in data.pool.index]
    learner = FineTune(Pretrained(models / "vit"), SOLVER).fit(data.pool.strong, labels)
    learner.save(tmp_path / "student.safetensors")
    student = load_student(tmp_path)
    rows, ids = read_inference_rows(student, photos, {})
    expected = learner.compute_scores([photos / name for name in ids])
    torch.testing.assert_close(student.compute_scores(rows), expected)
    np.save(tmp_path / "pixels.npy", pixels := np.full((2, 9, 9, 3), 200, np.uint8))
    rows, _ = read_inference_rows(student, tmp_path / "pixels.npy", {})
    torch.testing.assert_close(student.compute_scores(rows), learner.compute_scores(pixels))
