"""Stored class names: built-in classes, users' classes, and files that record no module."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from w2s_torch import InputError, Learner, LinearProbe, NTKHead
from w2s_torch.learners import MLP, Architecture, serialization
from w2s_torch.solvers import Ridge
from w2s_torch.utils import registry
from w2s_torch.utils.serializable import SerializableConfig

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] > 0


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_classes", list(registry._classes))


def define_architecture(name, module):
    @dataclass(frozen=True)
    class UserArchitecture(Architecture):
        hidden: int = 3

        def build_layers(self, shape, outputs):
            return [nn.Linear(shape[0], self.hidden), nn.Tanh(), nn.Linear(self.hidden, outputs)]

    return type(name, (UserArchitecture,), {"__module__": module})


def remove_modules(description):
    if not isinstance(description, dict):
        return description
    return {key: remove_modules(item) for key, item in description.items() if key != "defined_in"}


def test_classes_of_one_name_load_as_themselves(tmp_path):
    architectures = [MLP(8), define_architecture("MLP", "a")(), define_architecture("MLP", "b")()]
    user_probe = type("LinearProbe", (LinearProbe,), {"__module__": "a"})
    heads = [NTKHead(architecture, Ridge(1.0)) for architecture in architectures]
    for head in [*heads, LinearProbe(Ridge(1.0)), user_probe(Ridge(1.0))]:
        head.fit(X, Y).save(tmp_path / "head.safetensors")
        loaded = Learner.load(tmp_path / "head.safetensors")
        assert type(loaded) is type(head)
        assert loaded.get_settings() == head.get_settings()
        assert torch.equal(loaded(X), head(X))


@pytest.mark.parametrize("name", ["Shallow", "MLP"])
def test_file_without_modules_loads_a_user_class(name, tmp_path):
    architecture, path = define_architecture(name, "a")(), tmp_path / "head.safetensors"
    NTKHead(architecture, Ridge(1.0)).fit(X, Y).save(path)
    description, tensors = serialization.read_learner_file(path)
    serialization.write_learner_file(path, remove_modules(description), tensors)
    assert Learner.load(path).get_settings()["module"] == architecture


def test_class_from_another_module_is_not_substituted():
    user_class = define_architecture("MLP", "a")
    description = user_class().describe()
    assert (
        type(SerializableConfig.from_description(description | {"defined_in": "__main__"}))
        is user_class
    )
    with pytest.raises(InputError, match=r"'b\.MLP', which is not defined"):
        SerializableConfig.from_description(description | {"defined_in": "b"})


def test_renaming_a_builtin_class_changes_no_file():
    description = Ridge(2.0).describe()
    Ridge.__name__ = "Renamed"
    try:
        assert Ridge(2.0).describe() == description
        assert SerializableConfig.from_description(description) == Ridge(2.0)
    finally:
        Ridge.__name__ = "Ridge"


def test_field_absent_from_a_file_takes_its_earlier_behavior():
    assert SerializableConfig.from_description({"type": "Ridge", "alpha": None}) == Ridge(
        standardize=False
    )
    with pytest.raises(InputError, match="do not match"):
        SerializableConfig.from_description({"type": "Ridge", "unknown": 1})
