from tests.engine.conftest import impatient, long_average  # noqa: F401
