from tests.hub_standin import hub  # noqa: F401
