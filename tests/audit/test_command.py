import json
import textwrap

import pytest

from jaxshim._jax.releases import has_vma, is_at_least
from support import python, since

START = """\
import random, jax, jaxshim, numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec as P
mesh, x = Mesh(np.array(jax.devices()), ("i",)), np.array([1.0, -2, 3, -4])
options = lambda *out, check=False: dict(mesh=mesh, in_specs=(P("i"), P()), out_specs=P(*out), check_vma=check)
own = lambda x, w: jax.grad(lambda w: (w * x).sum())(w)
clip = jax.custom_vjp(lambda w: w)
clip.defvjp(lambda w: (w, None), lambda _, g: (print("backward") or g.clip(-1, 1),))
random.seed(0)
"""
CHANGES = "changes-with-check" if has_vma() else "can-check"
CALLS = {
    'print(jaxshim.shard_map(lambda x, w: lax.psum(x * w * random.random(), "i") * 0, **options())(x, 2.0))': [
        "can-check"
    ],
    'print(jax.jit(jaxshim.shard_map(lambda x, w: lax.all_gather(x, "i"), **options()))(x, 2.0).T)': ["can-check"],
    "print(jax.jit(jaxshim.shard_map(lambda x, w: x * w, **options()))(x, 2.0), random.random())": ["false-claim"],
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
    'jax.jit(jaxshim.shard_map(lambda x, w: jax.debug.print("{}", w) or x, **options("i")))(x, 2.0); '
    "jax.effects_barrier()": ["can-check"],
}
FALSE_CLAIM = "jaxshim.shard_map(lambda x, w: x * w, **options())(x, 2.0)\n"


def audit(folder, *program):
    process = python("-m", "jaxshim", "audit", "--json", "report.json", *program, check=False, cwd=folder)
    return process, json.loads((folder / "report.json").read_text())


def kinds(place):
    return [each["kind"] for each in place["findings"]]


def test_each_kind_of_finding_with_the_output_unchanged(tmp_path):
    (tmp_path / "program.py").write_text(START + "\n".join(CALLS))
    process, places = audit(tmp_path, "program.py")
    assert (process.returncode, process.stdout) == (1, python("program.py", cwd=tmp_path).stdout)
    lines = range(START.count("\n") + 1, START.count("\n") + 1 + len(CALLS))
    assert {place["line"]: kinds(place) for place in places} == dict(zip(lines, CALLS.values()))
    assert [place["check"] for place in places] == [not found for found in CALLS.values()]
    assert places[2]["findings"][0]["observed"] is True
    assert all(f"program.py:{line}: check" in process.stderr for line in lines)


@pytest.mark.parametrize("ending, status", [("", 0), ("; raise SystemExit(7)", 7)])
def test_pytest_run_and_exit_status(tmp_path, ending, status):
    test = textwrap.indent(next(iter(CALLS)), "    ")
    (tmp_path / "test_it.py").write_text(f"{START}def test_it():\n{test}\n")
    program = ["-c", f"import test_it; test_it.test_it(){ending}"] if ending else ["-m", "pytest", "-q", "test_it.py"]
    process, (place,) = audit(tmp_path, *program)
    assert process.returncode == status and place["file"].endswith("test_it.py") and kinds(place) == ["can-check"]


def test_accepted_findings_pass_after_lines_move_and_a_second_of_the_kind_fails(tmp_path):
    (tmp_path / "program.py").write_text(START + FALSE_CLAIM)
    assert audit(tmp_path, "program.py")[0].returncode == 1
    (moved := tmp_path / "moved").mkdir()
    (moved / "program.py").write_text(f"\n\n{START}{FALSE_CLAIM}")
    process, (place,) = audit(tmp_path, "--accept=report.json", "moved/program.py")
    assert process.returncode == 0 and place["findings"][0]["accepted"] and "(accepted)" in process.stderr
    (moved / "program.py").write_text(START + FALSE_CLAIM * 2)
    assert audit(tmp_path, "--accept", "report.json", "moved/program.py")[0].returncode == 1


@pytest.mark.parametrize("text", ["", "{}x", '[{"file": 1}]', "3"])
def test_a_file_that_is_no_report_fails_before_the_run(tmp_path, text):
    (tmp_path / "old.json").write_text(text)
    process = python("-m", "jaxshim", "audit", "--accept", "old.json", "-c", "print(1)", check=False, cwd=tmp_path)
    assert (process.returncode, process.stdout) == (2, "") and "old.json is not a report" in process.stderr


def test_pmap_is_audited_or_said_not_to_be(tmp_path):
    _, (place,) = audit(tmp_path, "-c", START + 'jax.pmap(lambda x: 2 * x, "i", out_axes=None)(x)')
    assert kinds(place) == ["false-claim" if is_at_least("0.8") else "not-analysed"]


@since("0.4.31")
def test_a_program_can_still_export(tmp_path):
    code = 'import jax.export; jax.export.export(jax.jit(jaxshim.shard_map(lambda x, w: x, **options("i"))))(x, 2.0)'
    process, (place,) = audit(tmp_path, "-c", START + code)
    assert process.returncode == 0 and kinds(place) == ["can-check"]
