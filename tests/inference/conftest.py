"""The inputs and tiny models that the tests of `data` and `encoders` also use."""

from tests.data.conftest import photos, reviews  # noqa: F401
from tests.encoders.conftest import (  # noqa: F401
    cache_directory,
    model_directory,
    save_model,
    save_sentence_model,
    save_text_model,
    tokenizer,
    transformers,
)
