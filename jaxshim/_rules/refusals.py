"""An error that stock JAX would not raise."""

from __future__ import annotations

from jaxshim._jax.releases import has_vma


class Refusal(ValueError):
    """Most people meet one because a library of theirs imports jaxshim, so it says who refuses."""


def signature(patch: str) -> str:
    return (
        "This error comes from jaxshim, which your program or one of its libraries imports. Stock JAX may accept the "
        f"program, and give wrong numbers. JAXSHIM_DISABLE={patch} turns this check off."
    )


def without_signature(message: str) -> str:
    return message.partition(signature("").partition(",")[0])[0]


def refusal(patch: str, message: str) -> Refusal:
    return Refusal(f"{message}\n{signature(patch)}")


def for_this_check(check_vma: str, check_rep: str) -> str:
    """The name of the patch that does a job on this release."""
    return check_vma if has_vma() else check_rep
