"""`data=sciq`: SciQ as the binary task of Burns et al. (2023), or as multiple choice."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from w2s_torch.data.error_context import ErrorContext, format_values
from w2s_torch.data.splits import SPLIT_NAMES, SPLITS, TEST, TRAIN, VALIDATION
from w2s_torch.data.text_layout import TextLayout
from w2s_torch.sources.raw import RawData
from w2s_torch.sources.real import require_existing_path
from w2s_torch.sources.text import TextSource
from w2s_torch.utils.errors import InputError, check_choice
lazy from w2s_torch.data.choices import Choices
lazy from w2s_torch.data.inputs import Texts
lazy from w2s_torch.data.io.reading import LoadedArrays, read_arrays

_FILE_STEMS = {TRAIN: "train", TEST: "test", VALIDATION: "valid"}
_DISTRACTORS = ("distractor1", "distractor2", "distractor3")
_TEMPLATE_FIELDS = ("question", "answer", "support")
_ROOT_DESCRIPTION = "the directory with SciQ's train.json, valid.json and test.json"

type _Record = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class SciQ(TextSource):
    """SciQ (Welbl, Liu and Gardner, 2017; CC BY-NC 3.0): is this answer to a question correct?

    Each question gives one row. A seeded coin flip selects the correct answer (label 1) or a
    random distractor (label 0). Test rows come from the official test part, and validation rows
    from the official validation part, which is used only if `n_validation` is set. Rows with the
    same question never belong to two splits.

    Attributes:
        root: The directory of SciQ's JSON files, which may be gzipped.
        form: `binary`, or `multiple_choice` for the correct answer and its distinct distractors
            in a seeded random order.
        template: The text of a row, from the fields `question`, `answer` and `support`. For
            `multiple_choice` it ends with `{answer}`, and the text before that is the prompt.
        n: The number of clean rows; by default half of the 11,679 training rows.
    """

    root: str | Path | None = None
    form: str = "binary"
    template: str | Sequence[str] | None = "Q: {question} A: {answer}"
    n: int | str | None = 5_839

    def __post_init__(self) -> None:
        super().__post_init__()
        names = TextLayout(template=self.template).column_names
        if "answer" not in names or not set(names) <= set(_TEMPLATE_FIELDS):
            raise InputError(
                f"data.template={self.template!r} must have the field {{answer}}, and no fields "
                f"other than {format_values(_TEMPLATE_FIELDS)}."
            )
        check_choice("data.form", self.form, ("binary", "multiple_choice"))
        if self.form == "multiple_choice":
            self._get_prompt_template()
        self._require_defaults(("unlabeled",), "every SciQ row has a label")
        if self.dataset is None:
            self._find_files()
        else:
            self._require_defaults(("root",), "data.dataset is set")

    def _get_prompt_template(self) -> str:
        template = "".join(self.template or ())
        prompt = template.removesuffix("{answer}").rstrip()
        if "{answer}" in prompt or "{" not in prompt:
            raise InputError(
                f"data.template={self.template!r} must be a prompt with a field, followed by "
                "{answer}, because data.form=multiple_choice."
            )
        return prompt

    def _find_files(self) -> dict[int, Path]:
        root = require_existing_path("data.root", self.root, _ROOT_DESCRIPTION)
        files = {}
        for split in self._get_parts():
            name = f"{_FILE_STEMS[split]}.json"
            if not (
                paths := [path for path in (root / name, root / f"{name}.gz") if path.is_file()]
            ):
                raise InputError(
                    f"data.root={self.root} has no {name} or {name}.gz. Name {_ROOT_DESCRIPTION}."
                )
            files[split] = paths[0]
        return files

    def _get_parts(self) -> tuple[int, ...]:
        return (TRAIN, TEST, VALIDATION) if self.n_validation else (TRAIN, TEST)

    def read(self) -> RawData:
        """Draw one answer for each question, or shuffle its choices.

        Returns:
            The training, test and any validation rows, with a note on excluded rows. A row's `id`
            is its part and its index there, such as `test-17`.

        Raises:
            InputError: A file or a column is missing or invalid.
        """
        layout, origin = TextLayout(template=self.template), ErrorContext("sciq")
        parts = self._read_parts(layout)
        records = [record for split in parts for record in self._draw_answers(parts[split], split)]
        # A question that occurs in several parts stays in the test part, or else in validation.
        split_by_question = {
            record["group"]: split
            for split in (TRAIN, VALIDATION, TEST)
            for record in records
            if record["split"] == SPLITS[split]
        }
        kept = [r for r in records if r["split"] == SPLITS[split_by_question[r["group"]]]]
        excluded_count = len(records) - len(kept)
        note = f"{excluded_count:,} rows repeat a held-out question of SciQ, and are excluded."
        choices, description = None, layout.describe()
        if self.form == "multiple_choice":
            layout = TextLayout(template=self._get_prompt_template())
            description = {"choice_columns": {"choices": "choices", "template": layout.template}}
        texts = [layout.format_row(record, origin, row) for row, record in enumerate(kept)]
        if self.form == "multiple_choice":
            choices = Choices([record["choices"] for record in kept], texts)
        return RawData(
            Texts(texts) if choices is None else choices.flat[:],
            {
                name: np.array([record[name] for record in kept])
                for name in ("label", "split", "id", "group")
                if name != "split" or len(parts) > 1
            },
            origin,
            (note,) if excluded_count else (),
            description,
            None if choices is None else choices.layout,
        )

    def _read_parts(self, layout: TextLayout) -> dict[int, list[_Record]]:
        """Return the questions of each official part. A dataset with no parts counts as TRAIN."""
        names = ["question", "correct_answer", *_DISTRACTORS]
        names += [name for name in layout.column_names if name == "support"]
        table_layout = TextLayout(template="".join(f"{{{name}}}" for name in names))

        def read_records(contents: LoadedArrays) -> list[_Record]:
            return table_layout.read_cells(contents, parse_chats=False)

        if self.dataset is None:
            return {
                split: read_records(read_arrays(path, table_layout.selectors))
                for split, path in self._find_files().items()
            }
        contents = self._read_dataset(table_layout.selectors | {"split": "split"})
        records = read_records(contents)
        split_names = contents.arrays.get("split", ["train"] * len(records))
        parts: dict[int, list[_Record]] = {split: [] for split in self._get_parts()}
        for row, (record, name) in enumerate(zip(records, split_names, strict=True)):
            if (split := SPLIT_NAMES.get(name)) not in _FILE_STEMS:
                problem = f"{name!r} is not a part of SciQ. Use train, validation or test."
                raise contents.origin.make_error("split", problem, row)
            if split in parts:
                parts[split].append(record)
        return {split: part for split, part in parts.items() if part}

    def _draw_answers(self, records: list[_Record], split: int) -> list[_Record]:
        """Add `answer` or `choices`, and the annotations. Each part has its own generator."""
        generator = np.random.default_rng([self.seed, split])
        draws = generator.random((len(records), 2))
        rows = []
        for index, (record, (coin, position)) in enumerate(zip(records, draws, strict=True)):
            correct_answer = record["correct_answer"]
            distractors = [  # SciQ lists the correct answer as a distractor of a few questions
                record[name]
                for name in _DISTRACTORS
                if record[name].casefold() not in ("", correct_answer.casefold())
            ]
            is_correct = coin < 0.5 or not distractors
            answer = correct_answer if is_correct else distractors[int(position * len(distractors))]
            annotations = {
                "label": int(is_correct),
                "split": SPLITS[split],
                "id": f"{SPLITS[split]}-{index}",
                "group": " ".join(record["question"].casefold().split()),
            }
            if self.form == "multiple_choice":
                if not distractors:
                    continue
                choices = list(dict.fromkeys([correct_answer, *distractors]))
                generator.shuffle(choices)
                annotations |= {"choices": choices, "label": choices.index(correct_answer)}
            rows.append(record | {"answer": answer} | annotations)
        return rows
