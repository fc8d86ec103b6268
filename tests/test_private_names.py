"""A private name of JAX's that moves breaks the patches that use it, and no others."""

import pathlib
import re

import jax

import jaxshim
from jaxshim._catalogue import ENGINE, MODULES
from jaxshim._jax.names import jx
from jaxshim._jax.users import names_used_by

SOURCE = "".join(path.read_text() for path in pathlib.Path(jaxshim.__file__).parent.rglob("*.py"))
APPLIED = [row.name for row in jaxshim.status() if row.state == "applied"]
USED = {name: names_used_by(MODULES[name][0]) for name in APPLIED}


def test_every_name_is_used():
    assert set(jx._homes) == set(re.findall(r"\bjx\.(\w+)", SOURCE)) - {"missing"}


def needs(name):
    return {name}.union(*map(needs, ENGINE.patches[name].needs)) & USED.keys()


def test_each_missing_name_breaks_only_its_users(monkeypatch):
    monkeypatch.setattr(jaxshim._engine.engine, "warn", lambda _: None)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Nothing is traced in between.
    for name in [name for name in jx._homes if jx.home(name)]:
        jaxshim.undo()
        with monkeypatch.context() as moved:
            moved.delattr(jx, name)
            moved.setitem(jx._homes, name, "core:gone")
            ENGINE._reporting(ENGINE._off.clear)
            broken = {row.name for row in jaxshim.status() if row.state == "broken"}
        jaxshim.apply()
        assert broken == {each for each in APPLIED if any(name in USED[needed] for needed in needs(each))}, name
