import pytest

from tests.serve import kit


@pytest.fixture(scope="module")
def server():
    with kit.serving(default_max_tokens=20, max_body_bytes=50_000, max_queue=14) as reached:
        yield reached
