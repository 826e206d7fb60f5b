"""Texts and images for learners that take them in place of features."""

from pathlib import Path

import pytest

from w2s_torch import InputError, W2SData
from w2s_torch.data.rows import RawRows, Rows
from w2s_torch.encoders import Texts
from w2s_torch.sources.image_folder import ImageFolder
from w2s_torch.sources.text import TextFile
from w2s_torch.utils.hashing import compute_digest
from w2s_torch.utils.serializable import InputRequirements

RAW = InputRequirements(raw_inputs=True)


def test_raw_rows_are_identified_by_content():
    rows = RawRows(Texts(["a", ("a", "b"), "a\nb", "a"]))
    assert rows.select([3, 1]).select([False, True]).inputs.items == [("a", "b")]
    assert len({compute_digest(rows.select([row])) for row in range(4)}) == 3
    assert rows.select([0, 3]).is_constant() and not rows.is_constant()
    with pytest.raises(InputError, match="not raw texts"):
        Rows(rows)


def test_source_encodes_nothing_for_a_raw_learner(photos):
    data = ImageFolder(root=photos, n=10, strong="torchvision/resnet18").load(strong=RAW)
    assert data.metadata["encoded_rows"] == {"weak": 60, "strong": 0}
    assert data.pool.strong.inputs.items == [data.raw_inputs[row] for row in data.pool.index]
    assert data.pool.weak.shape == (35, 48)


def test_truncation_is_checked_for_a_raw_learner(reviews, models):
    def load(**view):
        table = {"text": reviews[0], "label": reviews[1]}
        return TextFile(dataset=table, strong={"name": str(models / "gpt2"), **view}).load(
            None, RAW
        )

    assert "truncated to data.strong.max_length=8" in load(max_length=8).notes[0]
    with pytest.raises(InputError, match="identical to another"):
        load(max_length=1)
    with pytest.raises(InputError, match=r"data\.strong\.layer=1 applies only to a frozen encoder"):
        load(layer=1)


def test_from_arrays_takes_texts_and_images(reviews, photos):
    texts, labels = (values[:60] for values in reviews)
    files = sorted(Path(photos).rglob("*.png"))
    data = W2SData.from_arrays(weak=files, strong=texts, label=labels, n=10)
    assert data.test.strong.inputs.items == [texts[row] for row in data.test.index]
    assert data.clean.weak.inputs.items == [files[row] for row in data.clean.index]
    assert data.view == {"kind": "text", "raw": True}
