"""What holds for every patch on its own."""

import re

import pytest

import jaxshim
from jaxshim._catalogue import ENGINE
from jaxshim._engine.errors import TargetError

ENGINE.load_all()
STATES = {row.name: row.state for row in jaxshim.status()}


@pytest.fixture
def stock_jax():
    jaxshim.undo()
    yield
    jaxshim.apply()


def symptom(probe):
    try:
        probe()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    pytest.fail("the probe passes without the patch")


@pytest.mark.parametrize("name", [name for name, state in STATES.items() if state not in ("unneeded", "waiting")])
def test_probe_passes_with_the_patch_and_only_with_it(name, stock_jax):
    patch = ENGINE.patches[name]
    assert re.search(patch.fails_with, symptom(patch.probe), re.DOTALL)
    jaxshim.apply(name)
    patch.probe()
    jaxshim.undo(name)
    assert symptom(patch.probe)  # What it builds on is still applied, so the symptom may be another.


@pytest.mark.parametrize("name", [name for name, state in STATES.items() if state == "unneeded"])
def test_no_bug_is_left_outside_a_patchs_releases(name):
    """An unneeded patch's probe passes, unless it needs a name that this JAX lacks."""
    try:
        ENGINE.patches[name].probe()
    except (AttributeError, ImportError, NotImplementedError, TargetError) as error:
        pytest.skip(f"the probe cannot run here: {error}")
