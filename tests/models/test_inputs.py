import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import DataLoader

from w2s_torch.encoders import Texts
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.files import get_cache_directory


@pytest.fixture(scope="module")
def tokenizers(build_network):
    return {name: build_network(name, max_length=8).tokenizer for name in ("bert", "llama", "gpt2")}


def decode(tokenizer, inputs):
    rows = tokenizer.tokenize(inputs)
    return [" ".join(tokenizer.tokenizer.convert_ids_to_tokens(row[0])) for row in rows]


@pytest.mark.parametrize("model_type", ["bert", "llama", "gpt2"])
def test_texts_get_the_tokenizers_own_ids(tokenizers, samples, model_type):
    tokenizer = tokenizers[model_type]
    expected = tokenizer.tokenizer(samples.text, truncation=True, max_length=8)["input_ids"]
    for inputs in (samples.text, Texts(samples.text), np.array(samples.text)):
        assert [row[0].tolist() for row in tokenizer.tokenize(inputs)] == expected


def test_special_tokens_are_added_once(tokenizers):
    inputs = ["w1 w2", "[CLS] w1 w2", ("w1", "w2"), ("", "w1 w2")]
    assert decode(tokenizers["llama"], inputs) == ["[CLS] w1 w2"] * 4


def test_empty_text_gets_one_token(tokenizers):
    assert decode(tokenizers["gpt2"], ["", "w1"]) == ["[EOS]", "w1"]
    assert len(tokenizers["gpt2"].tokenize([])) == 0


def test_truncation_cuts_the_prompt_and_keeps_the_answer(tokenizers):
    pairs = [("w1 w2 w3 w4 w5 w6 w7", "w11 w12 w13")]
    assert decode(tokenizers["bert"], pairs) == ["[CLS] w6 w7 [SEP] w11 w12 w13 [SEP]"]
    assert decode(tokenizers["llama"], pairs) == ["[CLS] w4 w5 w6 w7 w11 w12 w13"]
    rows = tokenizers["bert"].tokenize(pairs)
    assert rows[0][1].tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    assert rows.truncated_counts.tolist() == [[5, 0]]


def test_choices_that_become_identical_are_found(tokenizers):
    long_text = "w1 w2 w3 w4 w5 w6 w7 w8"
    pairs = [(long_text, "w9"), (long_text, "w10")]
    pairs += [("w1", f"{long_text} w9"), ("w1", f"{long_text} w10")]
    rows = tokenizers["gpt2"].tokenize(pairs)
    assert rows.find_identical_choices().tolist() == [False, True]
    assert rows.find_identical_choices([3, 1]).tolist() == [False, False]
    assert rows.truncated_counts[2].tolist() == [1, 1]
    with pytest.raises(InputError, match="sums to 3"):
        rows.find_identical_choices([3])


@pytest.mark.parametrize("inputs", ["w1 w2", ["w1", None], [("a", "b", "c")], {"text": ["w1"]}])
def test_invalid_rows_are_refused(tokenizers, inputs):
    with pytest.raises(InputError, match="pair"):
        tokenizers["bert"].tokenize(inputs)


def test_tokens_are_cached_by_content_and_settings(tokenizers, samples, tmp_path, monkeypatch):
    monkeypatch.setenv("W2S_CACHE", str(tmp_path))
    tokenizer, texts = tokenizers["bert"], samples.text * 150
    expected = tokenizer.tokenize(texts).values
    assert np.array_equal(replace(tokenizer, tokenizer=None).tokenize(texts).values, expected)
    (path,) = (get_cache_directory() / "tokens").iterdir()
    path.write_bytes(path.read_bytes()[:100])
    assert np.array_equal(tokenizer.tokenize(texts).values, expected)
    assert replace(tokenizer, max_length=4).tokenize(texts).lengths.max() == 4
    assert not np.array_equal(tokenizer.tokenize(texts[::-1]).values, expected)


def test_loader_packs_a_shard_with_restarted_positions(tokenizers):
    rows = tokenizers["gpt2"].tokenize(["w0 w1", "w9", "w2 w3 w4", "w9"]).select(slice(0, None, 2))
    (batch,) = DataLoader(rows, batch_size=4, collate_fn=rows.collate)
    assert batch.tokens.tolist() == [[5, 6, 7, 8, 9], [0] * 5, [0, 1, 0, 1, 2]]
    assert (batch.offsets.tolist(), batch.lengths) == ([0, 2, 5], (2, 3))


def test_image_files_stream_through_the_models_own_transform(build_network, samples, tmp_path):
    network, images = build_network("vit"), [Image.fromarray(image) for image in samples.image]
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    rows = pickle.loads(pickle.dumps(network.prepare_rows(paths).select(torch.tensor([4, 1, 2]))))
    (batch,) = DataLoader(rows, batch_size=3, collate_fn=rows.collate)
    processor = transformers.AutoImageProcessor.from_pretrained(network.path)
    assert_close(batch, processor(images, return_tensors="pt")["pixel_values"][[4, 1, 2]])
    assert batch.is_contiguous(memory_format=torch.channels_last)
