"""The inputs that the tests of `data` also use."""

from tests.data.conftest import arrays, cache, photos, reviews  # noqa: F401
