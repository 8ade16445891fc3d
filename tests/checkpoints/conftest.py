from tests.checkpoints.hub import hub  # noqa: F401
