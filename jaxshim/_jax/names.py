"""JAX's private names. A missing one makes the patches that use it `broken`, and no others.

A home is written "module:attribute", under `jax._src` unless it names its package. It may hold from a
release ("0.6-"), up to one ("-0.6") or between two. Several homes are tried in order, and a name that has
no home on this release is None. The module "shard_map" is wherever this release keeps that.
"""

from __future__ import annotations

from typing import Any

from jaxshim._engine.edits import Undo, find
from jaxshim._engine.errors import TargetError
from jaxshim._jax.releases import is_at_least


def target(home: str) -> str:
    """The full name of a home, for an edit."""
    if home.startswith("shard_map:") and not is_at_least("0.6.1"):
        return f"jax.experimental.{home}"
    return home if home.startswith(("jax.", "jax:", "jaxlib.", "chex.")) else f"jax._src.{home}"


class Names:
    """A table of names. As an edit it changes nothing, but fails unless all of them are there."""

    def __init__(self, **homes: str) -> None:
        self._homes = homes

    def __call__(self) -> Undo:
        for name in self._homes:
            getattr(self, name)
        return lambda: None

    def missing(self) -> dict[str, TargetError]:
        errors = {}
        for name in self._homes.keys() - vars(self).keys():
            try:
                getattr(self, name)
            except TargetError as error:
                errors[name] = error
        return errors

    def __getattr__(self, name: str) -> Any:
        if name not in self._homes:
            raise AttributeError(name)
        setattr(self, name, value := self._find(name))
        return value

    def home(self, name: str) -> str:
        """The full name on this release, or nothing."""
        for choice in self._homes[name].split(", "):
            home, _, releases = choice.partition(" ")
            start, _, stop = releases.partition("-")
            if (not start or is_at_least(start)) and not (stop and is_at_least(stop)):
                return target(home)
        return ""

    def _find(self, name: str) -> Any:
        return find(home) if (home := self.home(name)) else None


jx = Names(
    # Jaxprs and types
    ClosedJaxpr="core:ClosedJaxpr -0.11, core:Jaxpr",
    Jaxpr="core:Jaxpr",
    Literal="core:Literal",
    Primitive="core:Primitive",
    ShapedArray="core:ShapedArray",
    AbstractRef="state.types:AbstractRef",
    Tracer="core:Tracer",
    DropVar="core:DropVar",
    eval_jaxpr="core:eval_jaxpr",
    dce_jaxpr="interpreters.partial_eval:dce_jaxpr",
    gensym="core:gensym",
    valid_jaxtype="core:valid_jaxtype",
    typeof="core:get_aval -0.6, core:typeof",
    shaped_abstractify="api:shaped_abstractify",
    raise_to_shaped="core:raise_to_shaped -0.6",
    issubdtype="dtypes:issubdtype",
    weakref_lru_cache="util:weakref_lru_cache",
    # Effects
    Effect="effects:Effect",
    in_control_flow="effects:control_flow_allowed_effects",
    in_checkpoint="effects:remat_allowed_effects",
    in_custom_derivatives="effects:custom_derivatives_allowed_effects",
    in_lowering="effects:lowerable_effects",
    NamedAxisEffect="core:NamedAxisEffect",
    DebugEffect="debugging:DebugEffect",
    OrderedDebugEffect="debugging:OrderedDebugEffect",
    RefEffect="state.types:RefEffect",
    ReadEffect="state.types:ReadEffect",
    NewRefEffect="core:InternalMutableArrayEffect 0.4.27-",
    # Tracing
    DynamicJaxprTrace="interpreters.partial_eval:DynamicJaxprTrace",
    DynamicJaxprTracer="interpreters.partial_eval:DynamicJaxprTracer",
    JaxprTracer="interpreters.partial_eval:JaxprTracer",
    checkpoint_rules="interpreters.partial_eval:partial_eval_jaxpr_custom_rules",
    JVPTracer="interpreters.ad:JVPTracer",
    LinearizeTracer="interpreters.ad:LinearizeTracer 0.4.36-",
    BatchTrace="interpreters.batching:BatchTrace",
    BatchTracer="interpreters.batching:BatchTracer",
    ShardMapTrace="shard_map:ShardMapTrace",
    ShardMapTracer="shard_map:ShardMapTracer",
    RewriteTracer="shard_map:RewriteTracer -0.6",
    trace_ctx="core:trace_ctx 0.4.36-",
    set_current_trace="core:set_current_trace 0.4.36-",
    thread_local_state="core:thread_local_state -0.4.36",
    get_axis_env="core:get_axis_env 0.4.36-",
    extend_axis_env="core:extend_axis_env_nd",
    no_axis_name="core:no_axis_name",
    trace_to_jaxpr_dynamic="interpreters.partial_eval:trace_to_jaxpr_dynamic",
    debug_info="api_util:debug_info 0.5.1-",
    WrappedFun="linear_util:WrappedFun",
    wrap_init="linear_util:wrap_init",
    transformation="linear_util:transformation -0.4.36, linear_util:transformation2",
    # Source lines
    current_source="source_info_util:current",
    current_name_stack="source_info_util:current_name_stack",
    set_name_stack="source_info_util:set_name_stack",
    NameStack="source_info_util:NameStack",
    is_user_filename="source_info_util:is_user_filename",
    user_context="source_info_util:user_context",
    # Derivatives
    Zero="ad_util:Zero",
    SymbolicZero="ad_util:SymbolicZero",
    zeros_like_aval="ad_util:zeros_like_aval",
    UndefinedPrimal="interpreters.ad:UndefinedPrimal",
    GradAccum="interpreters.ad:GradAccum 0.7.1-",
    ValAccum="interpreters.ad:ValAccum 0.7.1-",
    VJPNode="interpreters.ad:VJPNode 0.12-",
    ad="interpreters.ad:",
    jvps="interpreters.ad:primitive_jvps",
    transposes="interpreters.ad:primitive_transposes",
    fancy_transposes="interpreters.ad:fancy_transposes 0.7.1-",
    batchers="interpreters.batching:primitive_batchers",
    register_lowering="interpreters.mlir:register_lowering",
    lowerings="interpreters.mlir:_lowerings",
    lowerings_by_platform="interpreters.mlir:_platform_specific_lowerings",
    lower_fun="interpreters.mlir:lower_fun",
    # shard_map
    shard_map_p="shard_map:shard_map_p",
    RepError="shard_map:_RepError",
    no_fail="shard_map:no_fail",
    # check_vma
    check_flag="config:_check_vma 0.6.1-, config:_check_rep 0.6-",
    auto_pcast="config:auto_pcast 0.10.1-",
    eager_constant_folding="config:eager_constant_folding 0.6-",
    get_abstract_mesh="mesh:get_abstract_mesh 0.6-",
    pvary="core:pvary 0.6-",
    reduced_vary_cast="core:reduced_vary_cast 0.8.2-",
    # check_rep
    check_rules="shard_map:_check_rules -0.6",
    rewrite_rules="shard_map:_rewrite_rules -0.6",
    pbroadcast="shard_map:pbroadcast -0.6",
    # Collectives
    pvary_p="shard_map:pbroadcast_p -0.6, core:pvary_p",
    reduced_vary_cast_p="core:reduced_vary_cast_p 0.8.2-",
    psum_invariant_p="shard_map:psum2_p -0.6, lax.parallel:psum_invariant_p",
    psum_p="lax.parallel:psum_p",
    pmax_p="lax.parallel:pmax_p",
    pmin_p="lax.parallel:pmin_p",
    # Primitives that hold jaxprs
    cond_p="lax.control_flow.conditionals:cond_p",
    scan_p="lax.control_flow.loops:scan_p",
    while_p="lax.control_flow.loops:while_p",
    closed_call_p="core:closed_call_p",
    custom_vjp_call_p="custom_derivatives:custom_vjp_call_jaxpr_p -0.6.1, custom_derivatives:custom_vjp_call_p",
    custom_lin_p="interpreters.ad:custom_lin_p",
    linear_call_p="custom_derivatives:linear_call_p",
    linear_solve_p="lax.control_flow.solves:linear_solve_p",
    hijax_p="hijax:call_hi_primitive_p 0.8-",
    hijax_linearized_p="hijax:call_hi_primitive_linearized_p 0.8-",
    run_state_p="state.discharge:run_state_p",
    RematTraced="ad_checkpoint:RematTraced 0.9.1-",
    CustomVJPTraced="hijax:CustomVJPTraced 0.9-",
    # Other primitives
    new_ref_p="core:ref_p 0.7.2-, core:array_ref_p 0.7.1-",
    empty_ref_p="core:empty_ref_p 0.9.1-",
    get_p="state.primitives:get_p",
    swap_p="state.primitives:swap_p",
    addupdate_p="state.primitives:addupdate_p",
    rng_uniform_p="lax.lax:rng_uniform_p",
    rng_bit_generator_p="lax.lax:rng_bit_generator_p",
    pure_callback_p="callback:pure_callback_p",
)
"""The names that the shared code uses."""
