"""The reasoning that both checks share.

Code that loads with every import reaches the analyses as `_rules.placement.place`, so that each loads on first use.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "ambiguity",
    "backward",
    "branches",
    "claims",
    "explaining",
    "flow",
    "linear_jaxprs",
    "placement",
    "rule_sums",
    "variance",
]

if TYPE_CHECKING:
    from jaxshim._rules import (
        ambiguity,
        backward,
        branches,
        claims,
        explaining,
        flow,
        linear_jaxprs,
        placement,
        rule_sums,
        variance,
    )
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
