import gc
import importlib

import jax
from jax._src import core

from support import MESH, assert_right, check_rep

pytestmark = check_rep

OPTIONAL = ("sparse", "pallas", "checkify", "custom_partitioning", "ode", "jet", "rnn")


def test_no_primitive_of_this_jax_lacks_a_rule():
    from jax.experimental import shard_map

    for name in OPTIONAL:
        importlib.import_module(f"jax.experimental.{name}")
    primitives = [each for each in gc.get_objects() if issubclass(type(each), core.Primitive)]
    assert len(primitives) > 200
    missing = object()
    for primitive in primitives:
        for table in (shard_map._check_rules, shard_map._rewrite_rules):
            rule = table.get(primitive, missing)
            assert rule is not missing and getattr(rule, "func", None) is not shard_map._rule_missing, primitive
        if primitive not in shard_map._check_rules:
            assert shard_map._check_rules.get(primitive)(MESH, {"i"}, None) == {"i"}, primitive


def test_closed_call():
    def body(x, y, w):
        jaxpr = jax.make_jaxpr(lambda a, b: a * b)(x, w)
        functions, params = core.closed_call_p.get_bind_params({"call_jaxpr": jaxpr})
        return core.closed_call_p.bind(*functions, x, w, **params)[0]

    assert_right(jax.jit(body))
