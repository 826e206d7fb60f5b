"""Fixtures that all test directories share."""

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

# huggingface_hub reads this on import. An inherited value above 2³¹ ms overflows its socket poll.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"

_COMMAND_MODULES = {"w2s": "run"}
WORDS = ["good", "fine", "great", "bad", "dull", "poor", "a", "the", "film", "plot", "was", "very"]


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Use a temporary cache directory, and keep W&B offline."""
    values = {
        "W2S_CACHE": str(tmp_path_factory.mktemp("cache")),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:9",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def real_data():
    if "W2S_DATA" not in os.environ:
        pytest.skip("W2S_DATA does not name a directory with MNIST, FashionMNIST and sst2")
    return Path(os.environ["W2S_DATA"])


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """`run_cli("w2s", "seed=1")` runs a command in this process, in `tmp_path`.

    The result has the exit `code`, `out`, `err` and the newest `output_directory`. A
    nonzero exit code fails the test unless `check=False`.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(command, *arguments, check=True):
        module = _COMMAND_MODULES.get(command, command.removeprefix("w2s-"))
        monkeypatch.setattr(sys, "argv", [command, *map(str, arguments)])
        code = 0
        try:
            importlib.import_module(f"w2s_torch.cli.{module}").main()
        except SystemExit as error:
            code = error.code or 0
        out, err = capsys.readouterr()
        assert not (check and code), err
        output_directory = max(tmp_path.glob("outputs/*/*"), default=None)
        return SimpleNamespace(code=code, out=out, err=err, output_directory=output_directory)

    return run_command


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A directory of tiny models, each saved in its library's format."""
    transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel

    root = tmp_path_factory.mktemp("models")
    word_tokenizer = Tokenizer(WordLevel({word: i for i, word in enumerate(["?", *WORDS])}, "?"))
    word_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer, model_max_length=32
    )
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    text_sizes = {**sizes, "vocab_size": 13, "intermediate_size": 32, "initializer_range": 0.2}
    torch.manual_seed(0)
    for name, config in {
        "bert": transformers.BertConfig(**text_sizes),
        "gpt2": transformers.GPT2Config(**text_sizes, bos_token_id=0, eos_token_id=0),
        "llama": transformers.LlamaConfig(**text_sizes),
    }.items():
        transformers.AutoModel.from_config(config).save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    config = transformers.ViTConfig(**sizes, intermediate_size=32, image_size=32, patch_size=8)
    transformers.ViTForImageClassification(config).save_pretrained(root / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(root / "vit")
    for name in ("test_resnet", "test_vit"):
        model = timm.create_model(name)
        for parameter in model.parameters():  # some branches start at zero
            parameter.data += 0.05 * torch.randn_like(parameter)
        timm.models.save_for_hf(model, root / name, safe_serialization=True)
    return root
