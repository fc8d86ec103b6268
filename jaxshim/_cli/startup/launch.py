"""Runs a program under -I, -E or -S, with which Python would not find `sitecustomize.py`."""

import os
import runpy
import sys

here = os.path.dirname(os.path.abspath(__file__))
runpy.run_path(os.path.join(here, "sitecustomize.py"))

first, *rest = sys.argv[1:]
if os.path.abspath(sys.path[0]) == here:
    sys.path[0] = "" if first in ("-m", "-c") else os.path.dirname(os.path.abspath(first))
if first == "-m":
    sys.argv = rest
    runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
elif first == "-c":
    sys.argv = [first, *rest[1:]]
    exec(rest[0], {"__name__": "__main__"})
else:
    sys.argv = [first, *rest]
    runpy.run_path(first, run_name="__main__")
