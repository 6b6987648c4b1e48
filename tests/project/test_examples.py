import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.processes


def test_the_demo_resumes_on_another_mesh_with_the_same_losses():
    demo = subprocess.run(
        [sys.executable, ROOT / "examples/train.py"], capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stderr
    assert "mesh (2, 4), resuming after step 30" in demo.stdout
    assert "The losses of steps 31 to 60 agree" in demo.stdout
