"""Random programs, run without shard_map, on stock JAX and with jaxshim."""

import contextlib
import os
import random
import re

import jax
import pytest

import jaxshim
from hangs import trapped
from jaxshim._jax.jaxprs import equations
from jaxshim._jax.releases import has_vma
from jaxshim._jax.vma import varying
from programs import generate
from support import AXES, MODES, W, X, Y, assert_close, flag, lowered, mapped, reference, stock_jax_leaks

FIRST = int(os.environ.get("PROPERTY_START", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("PROPERTY_SEEDS", 24)))
FLAGS = ["jax_remat3", "jax_scan3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_check_tracer_leaks", "jax_enable_checks"]
KINDS = ["switch", "switch", "scan", "call", "let", "jvp_rule", "solve", "narrow", "psum", "gather", "gradient"]
KINDS += ["shared_solve", *["ref"] * hasattr(jax, "new_ref")]
BY_MODE = {
    **dict.fromkeys(["grad", "grad-of-jit", "remat"], ["backward_rule", "backward_rule", "summing_rule"]),
    **dict.fromkeys(["jit", "vmap"], ["backward_rule", "while_loop"]),
    "jvp": ["while_loop"],
}


def outcome(function):
    """The results, or the error. What would hang is not run."""
    try:
        jaxpr = jax.make_jaxpr(function)(X, Y, W)
        return AssertionError(f"would hang at {sums[0]}") if (sums := trapped(jaxpr)) else function(X, Y, W)
    except Exception as error:
        return error


def is_right(got, want, tolerance):
    with contextlib.suppress(AssertionError):
        assert_close(got, want, tolerance)
        return True
    return False


@pytest.mark.parametrize("seed", SEEDS)
def test_right_or_refused_and_never_worse_than_stock(seed):
    draw = random.Random(-seed)
    mode = draw.choice(["grad", "grad", *BY_MODE])
    kinds = [kind for kind in KINDS + BY_MODE[mode] if (kind, mode) != ("ref", "remat")]
    program = generate(seed, kinds)
    varies, tolerance = draw.choice([AXES, program.varies]), 5e-2 if "narrow" in program.drawn else 2e-3
    want = MODES[mode](reference(program.twin, varies, collectives=True))(X, Y, W)
    jax_flag = draw.choice([None, None, draw.choice(FLAGS)])
    with flag(None if jax_flag == "jax_check_tracer_leaks" and stock_jax_leaks() else jax_flag):
        got = outcome(MODES[mode](mapped(program.body, varies)))
        if is_right(got, want, tolerance):
            return
        with jaxshim.disabled():
            stock = outcome(MODES[mode](mapped(program.body, varies)))
            unchecked = outcome(MODES[mode](mapped(program.body, varies, check_vma=False)))
    if not isinstance(got, Exception):
        if jax_flag == "jax_scan3" and is_right(got, unchecked, tolerance):
            pytest.skip("that flag drops some gradients all by itself")
        assert_close(got, want, tolerance)
    is_refusal = (
        isinstance(got, ValueError) and re.search(r"\.py:\d+", str(got)) and "require replication" not in str(got)
    )
    # JAX has gaps of its own, which show with the check off too.
    if is_right(stock, want, tolerance) or not (is_refusal or isinstance(unchecked, Exception)):
        raise got
    pytest.skip(f"{'refused' if is_refusal else 'JAX cannot run it'}: {got}"[:200])


def has_a_false_type(eqn):
    """Some releases type these as replicated: a written ref, a loop's counter, a sort's indices, frexp's exponent."""
    if eqn.primitive.name in ("swap", "addupdate"):
        return any(varying(each.aval) - varying(eqn.invars[0].aval) for each in eqn.invars)
    if eqn.primitive.name == "while":
        causes = eqn.params["cond_jaxpr"].out_avals
    else:
        causes = [each.aval for each in eqn.invars if eqn.primitive.name == "sort" or "Frexp" in str(eqn.params)]
    return any(varying(cause) - varying(result.aval) for cause in causes for result in eqn.outvars)


@pytest.mark.parametrize("seed", SEEDS)
def test_traces_what_stock_jax_does_where_its_types_are_true(seed):
    kinds = [kind for kind in KINDS + BY_MODE["jit"] if kind not in ("gradient", "shared_solve")]
    program = generate(seed, kinds, predicates=[2])
    # check_rep's pbroadcasts come in no fixed order, and lower to nothing.
    stage = (lambda f: jax.make_jaxpr(f)(X, Y, W)) if has_vma() else lowered
    traced, text = lambda: stage(mapped(program.body)), lambda staged: re.sub(r"0x\w+|\n *note\[.*", "", str(staged))
    # On JAX 0.6.0, a custom_vjp prints a list that this patch makes a tuple.
    with flag(random.Random(seed).choice([None, *FLAGS[:4]])), jaxshim.disabled("hashable-rules"):
        try:
            with jaxshim.disabled():
                stock = traced()
        except Exception as error:
            pytest.skip(f"stock JAX refuses it: {error}"[:100])
        assert text(traced()) == text(stock) or has_vma() and any(map(has_a_false_type, equations(stock)))
