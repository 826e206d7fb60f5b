"""Prompts, truncation, long texts, and the terms of TF-IDF."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from w2s_torch import InputError
from w2s_torch.encoders import Texts, encode, make_encoder
from w2s_torch.encoders.row_tokenization import MAX_CHARACTERS
from w2s_torch.encoders.terms import split_terms
from w2s_torch.encoders.tokenization import shorten_text
from w2s_torch.sources.text import TextFile


def load_texts(tmp_path, texts, **strong):
    table = pd.DataFrame({"text": texts, "label": np.arange(len(texts)) % 2})
    table.to_csv(tmp_path / "texts.csv", index=False)
    return TextFile(path=tmp_path / "texts.csv", n=10, strong=strong).load()


def make_texts(lengths):
    generator = np.random.default_rng(0)
    return [" ".join(generator.choice(["red", "green", "blue"], length)) for length in lengths]


def test_prompt_is_prepended_and_is_in_the_cache_key(save_text_model, model_directory):
    save_text_model()
    unprompted, expected = encode(Texts(["red no", "query: red no"]), model_directory)
    prompted = encode(Texts(["red no"]), model_directory, prompt="query: ")[0]
    torch.testing.assert_close(prompted, expected)
    assert not torch.allclose(prompted, unprompted)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 3, 4, 4]),
        ({"truncation_side": "left"}, [4, 4, 5, 6]),
        ({"truncation_side": "left", "prompt": "query: "}, [7, 4, 5, 6]),
    ],
)
def test_long_text_is_shortened_before_tokenization(
    save_text_model, model_directory, settings, expected
):
    save_text_model()
    view = {"name": str(model_directory), "max_length": 4, **settings}
    prepare = make_encoder(view, "text").backbone.prepare
    lengths, tokenize = [], prepare.tokenize
    prepare.tokenize = lambda texts, limit: (
        lengths.extend(map(len, texts)) or tokenize(texts, limit)
    )
    assert prepare(["red green " + "blue " * 2_000_000 + "no yes"]) == [expected]
    assert max(lengths) < 10_000


def test_shortening_keeps_tokens_after_long_whitespace(tokenizer):
    text = "red" + " " * 20_000 + "blue " * 100_000
    substring = shorten_text(text, tokenizer, 4)
    assert substring.split()[:5] == ["red", *["blue"] * 4] and len(substring) < len(text)


def test_truncated_rows_are_counted_also_from_the_cache(
    save_text_model, model_directory, tmp_path, monkeypatch
):
    save_text_model()
    texts = make_texts([30] * 7 + [16] * 33)
    for _ in range(2):
        notes = load_texts(tmp_path, texts, name=str(model_directory), max_length=16).notes
        assert any("7 of the 40 texts are truncated" in note for note in notes)
        monkeypatch.setattr("w2s_torch.encoders.pretrained.load_backbone", None)


def test_texts_made_identical_by_truncation_are_refused(save_text_model, model_directory, tmp_path):
    save_text_model()
    texts = ["no " * 20 + text for text in make_texts([12] * 40)]
    view = {"name": str(model_directory), "max_length": 16}
    with pytest.raises(InputError, match=r"max_length=16 .* 40 of the 40 .*truncation_side=left"):
        load_texts(tmp_path, texts, **view)
    features = load_texts(tmp_path, texts, truncation_side="left", **view).pool.strong[:]
    assert len(features.unique(dim=0)) == len(features)


def test_duplicate_texts_are_not_attributed_to_truncation(
    save_text_model, model_directory, tmp_path
):
    save_text_model()
    texts = make_texts([30] * 21) * 2
    notes = load_texts(tmp_path, texts, name=str(model_directory), max_length=16).notes
    assert any("42 of the 42" in note for note in notes)


@pytest.mark.parametrize(
    ("separator", "words"),
    [
        (" ", "काला कोली मैं तुम वह अभी सुबह शाम"),
        (" ", "நல்ல கெட்ட படம் இது அது கதை இன்று மிக"),
        ("", "喜欢 讨厌 电影 故事 演员 昨天 他们 音乐"),
        ("", "すき きらい 映画 カメラ です きのう とても 音楽"),
        ("", "ดีมาก แย่ หนัง เรื่อง นี้ วัน เพลง คน"),
        ("", "좋아요 싫어요 영화 배우 어제 음악 정말 오늘"),
    ],
    ids=["hindi", "tamil", "chinese", "japanese", "thai", "korean"],
)
def test_tfidf_separates_keywords_in_every_script(separator, words):
    generator, labels, words = np.random.default_rng(0), np.arange(200) % 2, words.split()
    rows = [generator.permutation([words[y], *generator.choice(words[2:], 4)]) for y in labels]
    features = encode(Texts(map(separator.join, rows)), "tfidf")
    classifier = LogisticRegression(C=100).fit(features[:100], labels[:100])
    assert classifier.score(features[100:], labels[100:]) >= 0.98


def test_terms_of_mixed_scripts():
    expected = ["caf\u00e9", "iphone", "很", "好", "很好", "न", "हिन्दी"]
    assert split_terms("A Cafe\u0301, iPhone很好。 न हिन्दी") == expected
    assert split_terms(" " * (MAX_CHARACTERS - 3) + "red blue") == ["red"]


@pytest.mark.parametrize("inputs", [["red", "blue"], "red", np.zeros((2, 8, 8)), None, Texts([])])
def test_encode_refuses_other_input_types(inputs):
    with pytest.raises(InputError, match="inputs"):
        encode(inputs, "tfidf")
