"""Features against those of each model's own library."""

import json

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

from w2s_torch import InputError
from w2s_torch.encoders import Images, Texts, build_trainable_blocks, encode, make_encoder

TEXTS = ["red green blue yes <eos>", "no <eos>", "green green red blue no red <eos>"]
PIXELS = np.random.default_rng(0).integers(256, size=(3, 32, 48, 3), dtype=np.uint8)
IMAGES = [Image.fromarray(pixels) for pixels in PIXELS]
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
VIT |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
POOLINGS = {
    "mean": lambda output: output.last_hidden_state.mean(1),
    "last": lambda output: output.last_hidden_state[:, -1],
    "cls": lambda output: output.last_hidden_state[:, 0],
    "pooler": lambda output: output.pooler_output.flatten(1),
}
TEXT_MODELS = {
    "AlbertModel": ("mean", {"embedding_size": 8, "num_hidden_layers": 3}),
    "BertModel": ("mean", {}),
    "DebertaV2Model": ("mean", {}),
    "DistilBertModel": ("mean", {"hidden_dim": 16}),
    "MPNetModel": ("mean", {}),
    "ModernBertModel": ("mean", {"cls_token_id": 0, "sep_token_id": 8}),
    "RobertaModel": ("mean", {}),
    "T5EncoderModel": ("mean", {"d_kv": 8, "d_ff": 16}),
    "XLNetModel": ("mean", {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 16}),
    "BloomModel": ("last", {}),
    "GPT2Model": ("last", {}),
    "LlamaModel": ("last", {}),
    "MambaModel": ("last", {}),
    "MptModel": ("last", {}),
    "RwkvModel": ("last", {}),
    "XGLMModel": ("last", {"ffn_dim": 16}),
    "CLIPTextModel": ("pooler", {}),
    "SiglipTextModel": ("pooler", {"max_position_embeddings": 12}),
}
IMAGE_MODELS = {
    "BeitModel": ("pooler", VIT | {"use_mean_pooling": True}),
    "CLIPVisionModel": ("pooler", VIT),
    "ConvNextModel": ("pooler", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "Dinov2Model": ("pooler", VIT),
    "SiglipVisionModel": ("pooler", VIT),
    "Siglip2VisionModel": ("pooler", VIT | {"num_patches": 16}),
    "ViTMAEModel": ("cls", VIT),
    "ViTModel": ("cls", VIT),
}


def encode_float32(inputs, name, **settings):
    return encode(inputs, name, precision="float32", **settings)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("class_name", [*TEXT_MODELS, *IMAGE_MODELS])
def test_features_equal_those_of_transformers(class_name, request, transformers, model_directory):
    pooling, config = (TEXT_MODELS | IMAGE_MODELS)[class_name]
    if class_name in TEXT_MODELS:
        model = request.getfixturevalue("save_text_model")(class_name, **config)
        tokenizer, inputs = request.getfixturevalue("tokenizer"), Texts(TEXTS)
        padding = {"padding": "max_length", "max_length": 12} if "Siglip" in class_name else {}
        batches = [tokenizer(text, return_tensors="pt", **padding) for text in TEXTS]
    else:
        model, inputs = request.getfixturevalue("save_model")(class_name, **config), Images(PIXELS)
        model.config.mask_ratio = 0.0  # in the reference only
        processor = transformers.ViTImageProcessor(size=SQUARE)
        if "Siglip2" in class_name:
            processor = transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=20)
        processor.save_pretrained(model_directory)
        batches = [processor(image, return_tensors="pt") for image in IMAGES]
    outputs = [model(**batch, output_hidden_states=True) for batch in batches]
    expected = torch.cat([POOLINGS[pooling](output) for output in outputs])
    assert_close(encode_float32(inputs, model_directory), expected)

    index = 0 if class_name in ("MambaModel", "RwkvModel") else 1  # these omit the embeddings
    rows = []
    for batch, output in zip(batches, outputs, strict=True):
        states = output.hidden_states[index][0]
        states = states.flatten(1).T if states.ndim == 3 else states
        mask = batch.get("attention_mask", batch.get("pixel_attention_mask"))
        rows.append((states if mask is None else states[mask[0].bool()]).mean(0))
    actual = encode_float32(inputs, model_directory, layer=1, pooling="mean")
    assert_close(actual, torch.stack(rows))


SENTENCE_MODELS = {
    "weightedmean": {"pooling": {"pooling_mode": "weightedmean"}},
    "sqrt": {"pooling": {"pooling_mode": "mean_sqrt_len_tokens"}},
    "several": {"pooling": {"pooling_mode": ["max", "cls", "mean"]}},
    "lowercase": {"transformer": {"do_lower_case": True, "max_seq_length": 1024}},
    "prompt": {"prompts": {"query": "query: "}, "default_prompt_name": "query"},
    "excluded_prompt": {
        "prompts": {"query": "query: "},
        "default_prompt_name": "query",
        "pooling": {"include_prompt": False},
    },
}


@pytest.mark.parametrize("case", SENTENCE_MODELS)
def test_features_equal_those_of_sentence_transformers(case, save_sentence_model, model_directory):
    model = save_sentence_model(**SENTENCE_MODELS[case])
    texts = ["RED Green blue", "no yes", "red " * 600 + "blue " * 600]
    expected = model.encode(texts, convert_to_tensor=True)
    assert_close(encode_float32(Texts(texts), model_directory), expected)
    activations = encode_float32(Texts(texts[:2]), model_directory, blocks=1)
    assert_close(build_trainable_blocks(str(model_directory), 1)(activations), expected[:2])


def test_prompt_overrides_the_default_prompt(save_sentence_model, model_directory):
    model = save_sentence_model(**SENTENCE_MODELS["prompt"])
    for prompt in ("", "yes yes "):
        expected = model.encode(TEXTS, prompt=prompt, convert_to_tensor=True)
        assert_close(encode_float32(Texts(TEXTS), model_directory, prompt=prompt), expected)


def test_roberta_context_excludes_reserved_positions(save_text_model, model_directory):
    model = save_text_model("RobertaModel", max_position_embeddings=12)
    expected = model(torch.full((1, 10), 2)).last_hidden_state.mean(1)
    assert_close(encode_float32(Texts(["red " * 40]), model_directory), expected)


@pytest.mark.parametrize("class_name", ["SiglipModel", "CLIPModel"])
def test_trainable_blocks_select_tower_by_row_shape(
    class_name, save_model, tokenizer, transformers, model_directory
):
    text_config = VIT | {"vocab_size": 9, "max_position_embeddings": 12, "eos_token_id": 8}
    save_model(class_name, text_config=text_config, vision_config=VIT)
    transformers.ViTImageProcessor(size=SQUARE).save_pretrained(model_directory)
    tokenizer.model_input_names = ["input_ids"]  # as in SigLIP's published tokenizers
    tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
    tokenizer.save_pretrained(model_directory)
    for inputs in (Images(PIXELS), Texts(TEXTS)):
        activations = encode_float32(inputs, model_directory, blocks=1)
        module = build_trainable_blocks(str(model_directory), 1, shape=activations.shape[1:])
        assert_close(module(activations), encode_float32(inputs, model_directory))


@pytest.mark.parametrize("name", ["googlenet", "shufflenet_v2_x0_5"])
def test_torchvision_pools_the_final_map_and_refuses_layer(name, tmp_path):
    torch.manual_seed(0)
    options = {"init_weights": False} if name == "googlenet" else {}
    state = torchvision.models.get_model(name, **options).state_dict()
    save_file(state, tmp_path / "weights.safetensors")
    inputs, name = Images(PIXELS[:1]), f"torchvision/{name}"
    settings = {"weights": str(tmp_path / "weights.safetensors"), "size": 64}
    view = {"name": name, "precision": "float32", "pooling": "mean", **settings}
    encoder = make_encoder(view, "image")
    backbone = encoder.backbone
    with torch.no_grad():
        expected = backbone.model(backbone.prepare(inputs))
    assert_close(encoder(inputs)[:] / expected.max(), expected / expected.max())
    with pytest.raises(InputError, match="layer=1 is not supported"):
        backbone.compute_features(backbone.prepare(inputs), 1, None)


def test_nondeterministic_encoder_is_refused(save_text_model, model_directory):
    save_text_model()
    encoder = make_encoder(str(model_directory), "text")
    encoder.backbone.model.embeddings.dropout.train()
    with pytest.raises(InputError, match="not deterministic"):
        encoder(Texts(TEXTS))
    assert encoder.encoded_row_count == 0


def test_changed_adapter_is_encoded_again(save_text_model, tokenizer, model_directory):
    peft = pytest.importorskip("peft")
    for seed in (1, 2):
        model = save_text_model()
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, target_modules=["value"], init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval().requires_grad_(False)
        model.save_pretrained(model_directory)
        expected = model(**tokenizer(TEXTS[0], return_tensors="pt")).last_hidden_state.mean(1)
        assert_close(encode_float32(Texts(TEXTS[:1]), model_directory), expected)


@pytest.mark.parametrize("save_fixture", ["save_text_model", "save_sentence_model"])
def test_hub_kernel_in_model_config_is_not_loaded(
    save_fixture, request, model_directory, monkeypatch
):
    request.getfixturevalue(save_fixture)()
    expected = encode_float32(Texts(TEXTS), model_directory)
    config_path = model_directory / "config.json"
    config = json.loads(config_path.read_text())
    config["attn_implementation"] = "kernels-community/flash-attn2"
    config_path.write_text(json.dumps(config))

    def fail_on_load(name, *args, **kwargs):
        pytest.fail(f"The kernel {name} was requested.")

    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", fail_on_load)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", fail_on_load)
    encoder = make_encoder({"name": str(model_directory), "precision": "float32"}, "text")
    assert_close(encoder(Texts(TEXTS))[:], expected)
    assert not encoder.backbone.model.use_kernels
