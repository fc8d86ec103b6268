"""Find a collective that only some devices would reach. It shares no code with jaxshim's own analysis."""

import collections

EQUALIZING = ("psum", "pmax", "pmin", "all_gather", "pinvariant")


def held(eqn):
    operation = eqn.params.get("_prim")
    values = getattr(operation, "params", eqn.params).values()
    found = [each for value in values for each in (value if isinstance(value, (tuple, list)) else [value])]
    return [getattr(each, "jaxpr", each) for each in found if hasattr(each, "eqns")]


def named(eqn):
    names = eqn.params.get("axes", eqn.params.get("axis_name", ()))
    return {name for name in (names if isinstance(names, tuple) else [names]) if isinstance(name, str)}


def trapped(jaxpr):
    """The collectives in all shard_maps of a jaxpr that stand under a predicate which differs along their axes."""
    found = []
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        if eqn.primitive.name == "shard_map":
            specs = eqn.params.get("in_specs") or [each.values() for each in eqn.params.get("in_names", ())]
            inputs = [{n for entry in spec for n in (entry if isinstance(entry, tuple) else [entry])} - {None} for spec in specs]
            results(held(eqn)[0], inputs, set(), found)
        else:
            found += [each for inner in held(eqn) for each in trapped(inner)]
    return found


def results(jaxpr, inputs, predicate, found):
    """The axes along which each result can differ."""
    axes = collections.defaultdict(set, zip(map(id, jaxpr.invars), inputs))
    for eqn in jaxpr.eqns:
        operands = [axes[id(each)] for each in eqn.invars]
        axes.update(zip(map(id, eqn.outvars), step(eqn, operands, predicate, found)))
    return [axes[id(each)] for each in jaxpr.outvars]


def step(eqn, operands, predicate, found):
    name, params, bodies = eqn.primitive.name, eqn.params, held(eqn)
    if name == "cond":
        columns = zip(*(results(each, operands[1:], predicate | operands[0], found) for each in bodies))
        return [operands[0].union(*column) for column in columns]
    if name == "while":
        split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, count = operands[start:], set()
        for _ in range(3):
            (count,) = results(params["cond_jaxpr"].jaxpr, operands[:split] + carry, predicate | count, found)
            after = results(params["body_jaxpr"].jaxpr, operands[split:start] + carry, predicate | count, found)
            carry = [old | new | count for old, new in zip(carry, after)]
        return carry
    if name == "scan":
        start, count = map(len, params["ft_in"].unpack()[:2]) if "ft_in" in params else (params["num_consts"], params["num_carry"])
        for _ in range(3):
            after = results(bodies[0], operands, predicate, found)
            operands = [each | after[n - start] if start <= n < start + count else each for n, each in enumerate(operands)]
        return operands[start : start + count] + after[count:]
    if len(bodies) == 1 and (len(bodies[0].invars), len(bodies[0].outvars)) == (len(operands), len(eqn.outvars)):
        return results(bodies[0], operands, predicate, found)
    if name.startswith(EQUALIZING):
        found += [eqn] if named(eqn) & predicate and name != "pinvariant" else []
        return [each - named(eqn) for each in operands]
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        solve = params["jaxprs"].solve.jaxpr
        return results(solve, operands[lengths.matvec + lengths.vecmat :][: lengths.solve] + operands[sum(lengths) :], predicate, found)
    common = set().union(*operands, named(eqn) if name == "axis_index" else ())
    return operands if name in ("pvary", "pbroadcast") else [common] * len(eqn.outvars)
