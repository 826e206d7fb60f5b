"""A saved student reads the columns and the template that it was trained on."""

import pandas as pd
import pytest

from w2s_torch import InputError, load_student
from w2s_torch.inference.inputs import read_inference_rows


@pytest.mark.parametrize(
    "setting", ["data.columns.text=[text,reply]", "data.template='Q: {text} A: {reply}'"]
)
def test_student_reproduces_its_predictions(run_cli, tmp_path, reviews, setting):
    prompts, replies = zip(*(text.rsplit(" ", 1) for text in reviews[0]), strict=True)
    table = pd.DataFrame({"reply": replies, "text": prompts, "label": reviews[1]})
    table.to_csv(tmp_path / "pairs.csv", index=False)
    settings = ["data.path=pairs.csv", "data.n=20", "data.strong.name=tfidf", "strong=ridge"]
    run_cli("w2s", "data=text", setting, *settings, "hydra.run.dir=run")
    run_cli("w2s-predict", "model=run", "input=pairs.csv", "output=labels.parquet")
    expected = pd.read_parquet(tmp_path / "run" / "predictions.parquet").sort_values("row")
    labels = pd.read_parquet(tmp_path / "labels.parquet")["student"]
    assert labels[expected["row"]].tolist() == expected["student"].tolist()
    assert (labels == table["label"]).mean() > 0.7

    student = load_student(tmp_path / "run")
    assert student.predict(table).tolist() == labels.tolist()
    table[["text"]].to_csv(tmp_path / "prompts.csv", index=False)
    with pytest.raises(InputError, match="there is no 'reply'"):
        read_inference_rows(student, tmp_path / "prompts.csv", {})
    other_format = ["a text"] if "columns" in setting else [("a", "pair")]
    with pytest.raises(InputError, match="but the student was trained on"):
        student.predict(other_format)
