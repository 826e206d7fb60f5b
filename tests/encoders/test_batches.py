"""Batches of texts: their partition, their padding, and the blocks that they run through."""

from itertools import product

import numpy as np
import pytest
import torch

from w2s_torch.encoders import Texts, make_encoder
from w2s_torch.encoders.length_batches import make_length_batches
from w2s_torch.encoders.packed_weights import pack_linear_weights

TEXTS = ["red green blue yes", "no yes", "green green red blue no red", "blue no red"]


def compute_cost(lengths, batches, batch_cost):
    return sum(len(batch) * lengths[batch].max() + batch_cost for batch in batches)


def record_input_shapes(module):
    shapes = []
    module.register_forward_hook(lambda _, args, output: shapes.append(args[0].shape))
    return shapes


@pytest.mark.parametrize("batch_cost", [0, 10, 40, 1000])
def test_partition_has_the_cost_of_an_exhaustive_search(batch_cost):
    lengths = np.random.default_rng(0).integers(1, 50, 6)
    assignments = map(np.array, product(range(4), repeat=6))
    expected = min(
        compute_cost(lengths, [np.flatnonzero(row == k) for k in set(row)], batch_cost)
        for row in [*assignments, np.arange(6)]
    )
    batches = make_length_batches(lengths, 1000, batch_cost, 512)
    assert compute_cost(lengths, batches, batch_cost) == expected


@pytest.mark.parametrize("max_padded_length", [0, 30, 512])
def test_partition_covers_each_row_within_the_limits(max_padded_length):
    lengths = np.random.default_rng(0).integers(1, 120, 500)
    batches = make_length_batches(lengths, 100, 50, max_padded_length)
    assert sorted(np.concatenate(batches)) == list(range(500))
    for batch in batches:
        assert len(batch) == 1 or len(batch) * lengths[batch].max() <= 100
        assert len(set(lengths[batch])) == 1 or lengths[batch].max() <= max_padded_length


@pytest.mark.parametrize(
    ("class_name", "settings", "batch_count"),
    [
        ("BertModel", {}, 1),
        ("BertModel", {"pooling": "max"}, 1),
        ("BertModel", {"pooling": "last", "layer": 1}, 1),
        ("BertModel", {"precision": "bfloat16"}, 4),
        ("ConvBertModel", {}, 4),
        ("FNetModel", {}, 4),
    ],
)
def test_rows_are_padded_only_if_their_features_are_unchanged(
    save_text_model, model_directory, class_name, settings, batch_count
):
    save_text_model(class_name, embedding_size=16)
    encoder = make_encoder({"name": str(model_directory), **settings}, "text")
    expected = torch.cat([encoder(Texts([text]), cache=False)[:] for text in TEXTS])
    shapes = record_input_shapes(encoder.backbone.model.get_input_embeddings())
    torch.testing.assert_close(encoder(Texts(TEXTS))[:], expected)
    assert len(shapes) == batch_count


def test_each_text_is_tokenized_once(save_text_model, model_directory):
    save_text_model()
    encoder = make_encoder(str(model_directory), "text")
    prepare, tokenized = encoder.backbone.prepare, []
    tokenize = prepare.tokenize
    prepare.tokenize = lambda texts, limit: tokenized.extend(texts) or tokenize(texts, limit)
    encoder.check_inputs(Texts(TEXTS), "view")
    encoder(Texts(TEXTS))
    assert tokenized == TEXTS


@pytest.mark.parametrize("class_name", ["BertModel", "GPT2Model", "LlamaModel"])
def test_layer_skips_the_later_blocks(save_text_model, model_directory, class_name):
    save_text_model(class_name)
    encoder = make_encoder({"name": str(model_directory), "layer": -2}, "text")
    encoder(Texts(["red no"]))
    first, last = map(record_input_shapes, encoder.backbone.blocks)
    encoder(Texts(TEXTS))
    assert first and not last


def test_layer_excludes_the_padding_that_a_model_adds(save_text_model, tokenizer, model_directory):
    model = save_text_model("LongformerModel", attention_window=4)
    encoder = make_encoder({"name": str(model_directory), "layer": 1}, "text")
    for text in TEXTS:  # only the first length is a multiple of the window
        output = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
        torch.testing.assert_close(encoder(Texts([text]))[:], output.hidden_states[1].mean(1))


@pytest.mark.parametrize("has_operators", [True, False])
def test_packed_weights_give_the_default_product(transformers, monkeypatch, has_operators):
    layers = torch.nn.Linear(5, 70, bias=False), transformers.pytorch_utils.Conv1D(3, 70)
    model, x = torch.nn.Sequential(*layers), torch.randn(4, 2, 5).transpose(0, 1)
    expected = model(x)
    if not has_operators:
        monkeypatch.setattr(torch.ops, "mkldnn", None)
    pack_linear_weights(model)
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected)
        assert model(x[:0]).shape == (0, 4, 3)
    gradients = (torch.autograd.grad(y.sum(), layers[0].weight) for y in (model(x), expected))
    torch.testing.assert_close(*gradients)
