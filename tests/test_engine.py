"""The engine, on patches to a package that the tests make up."""

import functools
import importlib
import itertools
import math
import sys
import threading
import types

import pytest

import jaxshim
from jaxshim._engine import edits as _edits
from jaxshim._engine.engine import Engine
from jaxshim._engine.patch import Patch, Releases

NUMBERS = itertools.count()


@pytest.fixture
def target(monkeypatch):
    import jax  # noqa: F401 (the engine clears its caches)

    module = types.ModuleType(f"target{next(NUMBERS)}")
    module.__version__, module.first, module.second = "1.2", lambda x: x, lambda x: x
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def adding(target, name, *functions, amount=1, releases=Releases("1"), needs=()):  # noqa: B008
    add = lambda wrapped, x: wrapped(x) + amount
    edits = lambda: [_edits.wrap(f"{target.__name__}:{function}", add) for function in functions]
    return Patch(name, "a summary", f"the bug of {name}", {target.__name__: releases}, edits, lambda: None, "", needs)


def activated(*patches):
    engine = Engine(patches)
    engine.activate()
    return engine


def states(engine):
    return {row.name: row.state for row in engine.status()}


@pytest.mark.parametrize(
    "version, inside",
    [("0.5.3", False), ("0.6.0.dev20250401", True), ("0.6.0", True), ("0.9.0.1", True), ("0.9.1.dev1+gab", False)],
)
def test_releases_are_half_open(version, inside):
    assert Releases("0.6", "0.9.1").include(version) == inside


def test_patch_outside_its_releases_is_left_out(target):
    engine = activated(adding(target, "late", "first", releases=Releases("2")))
    assert target.first(0) == 0 and states(engine) == {"late": "unneeded"}
    engine.require("late")


def test_each_patch_applies_once(target):
    engine = activated(adding(target, "one", "first"))
    threads = [threading.Thread(target=action) for action in [engine.activate, engine.apply] * 4]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert target.first(0) == 1


@pytest.mark.parametrize("order", [("one", "ten"), ("ten", "one")])
def test_patches_to_one_function_are_undone_in_any_order(target, order):
    original = target.first
    engine = activated(adding(target, "one", "first"), adding(target, "ten", "first", amount=10))
    assert target.first(0) == 11
    engine.undo(order[0])
    assert target.first(0) == {"one": 10, "ten": 1}[order[0]]
    engine.undo(order[1])
    assert target.first is original


def test_undo_keeps_what_someone_else_wrapped_since(target):
    engine = activated(adding(target, "one", "first"))
    patched = target.first
    target.first = lambda x: 100 + patched(x)
    engine.undo()
    assert target.first(0) == 100


def test_disabled_nests_and_restores_after_an_error(target):
    engine = activated(adding(target, "one", "first"), adding(target, "two", "second", needs=("one",)))
    with pytest.raises(KeyError), engine.disabled("One"):
        with engine.disabled():
            assert target.second(0) == 0
        assert states(engine) == {"one": "off", "two": "off"}
        raise KeyError
    assert (target.first(0), target.second(0)) == (1, 1)


@pytest.mark.parametrize(
    "change", [lambda module: delattr(module, "second"), lambda m: setattr(m, "second", lambda renamed: 0)]
)
def test_patch_with_a_changed_target_is_wholly_unapplied(target, change):
    change(target)
    patches = adding(target, "both", "first", "second"), adding(target, "fine", "first", amount=10)
    with pytest.warns(jaxshim.PatchWarning, match="both is broken.*the bug of both") as warnings:
        engine = activated(*patches)
    assert len(warnings) == 1 and target.first(0) == 10
    for explicit in (engine.apply, engine.require):
        with pytest.raises(jaxshim.PatchError, match="both is broken"):
            explicit("both")
    assert states(engine) == {"both": "broken", "fine": "applied"}


@pytest.mark.parametrize(
    "variable, value, applied",
    [
        ("JAXSHIM_DISABLE", " Base_One , ,", {"other"}),
        ("JAXSHIM_DISABLE", "ALL", set()),
        ("JAXSHIM_DISABLE", "", {"base-one", "top", "other"}),
        ("JAXSHIM_ONLY", "top", {"base-one", "top"}),
        ("JAXSHIM_ONLY", "other base-one", {"base-one", "other"}),
    ],
)
def test_toggles(target, monkeypatch, variable, value, applied):
    monkeypatch.setenv(variable, value)
    names = {"base-one": (), "top": ("base-one",), "other": ()}
    engine = activated(*(adding(target, name, "first", needs=needs) for name, needs in names.items()))
    assert {name for name, state in states(engine).items() if state == "applied"} == applied
    assert target.first(0) == len(applied)
    for name in names.keys() - applied:
        with pytest.raises(jaxshim.PatchError, match=f"the bug of {name}"):
            engine.require(name)


def test_unknown_name_lists_the_known_ones(target, monkeypatch):
    monkeypatch.setenv("JAXSHIM_ONLY", "onne")
    with pytest.warns(jaxshim.PatchWarning, match="'onne'; the patches are one"):
        engine = activated(adding(target, "one", "first"))
    with pytest.raises(ValueError, match="'two'; the patches are one"):
        engine.undo("one", "two")
    assert target.first(0) == 1
    monkeypatch.setenv("JAXSHIM_STRICT", " True ")
    with pytest.raises(ValueError, match="JAXSHIM_ONLY"):
        activated(adding(target, "one", "second"))


def patch_of(target, *edits):
    return Patch(
        "one", "a summary", "the bug of one", {target.__name__: Releases("1")}, lambda: edits, lambda: None, ""
    )


def plus_one(wrapped, *args, **kwargs):
    return wrapped(*args, **kwargs) + 1


def test_wrapper_that_cannot_pass_on_a_new_parameter_is_broken(target):
    target.first = lambda x, scale=1: x * scale
    with pytest.warns(jaxshim.PatchWarning, match=r"now takes \(x, scale\)"):
        activated(adding(target, "one", "first"))
    activated(patch_of(target, _edits.wrap(f"{target.__name__}:first", plus_one)))
    assert target.first(2, scale=3) == 7


def test_method_that_is_wrapped_twice_is_restored(target):
    target.Box = type("Box", (), {"get": lambda self: 0})
    original, edit = vars(target.Box)["get"], _edits.wrap(f"{target.__name__}:Box.get", plus_one)
    undos = [edit(), edit()]
    assert target.Box().get() == target.Box.get(target.Box()) == 2
    for undo in undos:
        undo()
    assert vars(target.Box)["get"] is original


def test_wrap_inside_reaches_those_who_hold_the_function(target):
    decorate = lambda f: functools.wraps(f)(lambda x: 10 * f(x))
    held = target.first = decorate(target.first)
    engine = activated(patch_of(target, _edits.wrap_inside(f"{target.__name__}:first", plus_one)))
    assert held(1) == 20
    engine.undo()
    assert held(1) == 10


def test_shadow_reaches_one_module_alone(target):
    target.math = math
    engine = activated(patch_of(target, _edits.shadow(f"{target.__name__}:math", floor=plus_one)))
    assert (target.math.floor(1.5), target.math.ceil(1.5), math.floor(1.5)) == (2, 2, 1)
    engine.undo()
    assert target.math is math


def test_entries_are_restored_unless_replaced_since(target):
    table = {"kept": abs, "wrapped": abs}
    entries = [_edits.entry(table, key, 1) for key in ("kept", "new", "theirs")]
    engine = activated(patch_of(target, *entries, _edits.wrap_entry(table, "wrapped", plus_one)))
    assert (table["kept"], table["new"], table["wrapped"](-1)) == (1, 1, 2)
    table["theirs"] = 2
    engine.undo()
    assert table == {"kept": abs, "wrapped": abs, "theirs": 2} and table["wrapped"] is abs


def test_assigned_value_is_switched_off_for_those_who_kept_it(target):
    engine = activated(patch_of(target, _edits.assign(f"{target.__name__}:third", lambda on: lambda: bool(on))))
    kept = target.third
    assert kept()
    engine.undo()
    assert not kept() and not hasattr(target, "third")


def test_shared_edit_stays_while_any_patch_lists_it(target):
    hook = _edits.shared(lambda: [_edits.wrap(f"{target.__name__}:first", plus_one)])
    engine = activated(patch_of(target, hook), patch_of(target, hook)._replace(name="two"))
    engine.undo("one")
    assert target.first(0) == 1
    engine.undo("two")
    assert target.first(0) == 0


@pytest.mark.parametrize("name, strict", [("late", ""), ("renamed", ""), ("renamed", "1")])
def test_edit_that_waits_for_a_module(target, tmp_path, monkeypatch, name, strict):
    module = f"late_{target.__name__}"
    (tmp_path / f"{module}.py").write_text(f"{name} = lambda x: x")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("JAXSHIM_STRICT", strict)
    late = _edits.WhenImported(module, lambda: [_edits.wrap(f"{module}:late", plus_one)])
    engine = activated(patch_of(target, _edits.wrap(f"{target.__name__}:first", plus_one), late))
    if name == "late":
        assert importlib.import_module(module).late(0) == 1 and states(engine) == {"one": "applied"}
        return
    with pytest.raises(jaxshim.PatchError) if strict else pytest.warns(jaxshim.PatchWarning, match="one is broken"):
        importlib.import_module(module)
    assert target.first(0) == 0 and states(engine) != {"one": "applied"}
