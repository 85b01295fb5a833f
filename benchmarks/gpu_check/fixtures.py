"""The archive's `conftest.py`: the test projects are prepared in advance."""

from pathlib import Path

import pytest

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="session")
def prepared():
    return DATA_DIRECTORY / "prepared"


@pytest.fixture(scope="session")
def enriched():
    return DATA_DIRECTORY / "enriched"
