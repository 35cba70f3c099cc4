import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smollm():
    """The real model's GGUF, downloaded and imported on first use."""
    from killcord.models import find_model
    from support.reference import MODEL

    return find_model(MODEL, lambda progress: None).path
