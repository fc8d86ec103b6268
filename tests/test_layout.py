"""The layers of the package, and patches as its leaves."""

import ast
import importlib
import pathlib
import re
import shutil

import jax
import pytest
from packaging.version import Version

import jaxshim
from jaxshim._catalogue import ENGINE, MODULES
from jaxshim._engine.engine import Engine
from jaxshim._jax.names import Names
from jaxshim._jax.releases import has_vma
from support import W, X, Y, mapped, python

PACKAGE = pathlib.Path(jaxshim.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
LAYERS = [
    ["_engine"],
    ["_jax"],
    ["_rules"],
    ["_hooks"],
    ["_rep", "_vma"],
    ["_api"],
    ["_probing", "_audit"],
    ["patches"],
]


def imported(path):
    """What a module imports as it runs, which leaves out what stands under TYPE_CHECKING."""
    nodes = ast.parse(path.read_text()).body
    froms = [f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names]
    return froms + [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]


def test_imports_run_one_way():
    rank = {name: n for n, names in enumerate(LAYERS) for name in names}
    for path in SOURCES:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imported(path):
            package, layer, *_ = *name.split("."), ""
            assert package not in ("jax", "numpy") and not name.startswith("jaxshim.patches."), (path, name)
            if package == "jaxshim" and own in rank and layer != own:
                assert rank[layer] < rank[own], (path, name)


def test_each_patch_is_a_file_named_after_its_toggle():
    files = sorted(path.stem.replace("_", "-") for path in (PACKAGE / "patches").rglob("[a-z]*.py"))
    assert files == list(ENGINE.patches) == [patch.name for patch in ENGINE.patches.values()]


def test_each_patch_keeps_to_the_releases_of_its_folder():
    for name, (_, folder) in MODULES.items():
        if folder:
            ((package, own),) = ENGINE.patches[name].requires.items()
            assert package == "jax" and folder.include(own.start), name
            assert not folder.stop or Version(own.stop) <= Version(folder.stop), name


def test_an_import_leaves_the_other_checks_patches_unread():
    code = "import jaxshim, jax, sys; print(*sys.modules)"
    assert re.findall(r"patches\.\w+\.(hoist_\w+)", python(code=code).stdout) == [
        "hoist_pvary" if has_vma() else "hoist_pbroadcast"
    ]


def test_every_private_name_in_use_is_in_its_table():
    for path in (path for path in SOURCES if path.parent.name != "startup"):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        for alias, table in vars(importlib.import_module(name)).items():
            if type(table) is Names:
                used = set(re.findall(rf"(?<![\w.]){alias}\.(\w+)", path.read_text())) - {"home", "missing"}
                assert used <= table._homes.keys(), path


@pytest.mark.filterwarnings("ignore::jaxshim.PatchWarning")
@pytest.mark.parametrize("name", [row.name for row in jaxshim.status() if row.state == "applied"])
def test_the_rest_apply_without_any_one_patch(name):
    body = lambda x, y, w: x * w + y
    with jaxshim.disabled():
        engine = Engine(patch for patch in ENGINE.patches.values() if patch.name != name)
        try:
            engine.apply(*[each for each in engine.patches if name not in ENGINE._with_needs([each])])
            broken = {row.name for row in engine.status() if row.state == "broken"}
            assert all(name in ENGINE._with_needs([each]) for each in broken)
            jax.make_jaxpr(jax.grad(lambda *args: mapped(body)(*args).sum(), 2))(X, Y, W)
        finally:
            engine.undo()


def test_every_need_is_a_patch():
    assert all(needed in ENGINE.patches for patch in ENGINE.patches.values() for needed in patch.needs)


def test_files_of_patches_can_be_deleted(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "jaxshim", ignore=shutil.ignore_patterns("hoist_*", "__pycache__"))
    code = "import jaxshim, jax; print([row.name for row in jaxshim.status() if 'hoist' in row.name])"
    process = python(code=code, cwd=tmp_path, JAXSHIM_STRICT="1")
    assert (process.stdout, process.stderr) == ("[]\n", "")
