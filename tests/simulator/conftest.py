from tests.kernel.conftest import chip, no_derived_barriers  # noqa: F401
