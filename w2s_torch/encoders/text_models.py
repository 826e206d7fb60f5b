"""The backbone of a text model from transformers or sentence-transformers."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from w2s_torch.encoders.backbone import Backbone, Pooling
from w2s_torch.encoders.config import EncoderConfig
from w2s_torch.encoders.tokenization import TextTokenizer
from w2s_torch.encoders.transformers_models import NO_HUB_KERNELS, load_encoder_model
from w2s_torch.encoders.weights import import_optional, read_json
from w2s_torch.utils.errors import InputError

_DEFAULT_MAX_LENGTH = 512
_MAX_SENTENCE_LENGTH = 2**15
"""The default length of a sentence-transformers model that states no limit."""
_POOLING_BY_MODE = {"cls": "cls", "max": "max", "lasttoken": "last", "mean": "mean"}
_RECURRENT_MODEL_TYPES = ("falcon_mamba", "mamba", "mamba2", "rwkv", "xlstm")
"""Their `hidden_states` omit the embeddings, so index k is not the state after k blocks."""


def is_causal(model: Any) -> bool:
    """Return whether a token's state is independent of later tokens.

    This is measured on two sequences with the same first half, because no config field or attribute
    states it for every architecture.

    Args:
        model: A transformers text model in evaluation mode.
    """
    sequences = torch.tensor([[2, 3, 4, 5, 2, 3, 4, 5], [2, 3, 4, 5, 4, 4, 5, 2]])
    with torch.no_grad():
        first, second = (
            model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state[0]
            for ids in sequences.to(model.device).split(1)
        )
    difference = (first - second).float()
    return bool(difference[:4].norm() <= 1e-5 * difference[4:].norm())


def ignores_padding(model: Any) -> bool:
    """Return whether masked right padding leaves the states of a row's tokens unchanged.

    It changes them in a model that mixes tokens by convolution, pooling or a Fourier transform.

    Args:
        model: A float32 transformers text model in evaluation mode.
    """
    ids = torch.tensor([[2, 3, 4, 5, 2, 0, 0, 0]], device=model.device)
    with suppress(Exception), torch.no_grad():  # an architecture can reject a mask in any way
        expected, actual = (
            model(input_ids=row, attention_mask=row.sign()).last_hidden_state[0, :5]
            for row in (ids[:, :5], ids)
        )
        return bool((actual - expected).norm() <= 1e-5 * expected.norm())
    return False


def get_context_length(model: Any, tokenizer: Any = None) -> int:
    """Return the maximum number of tokens per row.

    Args:
        model: A transformers text model.
        tokenizer: If given, its `model_max_length` is also an upper bound.

    Returns:
        The context length, or a very large integer if there is no limit.
    """
    position_count = getattr(model.config, "max_position_embeddings", None)
    position_count = position_count or getattr(model.config, "max_seq_len", None) or -1
    for name, module in model.named_modules():
        # RoBERTa's family numbers the positions from `padding_idx + 1`.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            position_count = len(module.weight) - module.padding_idx - 1
    limit = 2**62 if tokenizer is None else int(tokenizer.model_max_length)
    return min(position_count, limit) if position_count > 0 else limit


class SentencePooling(nn.Module):
    """An adapter from a sentence-transformers pooling module to our `Pooling` interface.

    Args:
        pooling: The sentence-transformers module.
        prompt_length: The number of leading prompt tokens, which `pooling` may exclude.
    """

    def __init__(self, pooling: nn.Module, prompt_length: int) -> None:
        super().__init__()
        self.pooling, self.prompt_length = pooling, prompt_length

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Pool token states `x` [b, T, d] under `mask` [b, T] to one vector per row."""
        features = {"token_embeddings": x, "prompt_length": self.prompt_length}
        if mask is not None:
            features["attention_mask"] = mask
        return self.pooling(features)["sentence_embedding"]


class ProjectedLastToken(nn.Module):
    """SigLIP's text pooling: the projection `head` applied to the last token."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.pool, self.head = Pooling("last"), head

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Project the last token of `x` [b, T, d] under `mask` [b, T] to [b, features]."""
        return self.head(self.pool(x, mask))


def load_text_backbone(view: EncoderConfig, directory: Path, eager_attention: bool) -> Backbone:
    """Load a text model with its tokenization and default pooling.

    Args:
        view: The encoder settings.
        directory: The model directory.
        eager_attention: Whether to disable fused attention kernels.

    Returns:
        The backbone, whose `prepare` is a `TextTokenizer`.

    Raises:
        InputError: The tokenizer or weights are missing, `view.max_length` exceeds the context
            length, or the sentence-transformers modules are unsupported.
    """
    pooling_config = read_json(directory / "1_Pooling" / "config.json")
    if any(
        module["type"].endswith(".Pooling") and module["path"] != "1_Pooling"
        for module in ([] if view.is_legacy else read_json(directory / "modules.json") or [])
    ):
        raise InputError(
            f"{view.name} has modules between its transformer and its pooling, which are not "
            "supported. Compute its embeddings with sentence-transformers, and use data=file."
        )
    if pooling_config and not view.is_legacy:
        return _load_sentence_backbone(view, directory, eager_attention)
    model, _ = load_encoder_model(view, "text", directory, eager_attention)
    tokenizer = import_optional("transformers").AutoTokenizer.from_pretrained(
        directory, trust_remote_code=False
    )
    prompt = view.prompt or ""

    def tokenize(texts: list[str], max_length: int) -> list[list[int]]:
        prompted = [prompt + text for text in texts]
        return tokenizer(prompted, truncation=True, max_length=max_length)["input_ids"]

    sentence_config = read_json(directory / "sentence_bert_config.json")
    default_length = sentence_config.get("max_seq_length") or _DEFAULT_MAX_LENGTH
    max_length = _resolve_max_length(view, default_length, get_context_length(model, tokenizer))
    backbone = _build_backbone(view, model, TextTokenizer(tokenizer, tokenize, max_length, prompt))
    if view.is_legacy:
        _apply_legacy_defaults(backbone, pooling_config)
    elif model.config.model_type.startswith("siglip") and view.pooling is None:
        _pad_for_siglip(backbone, tokenizer)
    return backbone


def _load_sentence_backbone(
    view: EncoderConfig, directory: Path, eager_attention: bool
) -> Backbone:
    """Use the library's own tokenization and pooling. Modules after the pooling are not applied."""
    modules = import_optional("sentence_transformers.sentence_transformer.modules")
    transformer = modules.Transformer.load(
        str(directory), local_files_only=True, model_kwargs=dict(NO_HUB_KERNELS)
    )
    pooling = modules.Pooling.load(str(directory), subfolder="1_Pooling", local_files_only=True)
    # The library initializes missing weights at random, so its model is replaced by a checked one.
    model, _ = load_encoder_model(view, "text", directory, eager_attention, transformer.config)
    transformer.model = model
    config = read_json(directory / "config_sentence_transformers.json")
    default_prompt = (config.get("prompts") or {}).get(config.get("default_prompt_name"))
    prompt = default_prompt if view.prompt is None else view.prompt

    def preprocess(texts: list[str], max_length: int) -> dict[str, Any]:
        options = {
            "text": {"padding": False, "max_length": max_length},
            "common": {"return_tensors": None},
        }
        return transformer.preprocess(texts, prompt=prompt, processing_kwargs=options)

    default_length = min(transformer.max_seq_length, _MAX_SENTENCE_LENGTH)
    max_length = _resolve_max_length(view, default_length, get_context_length(model))
    tokenizer = TextTokenizer(
        transformer.tokenizer,
        lambda texts, length: preprocess(texts, length)["input_ids"],
        max_length,
        prompt or "",
    )
    backbone = _build_backbone(view, model, tokenizer)
    backbone.pooling = _POOLING_BY_MODE.get(pooling.pooling_mode, "mean")
    if not pooling.include_prompt and view.blocks and view.prompt is not None and not view.pooling:
        raise InputError(
            f"{view.name} excludes the prompt from its pooling, and prompt={view.prompt!r} does "
            "not reach the tuned blocks. Remove the prompt, or set the module's pooling."
        )
    if pooling.pooling_mode not in _POOLING_BY_MODE or not pooling.include_prompt:
        prompt_length = preprocess(["a"], max_length).get("prompt_length", 0)
        backbone.pooler = SentencePooling(pooling, prompt_length)
    return backbone


def _resolve_max_length(view: EncoderConfig, default_length: int, context_length: int) -> int:
    if (view.max_length or 0) > context_length:
        raise InputError(
            f"max_length={view.max_length} is too long: {view.name} reads {context_length} tokens "
            "at most."
        )
    return view.max_length or min(default_length, context_length)


def _build_backbone(view: EncoderConfig, model: Any, prepare: TextTokenizer) -> Backbone:
    tokenizer = prepare.tokenizer
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{view.name} has no tokenizer. Save one there with save_pretrained.")
    tokenizer.truncation_side = view.truncation_side or tokenizer.truncation_side
    model.config.use_cache = False

    def run_model(x: Any, **options: Any) -> Any:
        return model(**{"attention_mask": torch.ones_like(x["input_ids"])} | x, **options)

    prepare.joins_pairs = causal = is_causal(model)
    prepare.uses_type_ids = (
        "token_type_ids" in tokenizer.model_input_names
        and "token_type_ids" in inspect.signature(model.forward).parameters
        and getattr(model.config, "type_vocab_size", 0) > 1
    )
    backbone = Backbone(
        view,
        model,
        prepare,
        pooling="last" if causal else "mean",
        compute_states=lambda x: run_model(x).last_hidden_state,
        causal=causal,
        max_length=prepare.max_length,
    )
    if model.config.model_type not in _RECURRENT_MODEL_TYPES:
        backbone.compute_hidden_states = lambda x: (
            run_model(x, output_hidden_states=True).hidden_states
        )
    return backbone


def _pad_for_siglip(backbone: Backbone, tokenizer: Any) -> None:
    """SigLIP is trained on texts padded to its context length, and pools the last position."""
    model: Any = backbone.model
    length = model.config.max_position_embeddings

    def run_model(ids: Tensor) -> Any:
        padding = (0, length - ids.shape[1])
        has_mask = "attention_mask" in tokenizer.model_input_names
        mask = functional.pad(torch.ones_like(ids), padding) if has_mask else None
        return model(
            functional.pad(ids, padding, value=tokenizer.pad_token_id), attention_mask=mask
        )

    backbone.compute_states = lambda x: run_model(x["input_ids"]).last_hidden_state
    backbone.pooler, backbone.padded_length = ProjectedLastToken(model.head), length


def _apply_legacy_defaults(backbone: Backbone, pooling_config: dict[str, Any]) -> None:
    """Set the `causal` and `pooling` of `version=1`."""
    modules = backbone.model.modules()
    backbone.causal = any(getattr(module, "is_causal", False) is True for module in modules)
    backbone.pooling = "last" if backbone.causal else "mean"
    if pooling_config:
        flags = {"cls": "cls_token", "max": "max_tokens", "lasttoken": "lasttoken"}
        modes = [mode for mode in flags if pooling_config.get("pooling_mode") == mode]
        modes += [mode for mode in flags if pooling_config.get(f"pooling_mode_{flags[mode]}")]
        backbone.pooling = _POOLING_BY_MODE[modes[0]] if modes else "mean"
