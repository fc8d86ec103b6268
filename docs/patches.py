"""Write patches.md from the patches' own declarations."""

import pathlib

from jaxshim._catalogue import ENGINE

PAGE = pathlib.Path(__file__).with_suffix(".md")
START = """\
# Patches

<!-- Written by `python docs/patches.py`. -->

A patch's name is its toggle, as in `JAXSHIM_DISABLE=cond-axes`. `python -m jaxshim status` shows which ones your
installation uses.
"""
COLUMNS = "| Name | Releases | Mends | Symptom without it | Needs |\n|---|---|---|---|---|\n"
SECTIONS = {"vma": "From JAX 0.6", "rep": "Before JAX 0.6", "patches": "On every JAX"}


def row(patch):
    releases = ", ".join(f"`{package}{releases}`" for package, releases in patch.requires.items())
    needs = ", ".join(f"`{name}`" for name in patch.needs)
    return f"| `{patch.name}` | {releases} | {patch.summary} | {patch.symptom} | {needs} |\n"


def page():
    rows = {folder: [] for folder in SECTIONS}
    for _, patch in sorted(ENGINE.patches.items()):
        rows[patch.edits.__module__.split(".")[-2]].append(row(patch))
    return START + "".join(f"\n## {title}\n\n{COLUMNS}{''.join(rows[folder])}" for folder, title in SECTIONS.items())


if __name__ == "__main__":
    PAGE.write_text(page())
