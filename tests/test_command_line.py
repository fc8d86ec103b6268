import json
import os
import signal
import subprocess
import sys

import pytest

import jaxshim
from jaxshim.__main__ import main
from jaxshim._cli.check import check
from support import ROOT, python

NAME = "refusal-advice"


def test_status(capsys):
    assert main(["status", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [row._asdict() for row in jaxshim.status()]
    with jaxshim.disabled(NAME):
        main(["status"])
    assert [NAME, "off", "inside"] in [line.split()[:3] for line in capsys.readouterr().out.splitlines()]


def test_check_shows_both_outcomes():
    lines = python("-m", "jaxshim", "check", NAME.upper()).stdout.splitlines()
    assert lines[3].startswith("  without: fails, AssertionError") and lines[4] == "  with:    right"


def test_check_fails_when_a_patched_probe_does(capsys):
    assert check([NAME], timeout=0.01) == 1
    assert "with:    FAILS, no answer in 0.01 s" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["check", "nothing"], ["check", "--timeout", "0"], ["run"], []])
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert capsys.readouterr().err


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_run_reaches_children_and_passes_on_arguments_and_status(tmp_path, program):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = True")
    (tmp_path / "program.py").write_text(
        "import subprocess, sys, sitecustomize\n"
        "print(sys.argv[1:], 'jaxshim' in sys.modules, sitecustomize.MINE, flush=True)\n"
        "subprocess.run([sys.executable, '-c', 'import sys; print(\"jaxshim\" in sys.modules)'])\n"
        "sys.exit(7)\n"
    )
    arguments = ["--help", "a b", "$HOME; echo"]
    process = python(
        "-m", "jaxshim", "run", *program, *arguments, check=False, cwd=tmp_path, PYTHONPATH=f"{tmp_path}/site"
    )
    assert (process.returncode, process.stdout, process.stderr) == (7, f"{arguments} True True\nTrue\n", "")


def test_run_passes_on_signals():
    code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "jaxshim", "run", "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "PYTHONPATH": str(ROOT)}) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 9


@pytest.mark.parametrize("isolation", [[], ["-E"]])
def test_run_keeps_the_interpreters_flags(isolation):
    code = "import sys; print(sys.flags.optimize, sys.warnoptions, 'jaxshim' in sys.modules)"
    process = python(*isolation, "-O", "-W", "error", "-m", "jaxshim", "run", "-c", code, cwd=ROOT)
    assert process.stdout == "1 ['error'] True\n"
