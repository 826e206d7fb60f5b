"""Scores and gradients against a plain padded loop over transformers' and peft's own modules."""

import peft
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from w2s_torch.models import attention, layers

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
LABELS = torch.tensor([0, 2, 1, 1, 0, 2, 1])


def load_reference(network):
    model = transformers.AutoModel.from_pretrained(network.path, attn_implementation="eager")
    model = model.encoder if model.config.model_type == "t5" else model
    if network.config.lora:
        config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=network.lora_targets)
        peft.inject_adapter_in_model(config, model)
    model.load_state_dict(network.features.model.state_dict())
    return model.eval()


def compute_reference_features(model, network, inputs, pooling, padding_side="right"):
    if network.kind == "image":
        processor = transformers.AutoImageProcessor.from_pretrained(network.path)
        output = model(**processor([Image.fromarray(x) for x in inputs], return_tensors="pt"))
        return output.last_hidden_state[:, 0] if pooling == "cls" else output[1].flatten(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(network.path, padding_side=padding_side)
    batch = tokenizer(inputs, padding=True, return_tensors="pt")
    mask = batch["attention_mask"]
    if padding_side == "left":
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    states = model(**batch).last_hidden_state
    pool = {
        "cls": lambda row: row[0],
        "last": lambda row: row[-1],
        "mean": lambda row: row.mean(0),
        "max": lambda row: row.amax(0),
    }[pooling]
    return torch.stack([pool(row[keep.bool()]) for row, keep in zip(states, mask, strict=True)])


def compute_gradients(network, scores):
    parameters = network.get_trainable_parameters()
    gradients = torch.autograd.grad(cross_entropy(scores, LABELS), list(parameters.values()))
    return dict(zip(parameters, gradients, strict=True))


def check_against_reference(network, inputs, pooling):
    scores = network(network.prepare_rows(inputs).get_batch())
    gradients = compute_gradients(network, scores)
    reference = load_reference(network)
    expected = network.head(compute_reference_features(reference, network, inputs, pooling))
    cross_entropy(expected, LABELS).backward()
    parameters = [
        *reference.named_parameters("features.model"),
        *network.head.named_parameters("head"),
    ]
    assert_close(scores, expected, atol=1e-5, rtol=1e-4)
    expected_gradients = {name: p.grad for name, p in parameters if p.grad is not None}
    assert_close(gradients, expected_gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("model_type", "pooling", "is_packed"),
    [
        ("bert", "cls", True),
        ("gpt2", "last", True),
        ("llama", "last", True),
        ("qwen2", "last", True),
        ("t5", "mean", False),
        ("vit", "cls", None),
        ("resnet", "mean", None),
    ],
)
def test_gradients_equal_padded_loop(build_network, samples, model_type, pooling, is_packed, lora):
    network = build_network(model_type, lora)
    assert getattr(network.features, "is_packed", None) is is_packed
    assert getattr(network.features, "prunes_last_block", None) is is_packed
    check_against_reference(network, getattr(samples, network.kind), pooling)


@pytest.mark.parametrize(
    ("model_type", "pooling", "is_packed", "prunes_last_block"),
    [
        ("roberta", "cls", True, True),  # positions start at 2
        ("distilbert", "cls", True, True),
        ("bert", "mean", True, False),
        ("gpt2", "max", True, False),
        ("albert", "cls", True, False),  # every layer is the last block
        ("mpnet", "cls", False, False),  # it ignores the attention interface
        ("mistral", "last", False, False),  # its window is shorter than max_length
    ],
)
def test_each_architecture_gets_a_correct_path(
    build_network, samples, model_type, pooling, is_packed, prunes_last_block
):
    network = build_network(model_type, pooling=pooling)
    assert network.features.is_packed is is_packed
    assert network.features.prunes_last_block is prunes_last_block
    check_against_reference(network, samples.text, pooling)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_shared_prefixes_run_once_and_keep_gradients(build_network, model_type):
    texts = ["w1 w2 w3", "w1 w2 w4 w5", "w1 w2", "w1 w2 w3", "w6 w2 w3", "w1", "w6 w2 w7"]
    network, token_counts = build_network(model_type), []
    network.features.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: token_counts.append(args[0].numel())
    )
    check_against_reference(network, texts, "last")
    assert token_counts == [9 + (model_type == "llama")]  # Llama adds a BOS token


def test_pairs_keep_their_token_types(build_network, samples):
    pairs = list(zip(samples.text, reversed(samples.text), strict=True))
    check_against_reference(build_network("bert"), pairs, "cls")


def test_score_equals_left_padded_score_when_padding_is_eos(build_network, samples):
    network = build_network("gpt2")
    features = compute_reference_features(
        load_reference(network), network, samples.text, "last", "left"
    )
    assert_close(network(network.prepare_rows(samples.text).get_batch()), network.head(features))


@pytest.mark.parametrize("model_type", ["gpt2", "t5", "resnet"])
def test_score_does_not_depend_on_the_batch(build_network, samples, model_type):
    network = build_network(model_type)
    rows = network.prepare_rows(getattr(samples, network.kind)).select(torch.arange(32) % 7)
    expected = network(rows.get_batch())
    for size in (1, 3):
        scores = [network(rows.get_batch(slice(i, i + size))) for i in range(0, 9, size)]
        assert_close(torch.cat(scores), expected[:9])


@pytest.mark.parametrize("model_type", ["gpt2", "bert", "t5", "vit"])
def test_checkpointing_saves_memory_and_keeps_gradients(build_network, samples, model_type):
    results = []
    for is_enabled in (False, True):
        network = build_network(model_type, lora=True, gradient_checkpointing=is_enabled)
        rows, sizes = network.prepare_rows(getattr(samples, network.kind)), []

        def record_size(tensor, sizes=sizes):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            # Both forward passes precede the recomputation of either.
            parts = [network(rows.get_batch(part)) for part in (slice(3), slice(3, None))]
        results.append((sum(sizes), compute_gradients(network, torch.cat(parts))))
    assert results[1][0] < results[0][0] / 2
    assert_close(results[1][1], results[0][1])


def test_embedding_gradient_buffer_is_reused_only_after_release(build_network, samples):
    network = build_network("gpt2")
    rows, weight = network.prepare_rows(samples.text), network.features.model.wte.weight

    def compute_gradient(row):
        return torch.autograd.grad(network(rows.get_batch([row])).sum(), weight)[0]

    first = compute_gradient(0)
    expected, second = first.clone(), compute_gradient(1)
    assert torch.equal(first, expected)
    address = second.data_ptr()
    del second
    third = compute_gradient(0)
    assert third.data_ptr() == address
    assert torch.equal(third, expected)


@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_restricted_embeddings_keep_the_adamw_updates(build_network, samples, model_type):
    results, texts = [], [*samples.text[:2], "w3 [PAD] w4"]
    for is_restricted in (False, True):
        network = build_network(model_type).double()
        rows = network.prepare_rows(texts)
        if is_restricted:
            network.restrict_embeddings(rows)
        parameters = network.get_trainable_parameters().values()
        optimizer = torch.optim.AdamW(parameters, lr=0.01, weight_decay=0)
        for indices in ([0, 2], [1], [2]):
            optimizer.zero_grad()
            cross_entropy(network(rows.get_batch(indices)), LABELS[indices]).backward()
            optimizer.step()
        unseen_batch = network.prepare_rows(samples.text).get_batch()
        outputs = [network(unseen_batch), network.get_trained_state()]
        network.merge_embeddings()
        outputs += [network(unseen_batch), network.get_trained_state()]
        results.append((sum(p.numel() for p in parameters), outputs))
    assert results[1][0] < results[0][0]
    assert_close(results[1][1], results[0][1])


def test_restricted_embedding_loads_a_whole_table(build_network, randomize, samples):
    network, other = build_network("gpt2"), randomize(build_network("gpt2"))
    rows = network.prepare_rows(samples.text)
    network.restrict_embeddings(network.prepare_rows(samples.text[:2]))
    network.load_trained_state(other.get_trained_state())
    assert torch.equal(network(rows.get_batch()), other(rows.get_batch()))


def test_embedding_that_the_model_reads_directly_is_not_restricted(build_network, samples):
    network = build_network("gpt2")
    model, expected = network.features.model, network.get_trainable_parameters().keys()
    model.ln_f.register_forward_hook(lambda _, __, output: output + model.wte.weight.mean(0))
    network.restrict_embeddings(network.prepare_rows(samples.text))
    assert network.get_trainable_parameters().keys() == expected


def test_autocast_gradients_are_float32_and_close(build_network, samples):
    network = build_network("llama", lora=True)
    batch = network.prepare_rows(samples.text).get_batch()
    expected = compute_gradients(network, network(batch))
    with torch.autocast("cpu", torch.bfloat16):
        scores = network(batch)
    assert scores.dtype == torch.float32
    for name, gradient in compute_gradients(network, scores).items():
        assert gradient.dtype == torch.float32
        assert (gradient - expected[name]).norm() < 0.1 * expected[name].norm()


def test_large_products_keep_gradients(build_network, samples, monkeypatch):
    """Enough tokens that the products go to oneDNN."""
    monkeypatch.setattr(layers, "_USES_ONEDNN", True)
    results = []
    for optimize in (False, True):
        network = build_network("bert", optimize=optimize)
        scores = network(network.prepare_rows(samples.text * 30).get_batch())
        results.append(compute_gradients(network, scores.view(30, 7, 3).mean(0)))
    assert_close(*results, atol=1e-5, rtol=1e-3)


def test_unoptimized_network_has_forward_derivatives(build_network, samples):
    optimized, plain = (build_network("gpt2", True, optimize=flag) for flag in (True, False))
    batch = plain.prepare_rows(samples.text).get_batch()
    parameters = {name: p.detach() for name, p in plain.get_trainable_parameters().items()}
    gradients = compute_gradients(optimized, optimized(batch))

    def compute_loss(parameters):
        return cross_entropy(torch.func.functional_call(plain, parameters, (batch,)), LABELS)

    _, derivative = torch.func.jvp(compute_loss, (parameters,), (gradients,))
    assert_close(derivative, sum(gradient.square().sum() for gradient in gradients.values()))


@pytest.mark.parametrize("is_causal", [False, True])
def test_accelerator_attention_kernel_equals_cpu_kernel(is_causal):
    operands = torch.randn(3, 9, 2, 4, generator=torch.Generator().manual_seed(0))
    layout = attention.PackedLayout(torch.tensor([0, 3, 4, 9]).int(), (3, 1, 5), 8, None)
    arguments = (*operands, layout, 0.0, 0.3, is_causal)
    assert_close(attention._attend_padded(*arguments), attention._attend_by_row(*arguments))


def attend_across_rows(query, key, value, layout, *settings):
    layout = layout._replace(lengths=[len(query)])
    return attention._attend_by_row(query, key, value, layout, *settings)


def attend_without_key_gradient(query, key, *arguments):
    return attention._attend_padded(query, key.detach() + 0 * key, *arguments)


@pytest.mark.parametrize(
    ("kernel", "is_used"),
    [
        (attention._attend_padded, True),
        (attend_across_rows, False),
        (attend_without_key_gradient, False),
        (lambda: None, False),  # raises TypeError
    ],
)
def test_flash_kernel_is_used_only_if_it_is_correct(
    build_network, samples, monkeypatch, request, kernel, is_used
):
    network, lengths = build_network("gpt2", gradient_checkpointing=True), set()

    def attend(*arguments):
        lengths.add(len(arguments[3].lengths))
        return kernel(*arguments)

    monkeypatch.setattr(attention, "_supports_flash_attention", lambda *_: True)
    monkeypatch.setattr(attention, "_attend_flash", attend)
    request.addfinalizer(attention._verify_flash_attention.cache_clear)
    check_against_reference(network, samples.text, "last")
    assert (len(samples.text) in lengths) is is_used


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("model_type", "lora", "pooling"),
    [("gpt2", False, None), ("qwen2", True, None), ("bert", False, None), ("bert", True, "mean")],
)
def test_cuda_gradients_equal_cpu_gradients(
    build_network, samples, model_type, lora, pooling, dtype
):
    results = []
    for device in ("cpu", "cuda"):
        network = build_network(model_type, lora, pooling=pooling).to(device)
        rows = network.prepare_rows(samples.text * 4)
        for parts in ([[0, 1, 2]], [[3, 4, 5]], [range(28)], [[6, 1, 0], [2, 3, 5]], [[2, 1, 6]]):
            with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
                scores = torch.cat([network(rows.get_batch(list(p)).to(device)) for p in parts])
            cross_entropy(scores, torch.arange(len(scores), device=device) % 3).backward()
        parameters = network.get_trainable_parameters().values()
        results.append(torch.cat([p.grad.flatten().cpu() for p in parameters]))
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    assert (results[1] - results[0]).norm() < tolerance * results[0].norm()
