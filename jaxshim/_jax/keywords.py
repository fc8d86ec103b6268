"""Keyword arguments for a shard_map, which itself takes none."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxshim._jax.releases import jax, np


def with_keywords(build: Callable[[Callable[..., Any], Any], Callable[..., Any]], f: Any, in_specs: Any) -> Any:
    """`build` makes a map from a body and its in_specs. A keyword that has no spec goes to the body as it is."""
    plain = build(f, in_specs)

    @functools.wraps(f)
    def mapped(*args: Any, **keywords: Any) -> Any:
        if not keywords:
            return plain(*args)
        is_listed = isinstance(in_specs, (tuple, list)) and not isinstance(in_specs, jax.sharding.PartitionSpec)
        places = _places(f, args, keywords, len(in_specs) if is_listed else None)
        specs = (*in_specs[: len(args)], *(in_specs[n] for n in places.values())) if is_listed else in_specs

        @functools.wraps(f)
        def body(*blocks: Any) -> Any:
            return f(*blocks[: len(args)], **{**keywords, **dict(zip(places, blocks[len(args) :]))})

        return build(body, specs)(*args, *(keywords[name] for name in places))

    return mapped


def _places(f: Any, args: Sequence[Any], keywords: Mapping[str, Any], count: int | None) -> dict[str, int]:
    """The position of each keyword that has one of the `count` specs. With None, one spec stands for all."""
    signature = inspect.signature(f)
    signature.bind(*args, **keywords)  # Python's own error, for a name that is unknown or given twice.
    is_named = lambda each: each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    named = list(itertools.takewhile(is_named, signature.parameters.values()))[:count]
    if count is None:  # It covers what could have been passed by position, unless there is nothing to split.
        has_rows = lambda name: any(map(np.ndim, jax.tree_util.tree_leaves(keywords.get(name))))
        named = [each if each.kind != each.KEYWORD_ONLY and has_rows(each.name) else None for each in named]  # type: ignore[misc]
    return {each.name: n for n, each in enumerate(named) if each and each.name in keywords and n >= len(args)}
