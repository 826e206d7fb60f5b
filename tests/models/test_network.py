import copy
import json
import math
import shutil

import lightning
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader

from w2s_torch.models import LoRA, Pretrained, PretrainedNetwork
from w2s_torch.utils.errors import InputError
from w2s_torch.utils.serializable import SerializableConfig


def compute_scores(network, samples):
    return network(network.prepare_rows(getattr(samples, network.kind)).get_batch())


@pytest.mark.parametrize("output_count", [1, 5])
def test_task_sets_the_outputs_and_first_loss_is_log_k(save_model, samples, output_count):
    network = PretrainedNetwork(Pretrained(save_model("gpt2")), "text", output_count)
    scores = compute_scores(network, samples)
    assert torch.equal(scores, torch.zeros(7, output_count))
    loss = cross_entropy(scores, torch.zeros(7, dtype=torch.long))
    assert loss.item() == pytest.approx(math.log(output_count))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_checkpoint_trains_in_float32(save_model, dtype):
    network = PretrainedNetwork(Pretrained(save_model("llama", dtype), LoRA()), "text", 1)
    assert {parameter.dtype for parameter in network.parameters()} == {torch.float32}


@pytest.mark.parametrize("model_type", ["llama", "bert"])  # Llama's only dropout is functional
def test_dropout_applies_only_when_requested_and_training(build_network, samples, model_type):
    def is_deterministic(network):
        return torch.equal(compute_scores(network, samples), compute_scores(network, samples))

    assert is_deterministic(build_network(model_type).train())
    network = build_network(model_type, dropout=True)
    assert not is_deterministic(network.train())
    assert is_deterministic(network.eval())


def test_fused_gelu_survives_mode_changes(build_network, samples):
    network = build_network("gpt2", dropout=True).train().eval()
    stack, nodes = [compute_scores(network, samples).grad_fn], set()
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.add(node)
            stack.extend(parent for parent, _ in node.next_functions)
    assert sum(node.name() == "_TanhGeluBackward" for node in nodes) == 2


def test_build_depends_on_its_seed_alone(save_model):
    config, generator_state = Pretrained(save_model("bert"), LoRA()), torch.get_rng_state()
    first = PretrainedNetwork(config, "text", 2, seed=1).get_trained_state()
    assert torch.equal(torch.get_rng_state(), generator_state)
    torch.rand(1)
    with torch.inference_mode():
        assert_close(PretrainedNetwork(config, "text", 2, seed=1).get_trained_state(), first)
    other = PretrainedNetwork(config, "text", 2, seed=2).get_trained_state()
    assert all(not torch.equal(first[name], other[name]) for name in first if "lora_A" in name)


def test_lora_targets_select_layers(save_model):
    network = PretrainedNetwork(Pretrained(save_model("llama"), LoRA(targets="q_proj")), "text", 1)
    assert network.lora_targets == ["layers.0.self_attn.q_proj", "layers.1.self_attn.q_proj"]
    assert len(network.get_trained_state()) == 5


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"lora": LoRA(targets=["q_proj", "query"])}, "text", "'query', which is no layer"),
        ({"lora": 8}, "text", "lora=8"),
        ({"max_length": 1000}, "text", "max_length=1000"),
        ({"max_length": 1}, "text", "no room"),
        ({"size": 32}, "text", "size does not apply"),
        ({"pooling": "sum"}, "text", "pooling=sum"),
        ({"dropout": 0.1}, "text", "True or False"),
        ({}, "image", "does not encode images"),
    ],
)
def test_invalid_settings_are_refused(save_model, settings, kind, message):
    with pytest.raises(InputError, match=message):
        PretrainedNetwork(Pretrained(save_model("llama"), **settings), kind, 1)


def test_config_survives_json():
    config = Pretrained("a/b", LoRA(4, 8, ["q_proj"]), max_length=9, revision="main")
    assert SerializableConfig.from_description(json.loads(json.dumps(config.describe()))) == config


@pytest.mark.parametrize(("model_type", "lora"), [("bert", True), ("gpt2", False), ("vit", True)])
def test_restored_network_has_the_same_scores(build_network, samples, model_type, lora):
    network = build_network(model_type, lora, **{"max_length": 9} if model_type != "vit" else {})
    description, state = json.loads(json.dumps(network.describe())), network.get_trained_state()
    assert all("lora_" in name or name.startswith("head.") for name in state) is lora
    restored = PretrainedNetwork.restore(description, state)
    assert torch.equal(compute_scores(restored, samples), compute_scores(network, samples))
    del state["head.output.weight"]
    with pytest.raises(InputError, match=r"head\.output\.weight"):
        restored.load_trained_state(state)


def test_changed_base_model_is_refused(save_model, tmp_path):
    directory = shutil.copytree(save_model("llama"), tmp_path / "model")
    network = PretrainedNetwork(Pretrained(directory, LoRA()), "text", 1)
    description = network.describe()
    shutil.copytree(save_model("llama", torch.bfloat16), directory, dirs_exist_ok=True)
    with pytest.raises(InputError, match="digest"):
        PretrainedNetwork.restore(description, network.get_trained_state())


def test_deep_copy_shares_no_weights(build_network, randomize, samples):
    network = build_network("resnet")
    expected, clone = compute_scores(network, samples), copy.deepcopy(network)
    randomize(network)
    assert torch.equal(compute_scores(clone, samples), expected)


class Classifier(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch):
        return cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.network.get_parameter_groups(lr=0.1, head_lr=0.3))


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_lightning_accumulation_equals_one_large_batch(build_network, samples):
    states = []
    for batch_size in (6, 2):
        network = build_network("gpt2", lora=True)
        initial_state, rows = network.get_trained_state(), network.prepare_rows(samples.text)

        def collate(indices, rows=rows):
            return rows.get_batch(indices), torch.tensor(indices) % 3

        trainer = lightning.Trainer(
            accelerator="cpu", barebones=True, max_epochs=2, accumulate_grad_batches=6 // batch_size
        )
        trainer.fit(Classifier(network), DataLoader(range(6), batch_size, collate_fn=collate))
        states.append(network.get_trained_state())
    assert_close(*states)
    assert all(not torch.equal(states[0][name], initial_state[name]) for name in initial_state)


@pytest.mark.parametrize("model_type", ["bert", "dinov2"])  # an unused pooler, and a mask token
def test_ddp_finds_no_unused_parameter(build_network, samples, tmp_path, model_type):
    network = build_network(model_type, gradient_checkpointing=True)
    batch = network.prepare_rows(getattr(samples, network.kind)).get_batch()
    parameters = list(network.get_trainable_parameters().values())
    expected = torch.autograd.grad(2 * network(batch).sum(), parameters)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(network)
        for _ in range(2):
            wrapped(batch).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close([parameter.grad for parameter in parameters], list(expected))
