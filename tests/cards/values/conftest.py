import pytest
from standin.races import finding_races


@pytest.fixture
def no_races():
    """Fails the test unless every copy that overlaps with computing waits for what it must, and is waited for."""
    with finding_races() as races:
        yield
    assert races == []
