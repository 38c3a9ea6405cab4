from tests.run.commands import offline, pictures  # noqa: F401 (fixtures)
