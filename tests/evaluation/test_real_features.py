"""The spectrum of measured features."""

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA

from w2s_torch.data.rows import Rows
from w2s_torch.evaluation import spectra
from w2s_torch.theory import BiLevel


@pytest.mark.parametrize(("row_count", "feature_count"), [(600, 30), (200, 300)])
def test_the_spectrum_and_the_overlap_match_principal_components(row_count, feature_count):
    generator = np.random.default_rng(0)
    strong = (
        generator.standard_normal((row_count, feature_count)) / np.arange(1, feature_count + 1) + 5
    )
    weak = strong[:, 2:8] + 0.1 * generator.standard_normal((row_count, 6))
    entry = spectra.describe_spectra(Rows(weak), Rows(strong), 50)
    values = PCA().fit(strong).explained_variance_
    spectrum = entry["strong"]
    np.testing.assert_allclose(spectrum["eigenvalues"], values[np.array(spectrum["ranks"]) - 1])
    assert spectrum["effective_rank"] == pytest.approx(values.sum() ** 2 / (values**2).sum())
    bases = [PCA(0.9, svd_solver="full").fit_transform(x) for x in (weak, strong)]
    assert entry["overlap"]["value"] == pytest.approx((np.cos(subspace_angles(*bases)) ** 2).sum())


def test_independent_views_have_chance_overlap():
    weak, strong = np.random.default_rng(0).standard_normal((2, 6000, 60))
    entry = spectra.describe_spectra(Rows(weak), Rows(strong), 50)
    assert entry["rows"] == 4096
    assert entry["overlap"]["share"] == pytest.approx(entry["overlap"]["chance"], rel=0.15)


def test_the_bilevel_fit_recovers_an_ensemble():
    d, s, favoured, rest = BiLevel(1.5, 0.6, 0.5).at(100)
    fit = spectra.fit_bilevel(np.repeat([favoured, rest], [s, d - s]), d, 100)
    expected = {"s": s, "favoured": favoured, "rest": rest, "p": 1.5, "q": 0.6, "r": 0.5}
    assert fit == pytest.approx(expected | {"log_error": 0}, abs=1e-9)


def test_spectrum_is_none_for_images_and_constant_features():
    x = np.random.default_rng(0).standard_normal((50, 4))
    assert spectra.describe_spectra(None, Rows(x.reshape(50, 2, 2)), 5) is None
    assert spectra.describe_spectra(None, Rows(np.ones((50, 4))), 5) is None
    entry = spectra.describe_spectra(None, Rows(x), 0)
    assert entry["weak"] is entry["overlap"] is entry["strong"]["bilevel"]["p"] is None
