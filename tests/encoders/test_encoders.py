import json
import shutil

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.feature_extraction.text import TfidfVectorizer

from w2s_torch import InputError
from w2s_torch.encoders import (
    EncoderConfig,
    Images,
    Texts,
    build_trainable_blocks,
    encode,
    make_encoder,
)

PIXELS = np.random.default_rng(0).integers(256, size=(5, 40, 48, 3), dtype=np.uint8)
PIL_IMAGES = [Image.fromarray(pixels) for pixels in PIXELS]
TEXTS = [
    "good",
    "the plot was very dull",
    "a fine film",
    "very very poor",
    "the film was a bad film",
]


def encode_float32(inputs, name, **settings):
    return encode(inputs, str(name), precision="float32", **settings)


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    model, path = torchvision.models.resnet18().eval(), tmp_path_factory.mktemp("tv") / "r.pth"
    torch.save(model.state_dict(), path)
    model.fc = torch.nn.Identity()
    return model, str(path)


def test_pixels_and_pooled_pixels():
    full_output = torch.from_numpy(PIXELS / 255).float().permute(0, 3, 1, 2)
    torch.testing.assert_close(encode(Images(PIXELS), "pixels", flatten=False), full_output)
    blocks = full_output.reshape(5, 3, 4, 10, 4, 12).mean((3, 5)).flatten(1)
    torch.testing.assert_close(encode(Images(full_output.numpy()), "pooled", size=4), blocks)


def test_random_encoder_is_independent_of_batch_and_global_seed():
    batched = encode(Images(PIXELS), "random", features=50)
    torch.manual_seed(5)
    assert batched.shape == (5, 50)
    assert_close(encode(Images(PIXELS[3:4]), "random", features=50), batched[3:4])


def test_tfidf_matches_sklearn_after_json_round_trip():
    encoder = make_encoder("tfidf", "text")
    encoder.fit(Texts(TEXTS[:4]))
    restored = make_encoder("tfidf", "text", json.loads(json.dumps(encoder.state)))
    expected = TfidfVectorizer(sublinear_tf=True).fit(TEXTS[:4]).transform(TEXTS).toarray()
    np.testing.assert_allclose(restored(Texts(TEXTS))[:], expected, rtol=1e-6)


def test_image_decoding_applies_exif_bit_depth_and_alpha(tmp_path):
    gray = PIXELS[0, ..., 0]
    rotated = Image.Exif()
    rotated[0x0112] = 6
    Image.fromarray(np.rot90(gray)).save(tmp_path / "rotated.png", exif=rotated)
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([0 * gray, 255 - gray])).save(tmp_path / "ink.png")
    for pixels in Images(sorted(tmp_path.glob("*.png"))).resize_to_array(gray.shape).items:
        np.testing.assert_allclose(pixels.astype(int), gray, atol=1)


def test_features_match_torchvision(resnet):
    transform = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    expected = resnet[0](torch.stack([transform(image) for image in PIL_IMAGES[:2]]))
    assert_close(
        encode_float32(Images(PIXELS[:2]), "torchvision/resnet18", weights=resnet[1]), expected
    )


def test_legacy_densenet_parameter_names_load(tmp_path):
    state = torchvision.models.densenet121().state_dict()
    legacy_state = {
        key.replace("norm1", "norm.1").replace("conv2", "conv.2"): state[key] for key in state
    }
    torch.save(legacy_state, tmp_path / "d.pth")
    weights = str(tmp_path / "d.pth")
    assert encode_float32(
        Images(PIXELS), "torchvision/densenet121", weights=weights, size=32
    ).shape == (
        5,
        1024,
    )


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_features_match_timm(models, name):
    import timm

    model = timm.create_model(name).eval()
    model.load_state_dict(load_file(models / name / "model.safetensors"))
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    states = model.forward_features(torch.stack([transform(image) for image in PIL_IMAGES]))
    assert_close(
        encode_float32(Images(PIXELS), models / name), model.forward_head(states, pre_logits=True)
    )


def test_vit_uses_class_token_instead_of_untrained_pooler(models):
    from transformers import AutoImageProcessor, AutoModel

    batch = AutoImageProcessor.from_pretrained(models / "vit")(PIL_IMAGES, return_tensors="pt")
    output = AutoModel.from_pretrained(models / "vit")(**batch, output_hidden_states=True)
    assert_close(encode_float32(Images(PIXELS), models / "vit"), output.last_hidden_state[:, 0])
    middle = encode_float32(Images(PIXELS), models / "vit", layer=1, pooling="mean")
    assert_close(middle, output.hidden_states[1].mean(1))


POOLINGS = {
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "cls": lambda x: x[0],
    "last": lambda x: x[-1],
}


@pytest.mark.parametrize(
    ("name", "default_pooling"), [("bert", "mean"), ("gpt2", "last"), ("llama", "last")]
)
def test_text_features_match_unbatched_reference(models, name, default_pooling):
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(models / name)
    tokenizer = AutoTokenizer.from_pretrained(models / name)
    tokens = [torch.tensor([tokenizer(text)["input_ids"]]) for text in TEXTS]
    states = [model(ids, output_hidden_states=True).hidden_states for ids in tokens]
    for layer, pooling in [(None, None), (0, "max"), (-2, "mean"), (3, "cls")]:
        expected = [
            POOLINGS[pooling or default_pooling](hidden_states[-1 if layer is None else layer][0])
            for hidden_states in states
        ]
        actual = encode_float32(Texts(TEXTS), models / name, layer=layer, pooling=pooling)
        assert_close(actual, torch.stack(expected))


def test_empty_and_overlong_texts(models):
    features = encode_float32(Texts(["", "good " * 32 + "bad", "good " * 32]), models / "gpt2")
    assert features.isfinite().all()
    assert_close(features[1:2], features[2:])


@pytest.mark.parametrize("name", ["bert", "test_resnet"])
def test_bfloat16_is_close_to_float32_and_batch_independent(models, name):
    inputs = Texts(TEXTS) if name == "bert" else Images(PIXELS)
    encoder = make_encoder({"name": str(models / name), "precision": "bfloat16"}, inputs.kind)
    batched = encoder(inputs, cache=False)[:]
    unbatched = torch.cat([encoder(inputs.select([row]), cache=False)[:] for row in range(5)])
    assert_close(unbatched, batched, 2e-3)
    assert_close(batched, encode_float32(inputs, models / name), 3e-2)


@pytest.mark.parametrize("name", ["bert", "gpt2", "vit", "test_vit", "test_resnet", "torchvision"])
def test_trainable_blocks_reproduce_full_model(models, resnet, name):
    inputs = Texts(TEXTS) if name in ("bert", "gpt2") else Images(PIXELS)
    settings = {} if inputs.kind == "text" else {"size": 64}
    if name == "torchvision":
        name, settings = "torchvision/resnet18", {**settings, "weights": resnet[1]}
    else:
        name = str(models / name)
    module = build_trainable_blocks(name, 2, **settings)
    full_output = encode_float32(inputs, name, **settings)
    assert_close(module(encode_float32(inputs, name, blocks=2, **settings)), full_output)
    assert (
        module.features == full_output.shape[1] and len(module.blocks) == 2 and not module.training
    )


def test_unsupported_trainable_blocks_raise(models):
    with pytest.raises(InputError, match="cannot run apart"):
        build_trainable_blocks(str(models / "llama"), 1)


def test_cache_key_depends_on_weights_and_settings_but_not_path(models, tmp_path):
    def count_cache_misses(directory, **settings):
        encoder = make_encoder({"name": str(directory), **settings}, "text")
        encoder(Texts(TEXTS))
        assert ("backbone" in vars(encoder)) == bool(
            encoder.encoded_row_count
        )  # a hit loads no model
        return encoder.encoded_row_count

    copied_directory = shutil.copytree(models / "bert", tmp_path / "copy")
    assert [
        count_cache_misses(models / "bert"),
        count_cache_misses(copied_directory),
        count_cache_misses(copied_directory, layer=1),
    ] == [5, 0, 5]
    weights = load_file(copied_directory / "model.safetensors")
    save_file(
        {name: 2 * value for name, value in weights.items()}, copied_directory / "model.safetensors"
    )
    assert count_cache_misses(copied_directory) == 5


def test_missing_or_truncated_weights_raise(models, tmp_path):
    weights_path = shutil.copytree(models / "bert", tmp_path / "copy") / "model.safetensors"
    save_file(
        {k: v for k, v in load_file(weights_path).items() if "layer.2" not in k}, weights_path
    )
    with pytest.raises(InputError, match="lacks the weights"):
        encode_float32(Texts(TEXTS), weights_path.parent)
    weights_path.write_bytes(weights_path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be loaded"):
        encode_float32(Texts(TEXTS), weights_path.parent)


def test_download_error_describes_manual_download(monkeypatch, tmp_path):
    def raise_network_error(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr(
        pytest.importorskip("huggingface_hub"), "snapshot_download", raise_network_error
    )
    monkeypatch.setattr(torch.hub, "download_url_to_file", raise_network_error)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(InputError, match=r"(?s)some/model.*no route.*hf download some/model"):
        encode(Texts(TEXTS), "some/model")
    with pytest.raises(InputError, match=r"Fetch https://.*resnet18.*save it as .*checkpoints"):
        encode(Images(PIXELS), "torchvision/resnet18")


def test_invalid_input_kind_or_setting_raises(models):
    for inputs, name, settings, message in [
        (Texts(TEXTS), "pooled", {}, "takes no texts"),
        (Images(PIXELS), "pixels", {"layer": 2}, "layer does not apply"),
        (Images(PIXELS), "pixels", {"sise": 2}, "sise is unknown"),
        (Images(PIXELS), "torchvision/resnet19", {}, "unknown"),
        (Images(PIXELS), models / "bert", {}, "does not encode images"),
        (Images(PIXELS), models / "absent", {}, "does not exist"),
        (Images(PIXELS), models / "test_resnet", {"pooling": "cls"}, "needs tokens"),
        (Texts(TEXTS), models / "bert", {"layer": 4}, "Use 0 to 3"),
        (Texts(TEXTS), models / "bert", {"max_length": 99}, "reads 32"),
    ]:
        with pytest.raises(InputError, match=message):
            encode(inputs, str(name), **settings)


def test_changing_name_resets_other_settings():
    view = EncoderConfig("some/model", size=96)
    assert view.with_settings({"blocks": 2, "size": None}) == EncoderConfig(
        "some/model", size=96, blocks=2
    )
    assert view.with_settings({"name": "pixels", "flatten": False}) == EncoderConfig(
        "pixels", flatten=False
    )


@pytest.mark.pretrained
def test_minilm_matches_masked_mean_reference():
    transformers = pytest.importorskip("transformers")
    encoder = make_encoder("sentence-transformers/all-MiniLM-L6-v2", "text")
    try:
        directory = encoder.model_path
    except InputError as error:
        pytest.skip(str(error))
    batch = transformers.AutoTokenizer.from_pretrained(directory)(
        TEXTS, padding=True, return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(directory)(**batch).last_hidden_state
    mask = batch["attention_mask"][..., None]
    assert_close(encoder(Texts(TEXTS))[:], (states * mask).sum(1) / mask.sum(1), 2e-2)
