"""Python runs this at startup while its folder is on PYTHONPATH, as under `python -m jaxshim run`."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden_sitecustomize(here: str) -> None:
    elsewhere = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _activate(here: str) -> None:
    # A child may be another Python, with no JAX to patch, or with a JAX but no jaxshim of its own.
    if importlib.util.find_spec("jax"):
        sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(here))))
        try:
            importlib.import_module("jaxshim")
            if report := os.environ.get("JAXSHIM_AUDIT"):
                importlib.import_module("jaxshim._audit.watching").watch_this_process(report)
        finally:
            sys.path.pop()


try:
    if __name__ == "sitecustomize":
        _run_hidden_sitecustomize(os.path.dirname(os.path.abspath(__file__)))
finally:
    _activate(os.path.dirname(os.path.abspath(__file__)))
