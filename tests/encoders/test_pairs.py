"""Features of pairs and chats, against transformers and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from w2s_torch import InputError
from w2s_torch.encoders import Texts, encode, make_encoder

CHAT = [{"role": "user", "content": "red green"}, {"role": "assistant", "content": "yes"}]
CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ 'query:' if m.role == 'user' else 'blue' }} {{ m.content }} <eos> {% endfor %}"
)


def decode_rows(tokenizer, model_directory, rows, **settings):
    prepare = make_encoder({"name": str(model_directory), **settings}, "text").backbone.prepare
    return [" ".join(tokenizer.convert_ids_to_tokens(ids)) for ids in prepare(Texts(rows).items)]


def test_pair_features_use_the_pair_format_and_type_ids(
    tokenizer, save_text_model, model_directory
):
    from tokenizers.processors import TemplateProcessing

    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="$A <eos>", pair="$A <eos> $B:1 <eos>:1", special_tokens=[("<eos>", 8)]
    )
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = [
        "input_ids",
        "token_type_ids",
        "attention_mask",
    ]
    tokenizer.save_pretrained(model_directory)
    model = save_text_model()
    rows = [("red green", "yes"), ("red", "green yes"), ("blue", "no"), ("red green blue no",)]
    inputs = Texts([row if len(row) == 2 else row[0] for row in rows])
    features = encode(inputs, model_directory, precision="float32")
    for row, actual in zip(rows, features, strict=True):
        tokens = tokenizer(*row, return_token_type_ids=True, return_tensors="pt")
        torch.testing.assert_close(actual, model(**tokens).last_hidden_state[0].mean(0))


def test_truncation_removes_the_prompt_before_the_answer(
    tokenizer, save_text_model, model_directory
):
    save_text_model("LlamaModel")
    rows = [("red green blue", "yes no"), ("red", "yes no yes no blue"), ("red", "no")]
    assert decode_rows(tokenizer, model_directory, rows, max_length=4) == [
        "green blue yes no",
        "yes no yes no",
        "red no",
    ]
    prompted = decode_rows(tokenizer, model_directory, rows[:1], max_length=4, prompt="query: ")
    assert prompted == ["query: blue yes no"]
    view = {"name": str(model_directory), "max_length": 4}
    (note,) = make_encoder(view, "text").check_inputs(Texts(rows), "data.weak")
    assert "2 of the 3 texts are truncated" in note and "truncation_side" not in note
    with pytest.raises(InputError, match="truncation_side=left does not apply to pairs"):
        make_encoder(view | {"truncation_side": "left"}, "text").check_inputs(Texts(rows), "key")


def test_chat_uses_the_template_of_the_model(tokenizer, save_text_model, model_directory):
    model = save_text_model("LlamaModel")

    def check_features(ids):
        actual = encode(Texts([CHAT]), model_directory, precision="float32")
        torch.testing.assert_close(actual, model(torch.tensor([ids])).last_hidden_state[:, -1])

    check_features(tokenizer.encode("user: red green\nassistant: yes"))
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(model_directory)
    check_features(tokenizer.apply_chat_template(CHAT)["input_ids"])  # not the cached features
    rows = [(CHAT[:1], "yes no")]
    assert decode_rows(tokenizer, model_directory, rows, max_length=4) == ["blue yes no <eos>"]
    with pytest.raises(InputError, match=r"rejects a chat with the roles .*no tools"):
        encode(Texts([[{"role": "tool", "content": "red"}]]), model_directory)


def test_tfidf_gives_the_answer_its_own_terms():
    features = encode(
        Texts([("red green", "blue"), ("blue", "red green"), ("red", "red")]), "tfidf"
    )
    documents = ["red green xblue", "blue xred xgreen", "red xred"]
    expected = TfidfVectorizer(sublinear_tf=True).fit_transform(documents).toarray()
    np.testing.assert_allclose(features @ features.T, expected @ expected.T, atol=1e-6)
