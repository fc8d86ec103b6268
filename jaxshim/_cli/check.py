"""Run probes without and with their patches. Each gets a process, since a bug may hang or abort."""

from __future__ import annotations

import concurrent.futures
import os
import subprocess
import sys
import textwrap
from collections.abc import Sequence

from jaxshim._catalogue import ENGINE
from jaxshim._engine import config

_MOST_AT_ONCE = 8


def check(names: Sequence[str], timeout: float) -> int:
    wanted = ENGINE.known(names or ["all"])
    ENGINE.load_all()
    fitting = [row.name for row in ENGINE.status() if row.name in wanted and row.state not in ("unneeded", "waiting")]
    print(
        f"Checking {len(fitting)} patches on JAX {sys.modules['jax'].__version__}, with four CPU devices.", flush=True
    )
    failed = 0
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_AT_ONCE)) as pool:
        outcomes = pool.map(lambda name: [_failure(name, patched, timeout) for patched in (False, True)], fitting)
        for name, (stock, patched) in zip(fitting, outcomes):
            print(f"\n{name}: {ENGINE.patches[name].summary}")
            print(f"  without: {f'fails, {stock}' if stock else 'right, so this JAX does not show the bug'}")
            print(f"  with:    {f'FAILS, {patched}' if patched else 'right'}", flush=True)
            failed += bool(patched)
    print(f"\n{len(fitting) - failed} of {len(fitting)} probes are right with their patch.")
    return 1 if failed else 0


def _failure(name: str, patched: bool, timeout: float) -> str | None:
    environment = {key: value for key, value in os.environ.items() if key not in config.VARIABLES}
    environment[config.ONLY if patched else config.DISABLE] = name if patched else "all"
    environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4".strip()
    environment.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    command = [sys.executable, "-m", __name__, name]
    try:
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return f"no answer in {timeout:g} s"
    if process.returncode == 0:
        return None
    return process.stdout.strip().rpartition("\n")[2] or f"the process died with status {process.returncode}"


def _probe(name: str) -> None:
    ENGINE.load(*ENGINE.patches[name].requires)
    try:
        ENGINE.patches[name].probe()
    except Exception as error:
        print(textwrap.shorten(f"{type(error).__name__}: {error}", 110, placeholder=" ..."))
        sys.exit(1)


if __name__ == "__main__":
    _probe(sys.argv[1])
