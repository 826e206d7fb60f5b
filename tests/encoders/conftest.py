"""Tiny random models, saved as their libraries save them."""

import pytest
import torch

VOCABULARY = ["<unk>", "<pad>", "red", "green", "blue", "no", "yes", "query:", "<eos>"]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("W2S_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def model_directory(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def save_model(transformers, model_directory):
    def save_model(class_name, **settings):
        model_class = getattr(transformers, class_name)
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**settings)).eval().requires_grad_(False)
        for parameter in model.parameters():  # norms start as the identity, and biases at zero
            parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(model_directory)
        return model

    return save_model


@pytest.fixture
def tokenizer(transformers, model_directory):
    """A case-sensitive word tokenizer with no length limit, saved in `model_directory`."""
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel

    backend = Tokenizer(WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.save_pretrained(model_directory)
    return tokenizer


@pytest.fixture
def save_text_model(save_model, tokenizer):
    def save_text_model(class_name="BertModel", **settings):
        defaults = {"vocab_size": 9, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 8}
        defaults |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        return save_model(class_name, **defaults | {"intermediate_size": 16} | settings)

    return save_text_model


@pytest.fixture
def save_sentence_model(save_text_model, model_directory):
    def save_sentence_model(pooling=(), transformer=(), **settings):
        library = pytest.importorskip("sentence_transformers")
        modules = library.sentence_transformer.modules
        save_text_model(max_position_embeddings=1024)
        stages = [
            modules.Transformer(str(model_directory), **dict(transformer)),
            modules.Pooling(16, **dict(pooling)),
        ]
        model = library.SentenceTransformer(modules=stages, device="cpu", **settings)
        model.save(str(model_directory), create_model_card=False)
        return model

    return save_sentence_model
