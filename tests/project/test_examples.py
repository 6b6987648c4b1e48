import json
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import tiny_llama
from tests.support.paths import ROOT

pytestmark = pytest.mark.processes


def test_the_demo_resumes_on_another_mesh_with_the_same_losses():
    demo = subprocess.run(
        [sys.executable, ROOT / "examples/train.py"], capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stderr
    assert "mesh (2, 4), resuming after step 30" in demo.stdout
    assert "The losses of steps 31 to 60 agree" in demo.stdout


def test_finetune_goes_from_a_name_on_the_hub_to_an_adapter_and_a_merged_model(hub, tmp_path):
    tiny_llama.publish(hub)
    command = [sys.executable, ROOT / "examples/finetune.py", tmp_path, "--steps", "8"]
    first, again = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == again.returncode == 0, first.stderr + again.stderr
    losses = [float(loss) for loss in re.findall(r"loss (.*)", first.stdout)]
    assert len(losses) == 8 and losses[-1] < 0.95 * losses[0]
    assert "loss" not in again.stdout

    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    adapter = load_file(tmp_path / "adapter/adapter_model.safetensors")
    expected = {name: x.astype(np.float32) for name, x in tiny_llama.tensors().items()}
    assert len(config["target_modules"]) == 4
    for module in config["target_modules"]:
        a, b = (adapter[f"base_model.model.{module}.lora_{side}.weight"] for side in "AB")
        assert b.any()
        expected[f"{module}.weight"] += config["lora_alpha"] / config["r"] * b @ a
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert merged.keys() == expected.keys()
    for name, tensor in merged.items():
        np.testing.assert_allclose(tensor.astype(np.float32), expected[name], rtol=2**-7, atol=1e-6)
    assert (tmp_path / "merged/tokenizer.json").exists()
