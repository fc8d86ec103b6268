import re
import runpy

import pytest

from jaxshim._jax.releases import is_at_least
from support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_print_what_their_comments_say(page):
    expected = re.findall(r"print\(.*\)  # (.*)", examples(page))
    assert expected and python(code=examples(page)).stdout.splitlines() == expected


@pytest.mark.skipif(not is_at_least("0.6"), reason="earlier releases raise or hang")
def test_stock_answer_in_the_readme():
    assert python(code=examples(PAGES[0]), check=False, JAXSHIM_DISABLE="all").stdout == "4.0\n"


def test_list_of_patches_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "patches.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run python docs/patches.py"


def test_training_example():
    pytest.importorskip("optax")
    pytest.importorskip("diffrax")
    assert python(str(ROOT / "examples" / "train_ode.py")).stdout == "fitted rates: 0.50 2.00\n"
