"""Lint, and the tests on any JAX release. `nox` alone runs what CI does. It needs jaxshim installed beside it."""

import os
import pathlib
import shutil

import nox
from packaging.version import Version

from jaxshim._catalogue import ENGINE

RELEASES = """
    0.4.26 0.4.27 0.4.28 0.4.29 0.4.30 0.4.31 0.4.33 0.4.34 0.4.35 0.4.36 0.4.37 0.4.38 0.5.0 0.5.1 0.5.2 0.5.3
    0.6.0 0.6.1 0.6.2 0.7.0 0.7.1 0.7.2 0.8.0 0.8.1 0.8.2 0.8.3 0.9.0 0.9.0.1 0.9.1 0.9.2 0.10.0 0.10.1 0.10.2
    0.11.0 0.11.1 0.11.2 0.12.0 0.12.0.1 0.12.1 0.12.2
""".split()  # noqa: SIM905
JAXLIB = {"0.4.37": "0.4.36", "0.5.2": "0.5.1"}
CHEX = {"0.4.26": "0.1.86", "0.4.34": "0.1.90", "0.8.2": "0.1.91", "0.12.2": "0.1.92"}
LIBRARIES = {
    "0.4.26": ["wrapt==1.15.0", "packaging==22.0"],  # the lowest that are declared
    "0.4.34": ["optax", "diffrax", "flax"],
    "0.11.2": ["flax"],  # Its nnx does not import on 0.12.2.
    "0.12.2": ["optax", "diffrax", "flax"],
}


def fitting(release):
    return frozenset(name for name, patch in ENGINE.patches.items() if patch.requires["jax"].include(release))


# The last release of each minor version, and of each set of patches that the declared ranges give.
DISTINCT = sorted(
    {key(each): each for each in RELEASES for key in (fitting, lambda r: Version(r).minor)}.values(), key=Version
)

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True
# JAX 0.7 has `check_vma` and refs, but still the older backward pass.
nox.options.sessions = ["lint", f"tests({RELEASES[0]})", "tests(0.7.2)", "contracts"]


def on_each(releases):
    python = lambda release: "3.9" if Version(release) <= Version("0.4.28") else "3.12"
    return nox.parametrize(
        "python, release", [nox.param(python(each), each, id=each) for each in dict.fromkeys(releases)]
    )


def run_tests(session, requirements, *arguments):
    try:
        session.install("-e", ".[test]", *requirements)
        session.run("pytest", "-q", *arguments, *session.posargs)
    finally:
        shutil.rmtree(session.virtualenv.location)  # All of them together would fill a disk.


def pins(release):
    numpy = "numpy<2.3" if Version(release) < Version("0.6") else "numpy"
    chex = [f"chex=={CHEX[release]}"] if release in CHEX else []
    return [f"jax=={release}", f"jaxlib=={JAXLIB.get(release, release)}", numpy, *chex, *LIBRARIES.get(release, [])]


@nox.session(python="3.12")
def lint(session):
    session.install("ruff", "mypy", "packaging", "wrapt")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
@on_each(os.environ.get("JAX_RELEASES", "").replace(",", " ").split() or RELEASES)
def tests(session, release):
    if release == RELEASES[0]:  # as wrapt's py3-none-any wheel gives it
        session.env["WRAPT_DISABLE_EXTENSIONS"] = "1"
    run_tests(session, pins(release), "-n", "auto")


@nox.session
@on_each(DISTINCT)
def contracts(session, release):
    """Each patch on its own, a few random programs, and where libraries are installed the tests that need them."""
    session.env["PROPERTY_SEEDS"] = "3"
    optional = [str(path) for path in pathlib.Path("tests").rglob("test_*.py") if "importorskip" in path.read_text()]
    paths = ["tests/patches/test_contract.py", "tests/differential", *(optional if release in LIBRARIES else ())]
    run_tests(session, pins(release), "-n", "auto", *paths)


@nox.session(python=os.environ.get("NEWEST_PYTHON", "3.12"))
def newest(session):
    run_tests(session, ["--upgrade", "jax", "jaxlib", "optax", "diffrax", "flax"], "-n", "auto")
