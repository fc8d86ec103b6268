"""Write patches.md from the patches' own declarations."""

import pathlib

from packaging.version import Version

from jaxshim._catalogue import ENGINE

PAGE = pathlib.Path(__file__).with_suffix(".md")
START = """\
# Patches

<!-- Written by `python docs/patches.py`. -->

A patch's name is its toggle, as in `JAXSHIM_DISABLE=cond-axes`. `python -m jaxshim status` shows which ones your
installation uses.
"""
COLUMNS = "| Name | Releases | Fixes | Symptom without it | Needs |\n|---|---|---|---|---|\n"
SECTIONS = ("From JAX 0.6", "Before JAX 0.6", "On both sides of JAX 0.6")


def row(patch):
    releases = ", ".join(f"`{package}{releases}`" for package, releases in patch.requires.items())
    needs = ", ".join(f"`{name}`" for name in patch.needs)
    return f"| `{patch.name}` | {releases} | {patch.summary} | {patch.symptom} | {needs} |\n"


def section(patch):
    releases = patch.requires["jax"]
    before = Version(releases.start) < Version("0.6")
    after = releases.stop is None or Version(releases.stop) > Version("0.6")
    return SECTIONS[before + (before and after)]


def page():
    rows = dict.fromkeys(SECTIONS, "")
    for _, patch in sorted(ENGINE.patches.items()):
        rows[section(patch)] += row(patch)
    return START + "".join(f"\n## {title}\n\n{COLUMNS}{lines}" for title, lines in rows.items())


if __name__ == "__main__":
    PAGE.write_text(page())
