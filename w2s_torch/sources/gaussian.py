"""`data=gaussian`: the subset ensemble of Wu and Sahai."""

from dataclasses import dataclass
from functools import cached_property

from w2s_torch.sources.base import Source
from w2s_torch.theory.checks import validate_integer
from w2s_torch.theory.ensembles import SubsetEnsemble
from w2s_torch.theory.settings import ModelSettings
from w2s_torch.utils.errors import check_count
from w2s_torch.utils.serializable import InputRequirements
lazy from w2s_torch.data.module import W2SData
lazy from w2s_torch.theory.sampling import draw_gaussian_data

_DEFAULT_N_TEST = 2000
_LINEAR_REQUIREMENTS = InputRequirements()


@dataclass(frozen=True, kw_only=True)
class Gaussian(ModelSettings, Source):
    """Synthetic Gaussian data. `theory.settings.ModelSettings` documents the model's settings.

    Attributes:
        n_test: The number of test rows. The default is 0 for linear learners, which are evaluated
            exactly, and 2,000 otherwise.

    Raises:
        InputError: If a setting is invalid.

    Examples:
        >>> len(Gaussian(n=20, m=30).load().pool)
        30
    """

    key_prefix = "data."

    n_test: int | None = None

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0)
        object.__setattr__(self, "n", self.get_clean_size())
        if self.n_test is not None:
            object.__setattr__(self, "n_test", validate_integer("data.n_test", self.n_test))
        self.ensemble.at(self.n)
        self.get_pool_size()

    @cached_property
    def ensemble(self) -> SubsetEnsemble:
        """The distribution that the rows are sampled from."""
        return self.build_ensemble()

    def load(
        self,
        weak: InputRequirements = _LINEAR_REQUIREMENTS,
        strong: InputRequirements = _LINEAR_REQUIREMENTS,
    ) -> W2SData:
        """Sample the data set.

        Args:
            weak: The input requirements of the teacher.
            strong: The input requirements of the student.

        Returns:
            The splits. Features are compressed if both learners are linear and rotation invariant.
        """
        both_linear = weak.linear and strong.linear
        return draw_gaussian_data(
            self.ensemble,
            self.n,
            self.get_pool_size(),
            n_test=self.n_test or (0 if both_linear else _DEFAULT_N_TEST),
            compress=both_linear and weak.rotation_invariant and strong.rotation_invariant,
            seed=self.seed,
        )
