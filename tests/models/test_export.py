import errno

import peft
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from w2s_torch.models import LoRA, Pretrained, PretrainedNetwork
from w2s_torch.models.export import export_network
from w2s_torch.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def check_logits(network, inputs, logits):
    expected = network(network.prepare_rows(inputs).get_batch())
    assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def tokenize(directory, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    return tokenizer(texts, padding=True, truncation=True, return_tensors="pt")


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        *((name, False) for name in ("bert", "roberta", "distilbert", "albert", "mpnet", "llama")),
        ("gpt2", True),
    ],
)
def test_transformers_loads_a_text_classifier(build_network, samples, tmp_path, model_type, lora):
    network = build_network(model_type, lora, max_length=9)
    export_network(network, tmp_path, merge=lora)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    check_logits(network, samples.text, model(**tokenize(tmp_path, samples.text)).logits)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "gpt2"])
def test_peft_loads_an_adapter(build_network, samples, tmp_path, model_type):
    network = build_network(model_type, lora=True, output_count=1)
    export_network(network, tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    logits = [model(**tokenize(tmp_path, [text])).logits for text in samples.text]
    check_logits(network, samples.text, torch.cat(logits))


def test_model_without_a_classifier_gets_a_head_file(build_network, samples, tmp_path):
    network = build_network("t5")
    export_network(network, tmp_path)
    model = transformers.T5EncoderModel.from_pretrained(tmp_path)
    head = load_file(tmp_path / "head.safetensors")
    features = torch.cat([model(**tokenize(tmp_path, [text]))[0].mean(1) for text in samples.text])
    check_logits(network, samples.text, features @ head["output.weight"].T + head["output.bias"])


@pytest.mark.parametrize(
    ("model_type", "lora", "size"),
    [("vit", False, None), ("vit", True, None), ("dinov2", False, None), ("resnet", False, 24)],
)
def test_transformers_loads_an_image_classifier(
    build_network, samples, tmp_path, model_type, lora, size
):
    network = build_network(model_type, lora, size=size)
    export_network(network, tmp_path)
    directory = network.path if lora else tmp_path
    model = transformers.AutoModelForImageClassification.from_pretrained(directory, num_labels=3)
    model = peft.PeftModel.from_pretrained(model, tmp_path) if lora else model
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    pixels = processor([Image.fromarray(image) for image in samples.image], return_tensors="pt")
    check_logits(network, samples.image, model(**pixels).logits)


@pytest.mark.parametrize(("name", "lora"), [("test_resnet", None), ("test_vit", LoRA(2))])
def test_timm_loads_a_classifier(randomize, samples, tmp_path, name, lora):
    torch.manual_seed(0)
    timm.models._hub.save_for_hf(
        timm.create_model(name), tmp_path / "base", safe_serialization=True
    )
    network = randomize(PretrainedNetwork(Pretrained(tmp_path / "base", lora, size=32), "image", 3))
    export_network(network, tmp_path / "export")
    model = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    pixels = torch.stack([transform(Image.fromarray(image)) for image in samples.image])
    check_logits(network, samples.image, model(pixels))


def test_torchvision_loads_a_classifier(randomize, samples, tmp_path):
    torch.manual_seed(0)
    name, weights = "shufflenet_v2_x0_5", tmp_path / "base.safetensors"
    save_file(torchvision.models.get_model(name).state_dict(), weights)
    config = Pretrained(f"torchvision/{name}", LoRA(2), size=32, weights=weights)
    network = randomize(PretrainedNetwork(config, "image", 3))
    export_network(network, tmp_path / "export")
    model = torchvision.models.get_model(name, num_classes=3).eval()
    model.load_state_dict(load_file(tmp_path / "export" / "model.safetensors"))
    check_logits(network, samples.image, model(network.prepare_rows(samples.image).get_batch()))


def test_export_replaces_an_export_but_no_other_model(build_network, tmp_path):
    network = build_network("gpt2", lora=True)
    export_network(network, tmp_path)
    export_network(network, tmp_path, merge=True)
    assert not (tmp_path / "adapter_config.json").exists()
    with pytest.raises(InputError, match="another model"):
        export_network(network, network.path)


def test_failed_export_leaves_the_earlier_export(build_network, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    network = build_network("gpt2")
    export_network(network, tmp_path)
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        export_network(network, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected
