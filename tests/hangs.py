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
    outside(jaxpr.jaxpr, [], found)
    return found


def outside(jaxpr, inputs, found):
    """A residual may be split along axes where it is equal, so each result's spec and true axes are passed on."""
    known = dict(zip(map(id, jaxpr.invars), inputs))
    for eqn in jaxpr.eqns:
        operands, bodies, after = [known.get(id(each)) for each in eqn.invars], held(eqn), []
        if eqn.primitive.name == "shard_map":
            ins, outs = (eqn.params.get(f"{side}_specs", eqn.params.get(f"{side}_names")) for side in ("in", "out"))
            axes = [each[1] if each and each[0] == spec else mentioned(spec) for each, spec in zip(operands, ins)]
            after = zip(outs, results(bodies[0], axes, set(), found))
        elif len(bodies) == 1 and eqn.primitive.name != "scan" and len(bodies[0].invars) == len(operands):
            after = outside(bodies[0], operands, found)
        elif eqn.primitive.name in ("reduce_precision", "name", "copy"):
            after = operands
        else:
            for body in bodies:
                outside(body, [], found)
        known.update(zip(map(id, eqn.outvars), after))
    return [known.get(id(each)) for each in jaxpr.outvars]


def mentioned(spec):
    entries = spec.values() if isinstance(spec, dict) else spec
    return {name for entry in entries for name in (entry if isinstance(entry, tuple) else [entry])} - {None}


def results(jaxpr, inputs, predicate, found):
    """The axes along which each result can differ."""
    axes = collections.defaultdict(set, zip(map(id, jaxpr.invars), inputs))
    read = {id(each) for atoms in (jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns)) for each in atoms}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name.startswith(EQUALIZING) and read.isdisjoint(map(id, eqn.outvars)):
            continue  # It is dropped before it runs.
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
        start, count = (
            map(len, params["ft_in"].unpack()[:2]) if "ft_in" in params else (params["num_consts"], params["num_carry"])
        )
        for _ in range(3):
            after = results(bodies[0], operands, predicate, found)
            operands = [
                each | after[n - start] if start <= n < start + count else each for n, each in enumerate(operands)
            ]
        return operands[start : start + count] + after[count:]
    if len(bodies) == 1 and (len(bodies[0].invars), len(bodies[0].outvars)) == (len(operands), len(eqn.outvars)):
        return results(bodies[0], operands, predicate, found)
    if name.startswith(EQUALIZING):
        found += [eqn] if named(eqn) & predicate and name != "pinvariant" else []
        return [each - named(eqn) for each in operands]
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        solve = params["jaxprs"].solve.jaxpr
        return results(
            solve,
            operands[lengths.matvec + lengths.vecmat :][: lengths.solve] + operands[sum(lengths) :],
            predicate,
            found,
        )
    common = set().union(*operands, named(eqn) if name == "axis_index" else ())
    return operands if name in ("pvary", "pbroadcast", "optimization_barrier") else [common] * len(eqn.outvars)
