import pytest

from tests.transforms.samples import seed


@pytest.fixture(autouse=True)
def seeded():
    seed()
