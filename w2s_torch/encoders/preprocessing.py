"""The description of a student's preprocessing, which is saved with it."""

from pathlib import Path
from typing import Any

from w2s_torch.data.inputs import Inputs
from w2s_torch.data.rows import Rows
from w2s_torch.encoders.encoder import Encoder


def describe_preprocessing(encoder: Encoder, inputs: Inputs, features: Rows) -> dict[str, Any]:
    """Describe how `features` were computed, so that a saved student can repeat it.

    Args:
        encoder: The fitted encoder.
        inputs: The images or texts of the data set.
        features: The encoder's output [n, ...].

    Returns:
        A JSON-serializable dict with the input kind, the feature shape, the image format if any,
        and the encoder's settings, state and weights digest.
    """
    settings = encoder.resolve_view().settings
    settings.pop("device", None)
    for key in ("name", "weights"):  # store local paths as absolute paths
        if encoder.view.is_pretrained and key in settings:
            path = Path(settings[key]).expanduser()
            settings[key] = str(path.resolve()) if path.exists() else settings[key]
    return {
        "kind": inputs.kind,
        "features": list(features.shape[1:]),
        "view": settings,
        **inputs.describe(),
        "state": encoder.state,
        "weights": encoder.compute_weights_digest(),
    }
