"""The pytest fixtures of `popart.testing`. Every run of pytest imports this, so it stays light."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "popart_device" in metafunc.fixturenames:
        from popart_tools.testing import usable_devices

        metafunc.parametrize("popart_device", usable_devices(), indirect=True)


@pytest.fixture
def popart_device(request: pytest.FixtureRequest) -> str:
    """The name of each installed device in turn."""
    return str(request.param)


@pytest.fixture
def popart_register() -> Iterator[Callable[..., None]]:
    """A function that registers definitions until the end of the test."""
    from popart.plugin import registry

    with ExitStack() as stack:
        yield lambda *definitions: stack.enter_context(registry.registered(*definitions))
