import json
import textwrap

import pytest

from jaxshim._jax.releases import has_vma
from support import python

START = """\
import jax, jaxshim, numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec as P
mesh, x = Mesh(np.array(jax.devices()), ("i",)), np.array([1.0, -2, 3, -4])
options = lambda *out, check=False: dict(mesh=mesh, in_specs=(P("i"), P()), out_specs=P(*out), check_vma=check)
own = lambda x, w: jax.grad(lambda w: (w * x).sum())(w)
clip = jax.custom_vjp(lambda w: w)
clip.defvjp(lambda w: (w, None), lambda _, g: (g.clip(-1, 1),))
"""
CHANGES = "changes-with-check" if has_vma() else "can-check"
CALLS = {
    'print(jaxshim.shard_map(lambda x, w: lax.psum(x * w, "i"), **options())(x, 2.0))': ["can-check"],
    'print(jax.jit(jaxshim.shard_map(lambda x, w: lax.all_gather(x, "i"), **options()))(x, 2.0).T)': ["can-check"],
    "print(jax.jit(jaxshim.shard_map(lambda x, w: x * w, **options()))(x, 2.0))": ["false-claim"],
    'print(jax.jit(jaxshim.shard_map(lambda x, w: lax.pmean(own(x, w), "i"), **options()))(x, 2.0))': [CHANGES],
    'print(jaxshim.shard_map(lambda x, w: lax.pmean(own(x, jaxshim.pvary(w, "i")), "i"), **options())(x, 2.0))': [
        "can-check"
    ],
    'print(jax.grad(lambda w: jaxshim.shard_map(lambda x, w: x * clip(w), **options("i"))(x, w).sum())(2.0))': [
        "changes-with-check"
    ],
    'jax.eval_shape(jaxshim.shard_map(lambda x, w: lax.cond(x[0] > 0, lambda: x * lax.psum(x, "i"), lambda: x), '
    '**options("i")), x, 2.0)': ["may-hang"],
    'print(jaxshim.shard_map(lambda x, w: x * w, **options("i", check=True))(x, 2.0))': [],
}


def audit(folder, *program):
    process = python("-m", "jaxshim", "audit", "--json", "report.json", *program, check=False, cwd=folder)
    return process, json.loads((folder / "report.json").read_text())


def test_each_kind_of_finding_with_the_output_unchanged(tmp_path):
    (tmp_path / "program.py").write_text(START + "\n".join(CALLS))
    process, places = audit(tmp_path, "program.py")
    assert (process.returncode, process.stdout) == (1, python("program.py", cwd=tmp_path).stdout)
    lines = range(START.count("\n") + 1, START.count("\n") + 1 + len(CALLS))
    found = {place["line"]: [each["kind"] for each in place["findings"]] for place in places}
    assert found == dict(zip(lines, CALLS.values()))
    assert [place["check"] for place in places] == [False] * (len(CALLS) - 1) + [True]
    assert all(f"program.py:{line}: check" in process.stderr for line in lines)


@pytest.mark.parametrize("ending, status", [("", 0), ("; raise SystemExit(7)", 7)])
def test_pytest_run_and_exit_status(tmp_path, ending, status):
    test = textwrap.indent(next(iter(CALLS)), "    ")
    (tmp_path / "test_it.py").write_text(f"{START}def test_it():\n{test}\n")
    program = ["-c", f"import test_it; test_it.test_it(){ending}"] if ending else ["-m", "pytest", "-q", "test_it.py"]
    process, (place,) = audit(tmp_path, *program)
    assert process.returncode == status and place["file"].endswith("test_it.py")
    assert [each["kind"] for each in place["findings"]] == ["can-check"]
