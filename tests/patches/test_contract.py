"""What holds for every patch on its own."""

import pytest

import jaxshim
from jaxshim._catalogue import ENGINE
from jaxshim._errors import TargetError

ENGINE.load_all()
STATES = {row.name: row.state for row in jaxshim.status()}


@pytest.fixture
def stock_jax():
    jaxshim.undo()
    yield
    jaxshim.apply()


@pytest.mark.parametrize("name", [name for name, state in STATES.items() if state not in ("unneeded", "waiting")])
def test_probe_passes_with_the_patch_and_only_with_it(name, stock_jax):
    probe = ENGINE.patches[name].probe
    with pytest.raises(Exception):  # noqa: B017 (each fault has its own)
        probe()
    jaxshim.apply(name)
    probe()
    jaxshim.undo(name)
    with pytest.raises(Exception):  # noqa: B017
        probe()


@pytest.mark.parametrize("name", [name for name, state in STATES.items() if state == "unneeded"])
def test_no_fault_is_left_outside_a_patchs_releases(name):
    """An unneeded patch's probe passes, unless it needs a name that this JAX lacks."""
    try:
        ENGINE.patches[name].probe()
    except (AttributeError, ImportError, NotImplementedError, TargetError) as error:
        pytest.skip(f"the probe cannot run here: {error}")
