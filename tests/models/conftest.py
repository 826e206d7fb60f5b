import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from w2s_torch.models import LoRA, Pretrained, PretrainedNetwork

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[EOS]", *(f"w{index}" for index in range(40))]
TEXT_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 66,
    "initializer_range": 0.1,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 4,
}
DECODER_SIZES = TEXT_SIZES | {"num_key_value_heads": 2, "attention_dropout": 0.3}
VIT_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
    "initializer_range": 0.1,
}
CONFIGS = {
    "bert": TEXT_SIZES,
    "roberta": TEXT_SIZES,
    "mpnet": TEXT_SIZES,
    "albert": TEXT_SIZES | {"embedding_size": 16},
    "distilbert": TEXT_SIZES | {"hidden_dim": 48},
    "gpt2": TEXT_SIZES | {"num_labels": 1, "pad_token_id": None},
    "llama": DECODER_SIZES,
    "qwen2": DECODER_SIZES,
    "mistral": DECODER_SIZES | {"sliding_window": 9},
    "t5": {"vocab_size": len(WORDS), "d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2},
    "vit": VIT_SIZES | {"intermediate_size": 24},
    "dinov2": VIT_SIZES,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
}
CAUSAL_MODELS = ("gpt2", "llama", "qwen2", "mistral")
IMAGE_MODELS = ("vit", "dinov2", "resnet")


def create_tokenizer(model_type):
    if model_type == "qwen2":  # AutoTokenizer rebuilds this model's byte-level tokenizer
        symbols = [*WORDS[:5], *"w0123456789", "Ġ", "Ċ"]
        vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
        special_tokens = dict.fromkeys(("eos_token", "pad_token", "unk_token"), "[EOS]")
        return transformers.Qwen2Tokenizer(vocabulary, [], model_max_length=64, **special_tokens)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    is_causal = model_type in CAUSAL_MODELS
    if model_type != "gpt2":
        tokenizer.post_processor = processors.TemplateProcessing(
            single="[CLS] $A" if is_causal else "[CLS] $A [SEP]",
            pair="[CLS] $A [CLS] $B" if is_causal else "[CLS] $A [SEP] $B:1 [SEP]:1",
            special_tokens=[("[CLS]", 0), ("[SEP]", 2)],
        )
    type_ids = ["token_type_ids"] if model_type in ("bert", "albert") else []
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="[EOS]",
        pad_token="[EOS]" if is_causal else "[PAD]",
        model_max_length=64,
        model_input_names=["input_ids", *type_ids, "attention_mask"],
    )


@pytest.fixture(scope="session")
def save_model(tmp_path_factory):
    """`save_model("bert")` returns the directory of a tiny model with random weights."""

    @functools.cache
    def save(model_type, dtype=torch.float32):
        directory = tmp_path_factory.mktemp(model_type)
        config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            transformers.AutoModel.from_config(config).to(dtype).save_pretrained(directory)
        if model_type in IMAGE_MODELS:
            processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
        else:
            processor = create_tokenizer(model_type)
        processor.save_pretrained(directory)
        return directory

    return save


@pytest.fixture(scope="session")
def samples():
    generator = np.random.default_rng(0)
    texts = [" ".join(generator.choice(WORDS[5:], size)) for size in (3, 14, 1, 7, 7, 12, 2)]
    texts[3] = "w1 w2 [EOS] w3 w4"
    return SimpleNamespace(
        text=texts, image=generator.integers(256, size=(7, 12, 12, 3), dtype=np.uint8)
    )


@pytest.fixture(scope="session")
def randomize():
    """Perturbs a network as training would: zero heads and adapters hide most errors."""

    def perturb(network):
        generator = torch.Generator().manual_seed(1)
        with torch.no_grad():
            for parameter in network.get_trainable_parameters().values():
                parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
        return network

    return perturb


@pytest.fixture(scope="session")
def build_network(save_model, randomize):
    def build(model_type, lora=False, output_count=3, optimize=True, **settings):
        config = Pretrained(save_model(model_type), LoRA(rank=2) if lora else None, **settings)
        kind = "image" if model_type in IMAGE_MODELS else "text"
        return randomize(PretrainedNetwork(config, kind, output_count, optimize=optimize))

    return build
