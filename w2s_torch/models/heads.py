"""Classification heads with the structure of transformers' own, so that they can be exported."""

from collections import OrderedDict
from typing import NamedTuple

from torch import nn


class HeadLayout(NamedTuple):
    """The head of a `...ForSequenceClassification` class: output(activation(projection(x))).

    Attributes:
        pooling: The token that the head reads.
        output: The name of the output layer in that class.
        projection: The name of the square layer before it, if there is one.
        activation: The activation between the two.
    """

    pooling: str
    output: str
    projection: str | None = None
    activation: type[nn.Module] = nn.Identity


_CAUSAL_LAYOUT = HeadLayout("last", "score")
_ENCODER_LAYOUTS = {
    "bert": HeadLayout("cls", "classifier", "bert.pooler.dense", nn.Tanh),
    "albert": HeadLayout("cls", "classifier", "albert.pooler", nn.Tanh),
    "distilbert": HeadLayout("cls", "classifier", "pre_classifier", nn.ReLU),
    "electra": HeadLayout("cls", "classifier.out_proj", "classifier.dense", nn.GELU),
    **dict.fromkeys(
        ("deberta", "deberta-v2"), HeadLayout("cls", "classifier", "pooler.dense", nn.GELU)
    ),
    **dict.fromkeys(
        ("roberta", "xlm-roberta", "camembert", "mpnet"),
        HeadLayout("cls", "classifier.out_proj", "classifier.dense", nn.Tanh),
    ),
}


def find_head_layout(model_type: str, is_causal: bool, pooling: str | None) -> HeadLayout | None:
    """Return a text model's own head, or None if it has none or `pooling` overrides it."""
    if is_causal:
        return _CAUSAL_LAYOUT if pooling in (None, "last") else None
    return _ENCODER_LAYOUTS.get(model_type) if pooling is None else None


def build_head(
    model: nn.Module, layout: HeadLayout | None, feature_count: int, output_count: int
) -> nn.Sequential:
    """Build a head whose `output` layer is zero, so that the first loss is log(class count).

    A `projection` layer starts from the pretrained pooler if `model` has it, and otherwise from
    the identity.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if layout is not None and layout.projection is not None:
        projection = nn.Linear(feature_count, feature_count)
        prefix, _, name = layout.projection.partition(".")
        if prefix == model.base_model_prefix:
            projection.load_state_dict(model.get_submodule(name).state_dict())
        else:
            nn.init.eye_(projection.weight)
            nn.init.zeros_(projection.bias)
        layers.update(projection=projection, activation=layout.activation())
    layers["output"] = nn.Linear(feature_count, output_count, bias=layout is not _CAUSAL_LAYOUT)
    for parameter in layers["output"].parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(layers)
