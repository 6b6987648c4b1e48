import re
import subprocess
import sys

import pytest

from tests.support import scripts
from tests.support.paths import ROOT


def test_the_demo_resumes_on_another_mesh_with_the_same_losses():
    demo = subprocess.run(
        [sys.executable, ROOT / "examples/train.py"], capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stderr
    assert "mesh (2, 4), resuming after step 30" in demo.stdout
    assert "The losses of steps 31 to 60 agree" in demo.stdout


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("README.md", "run/900/root.shardkeep"),
        ("docs/usage.md", "final/root.shardkeep"),
        ("docs/training.md", "run/9/root.shardkeep"),
        ("docs/evaluators.md", "run/200/root.shardkeep"),
        ("docs/mappings.md", "export/model.safetensors"),
        ("docs/multihost.md", "final/root.shardkeep"),
        ("docs/command.md", "for_orbax/_METADATA"),
        ("docs/serialization.md", "final/weights/.zarray"),
    ],
)
def test_a_pages_examples_run(tmp_path, page, made):
    scripts.run(scripts.examples(page), cwd=tmp_path)
    assert (tmp_path / made).exists()


def test_links_in_the_manual_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
