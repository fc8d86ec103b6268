"""On random nests of control flow, the strongest true claim of replication passes, and any stronger one is refused."""

import os

import pytest

from programs import generate
from support import assert_refused, assert_right

KINDS = ["switch", "switch", "scan", "while_loop", "call", "let", "psum", "gather"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", 12))))
def test_claims(seed):
    body, twin, varies, _ = generate(seed, KINDS)
    assert_right(body, "jit", varies, collectives=True, plain=twin)
    for dropped in varies:
        assert_refused(body, tuple(axis for axis in varies if axis != dropped))
