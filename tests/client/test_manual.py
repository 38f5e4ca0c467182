"""The manual's examples run: each `bash` and `python` block, in order, against the shared server.

Blocks marked `sh` install or start things, and are not run.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
TEXTS = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
PAGES = sorted(name for name, text in TEXTS.items() if BLOCK.search(text))
SLOW_PAGES = {"editing.md", "sdk.md", "tutorial-dynamics.md", "tutorial-tables.md"}


@pytest.fixture
def user_environment(api, tmp_path, monkeypatch):
    """A directory and environment like those of someone who has started `kansmith serve`."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (home := tmp_path / ".kansmith").mkdir()
    (home / "key").write_text(api.key)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name, value in {"HOME": home, "URL": api.url, "API_KEY": api.key}.items():
        monkeypatch.setenv(f"KANSMITH_{name}", str(value))
    return api


def run_shell(code):
    """Variables carry over to the next block, as in one terminal."""
    save_variables = (
        "export -p | grep -v '^declare -[a-z]*r' > .variables"  # Not the read-only ones.
    )
    script = f"touch .variables\nsource .variables\n{code}\n{save_variables}"
    result = subprocess.run(["bash", "-aeuo", "pipefail", "-c", script], capture_output=True)
    assert result.returncode == 0, (code, result.stdout, result.stderr)


def test_readme_and_tutorials_have_examples():
    assert {"README.md", "tutorial-dynamics.md", "tutorial-tables.md"} <= set(PAGES)


@pytest.mark.filterwarnings("ignore::kansmith.KansmithWarning")
@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW_PAGES)) for page in PAGES]
)
def test_examples_run(page, user_environment):
    text = TEXTS[page].replace("http://127.0.0.1:8000", user_environment.url)
    if "python examples/make_data.py" not in text:  # Reference pages build on the tutorials.
        runpy.run_path("examples/make_data.py")["main"](Path())
    namespace = {}
    for language, code in BLOCK.findall(text):
        if language == "bash":
            run_shell(code)
        else:
            exec(compile(code, page, "exec"), namespace)
