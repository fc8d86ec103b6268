"""Lint, and the tests on any JAX release. `nox` alone runs what CI does."""

import os
import shutil

import nox
from packaging.version import Version

RELEASES = """
    0.4.26 0.4.27 0.4.28 0.4.29 0.4.30 0.4.31 0.4.33 0.4.34 0.4.35 0.4.36 0.4.37 0.4.38 0.5.0 0.5.1 0.5.2 0.5.3
    0.6.0 0.6.1 0.6.2 0.7.0 0.7.1 0.7.2 0.8.0 0.8.1 0.8.2 0.8.3 0.9.0 0.9.0.1 0.9.1 0.9.2 0.10.0 0.10.1 0.10.2
    0.11.0 0.11.1 0.11.2 0.12.0 0.12.0.1 0.12.1 0.12.2
"""
IN_CI = ("0.4.28", "0.4.34", "0.5.3", "0.8.2", "0.12.2")
JAXLIB = {"0.4.37": "0.4.36", "0.5.2": "0.5.1"}
LIBRARIES = {
    "0.4.28": ["chex==0.1.86", "wrapt==1.15.0", "packaging==22.0"],  # the lowest that are declared
    "0.4.34": ["chex==0.1.90", "optax", "diffrax"],
    "0.8.2": ["chex==0.1.91"],
    "0.12.2": ["chex==0.1.92", "optax", "diffrax"],
}

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", *(f"tests({release})" for release in IN_CI)]


@nox.session(python="3.12")
def lint(session):
    session.install("ruff", "mypy", "packaging", "wrapt")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
@nox.parametrize(
    "python, release",
    [
        nox.param("3.9" if Version(release) <= Version("0.4.28") else "3.12", release, id=release)
        for release in os.environ.get("JAX_RELEASES", RELEASES).replace(",", " ").split()
    ],
)
def tests(session, release):
    numpy = "numpy<2.3" if Version(release) < Version("0.6") else "numpy"
    pins = [f"jax=={release}", f"jaxlib=={JAXLIB.get(release, release)}", numpy, *LIBRARIES.get(release, [])]
    try:
        session.install("-e", ".[test]", *pins)
        session.run("pytest", "-q", "-n", "auto", *session.posargs)
    finally:
        shutil.rmtree(session.virtualenv.location)  # All of them together would fill a disk.
