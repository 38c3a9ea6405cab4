from tests.engine.conftest import impatient, long_ema  # noqa: F401
