"""Importing jaxshim, each time in a fresh process."""

import traceback

import cloudpickle
import jax
import pytest
from jax import lax

import jaxshim
from jaxshim._jax.releases import is_at_least
from support import W, X, Y, check_vma, mapped, python

COND = "cond-axes" if is_at_least("0.6") else "cond-rule"
LOOP, LOOP_TARGET = (
    ("loop-axes", "jax._src.lax.control_flow.loops.core")
    if is_at_least("0.6")
    else ("custom-vjp-rule", "jax.experimental.shard_map._rewrite_bwd")
)
FUTURE_JAX = f"""
import importlib, jax
module, _, name = "{LOOP_TARGET}".rpartition(".")
delattr(importlib.import_module(module), name)
"""


@pytest.mark.parametrize("imports", ["jaxshim, jax", "jax, jaxshim", "jaxshim, jax.experimental.checkify"])
def test_import_is_quiet_and_starts_no_backend(imports):
    code = f"""
        import sys, {imports}
        from jax._src import xla_bridge
        assert not xla_bridge._backends and "chex" not in sys.modules
        from jaxshim._catalogue import ENGINE
        assert "{COND}" in ENGINE._applied
        assert all(row.state in ("applied", "unneeded", "waiting") for row in jaxshim.status())
    """
    process = python("-W", "error::RuntimeWarning", code=code)
    assert process.stdout == process.stderr == ""


def test_import_alone_leaves_jax_unimported():
    assert python(code="import sys, jaxshim; print('jax' in sys.modules)").stdout == "False\n"


def test_import_from_two_threads():
    code = f"""
        import concurrent.futures, importlib
        with concurrent.futures.ThreadPoolExecutor() as pool:
            _, jaxshim = pool.map(importlib.import_module, ["jax", "jaxshim"])
        from jaxshim._catalogue import ENGINE
        ENGINE.patches["{COND}"].probe()
    """
    assert python(code=code).stderr == ""


def test_jax_from_the_future_loses_one_patch_and_keeps_the_rest():
    code = f"""{FUTURE_JAX}
import jaxshim
from jaxshim._catalogue import ENGINE
print({{row.name: row.state for row in jaxshim.status()}}["{LOOP}"])
ENGINE.patches["{COND}"].probe()
jaxshim.undo()
import wrapt
assert not any(isinstance(value, wrapt.ObjectProxy) for value in vars(importlib.import_module(module)).values())
"""
    process = python("-W", "error::RuntimeWarning", code=code)
    assert process.stdout == "broken\n"
    assert process.stderr.count("PatchWarning") == 1 and f"{LOOP} is broken" in process.stderr


def test_strict_makes_that_an_error():
    process = python(code=f"{FUTURE_JAX}\nimport jaxshim", check=False, JAXSHIM_STRICT="1")
    assert process.returncode == 1 and "PatchError" in process.stderr


def test_late_change_reaches_a_function_that_was_traced_before():
    claim = jax.jit(mapped(lambda x, y, w: lax.while_loop(lambda c: c[0] < 2, lambda c: c + abs(x), w)))
    claim(X, Y, W)
    with jaxshim.disabled(), pytest.raises(Exception, match="while"):
        claim(X, Y, W)
    claim(X, Y, W)


def test_own_frames_stay_out_of_tracebacks_and_source_locations():
    def failing(c, _):
        raise KeyError

    with pytest.raises(KeyError) as caught:
        jax.jit(mapped(lambda x, y, w: lax.scan(failing, w, x)))(X, Y, W)
    package = jaxshim.__path__[0]
    assert not any(frame.filename.startswith(package) for frame in traceback.extract_tb(caught.tb))
    body = lambda x, y, w: lax.cond(x[0] > 0, lambda: w * x, lambda: w)
    printed = jax.make_jaxpr(mapped(body))(X, Y, W).pretty_print(source_info=True)
    assert __file__ in printed and package not in printed


def test_what_pickles_on_stock_jax_loads_without_jaxshim(tmp_path):
    body = lambda x: 2 * x
    functions = [jax.vmap(body), jax.grad(lambda x: (x * x).sum()), lax.while_loop, lax.scan, lax.psum]
    (tmp_path / "functions").write_bytes(cloudpickle.dumps(functions))
    code = f"""
        import pickle, sys, numpy
        doubled, slope, *_ = pickle.load(open({str(tmp_path / "functions")!r}, "rb"))
        print(doubled(numpy.ones(1)), slope(numpy.ones(1)), "jaxshim" in sys.modules)
    """
    assert python(code=code).stdout == "[2.] [2.] False\n"


def test_second_copy_hands_over_to_the_first():
    code = """
        import sys, jax, jaxshim as first
        for name in [name for name in sys.modules if name.split(".")[0] == "jaxshim"]:
            del sys.modules[name]
        import jaxshim
        from jaxshim._catalogue import ENGINE
        for name in ("custom-vjp-rule", "custom-vjp-axes"):
            ENGINE.patches[name].probe()
        print(jaxshim.status == first.status)
    """
    assert python(code=code).stdout == "True\n"


@check_vma
def test_undo_leaves_stock_jax_beneath_another_librarys_wrapper():
    code = """
        import jax, jaxshim
        from jax._src import core
        from jaxshim._probing import data, mapped
        own, below = core.Primitive("own"), core.Primitive.bind
        own.def_abstract_eval(lambda a, b: core.ShapedArray(a.shape, a.dtype))
        core.Primitive.bind = lambda self, *args, **params: below(self, *args, **params)
        for change in (jaxshim.apply, jaxshim.undo):
            change()
            print("pvary" in str(jax.make_jaxpr(mapped(own.bind, shared=1))(data(), 1.0)).split(" own ")[0])
    """
    assert python(code=code).stdout == "True\nFalse\n"
