import pytest
import torch

from tests.conftest import WORDS
from w2s_torch.encoders import Texts, make_encoder
from w2s_torch.encoders.shared_prefixes import supports_prefix_tree

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_shared_prompt_runs_once_and_gives_the_features_of_separate_rows(models, name):
    prompts = [" ".join(WORDS[start : start + 7]) for start in range(3)]
    answers = [WORDS[0], " ".join(WORDS[:3]), " ".join(WORDS[4:6])]
    rows = [(prompt, answer) for answer in answers for prompt in prompts]
    encoder = make_encoder({"name": str(models / name), "precision": "float32"}, "text")
    expected = torch.cat([encoder(Texts([row]), cache=False)[:] for row in rows])
    encoder(Texts(rows), cache=False)

    token_counts = []
    encoder.backbone.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: token_counts.append(inputs[0].numel())
    )
    torch.testing.assert_close(encoder(Texts(rows), cache=False)[:], expected, atol=1e-5, rtol=1e-4)
    assert sum(token_counts) == 3 * (7 + 3 + 2)


def test_models_that_the_tree_would_change_do_not_share_prefixes():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 13}
    for config in (
        transformers.BloomConfig(**sizes),
        transformers.MistralConfig(**sizes, intermediate_size=8, num_key_value_heads=2),
    ):
        assert not supports_prefix_tree(transformers.AutoModel.from_config(config).eval())
