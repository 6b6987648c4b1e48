"""The maps of `examples/maps/`: MaxText gives transformers' logits, and the weights come back."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.frameworks.check_maxtext import OFF_THE_CLOUD
from tests.frameworks.programs import Program, needs_namespace
from tests.pytorch import oracle
from tests.support import tiny_llama
from tests.support.oracle import assert_bits, assert_same
from tests.support.paths import ROOT

pytestmark = pytest.mark.timeout(900)

# Each model of `tiny_families.py`, and the options with which it is converted.
MODELS = {
    "llama2": [],
    "llama3.1": [],
    "qwen2": [],
    "qwen3": ["--unscanned"],
    "gemma3": [],
    "gemma3-vision": [],
}
ON_CPU = """
    hardware=cpu attention=dot_product dtype=float32 log_config=false max_target_length=16
    max_prefill_predict_length=8 per_device_batch_size=1 sharding_tolerance=1 run_name=run
"""


def example(program, *arguments):
    command = [sys.executable, ROOT / "examples/maps" / program, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maps")
    oracle.run("tiny_families.py", folder)
    return folder


@pytest.fixture(scope="module")
def settings(folder):
    """Converts the models, and gives what the command has printed for each."""
    return {
        name: example("to_maxtext.py", folder / name, folder / f"{name}-maxtext", *options)
        for name, options in MODELS.items()
    }


@pytest.fixture(scope="module")
def logits(folder, settings):
    common = [*(OFF_THE_CLOUD + ON_CPU).split(), f"base_output_directory={folder}"]
    files = {name: f"{folder / name}-maxtext.npy" for name in MODELS}
    by_file = {files[name]: common + settings[name] for name in MODELS}
    job = folder / "job.json"
    job.write_text(json.dumps({"tokens": str(folder / "tokens.npy"), "settings": by_file}))
    program = ROOT / "tests/frameworks/maxtext_logits.py"
    Program(folder, "logits", [program, job], on_engine=False).finish()
    return {name: np.load(file) for name, file in files.items()}


@needs_namespace
@pytest.mark.parametrize("name", MODELS)
def test_maxtext_gives_the_logits_of_transformers(folder, logits, name):
    want = np.load(folder / f"{name}.npy")
    assert want.std() > 0.5
    np.testing.assert_allclose(logits[name], want, atol=1e-4, rtol=0)


def check_the_way_back(checkpoint, back, model):
    example("from_maxtext.py", checkpoint, back, "--template", model)
    got = load_file(back / "model.safetensors")
    want = load_file(model / "model.safetensors")
    assert got.keys() == {tensor for tensor in want if not tensor.endswith("inv_freq")}
    for tensor, array in got.items():
        # Beside Gemma's offset of 1, float32 has too few bits for a weight that is all but 0.
        is_lost = (np.abs(want[tensor]) < 2.0**-16) & ("gemma" in model.name and "norm" in tensor)
        assert_bits(array[~is_lost], want[tensor][~is_lost])
    assert (back / "config.json").read_text() == (model / "config.json").read_text()


@pytest.mark.parametrize("name", MODELS)
def test_the_way_back_gives_the_same_weights(folder, settings, name, tmp_path):
    check_the_way_back(folder / f"{name}-maxtext", tmp_path / "back", folder / name)


@needs_namespace
def test_a_step_of_maxtexts_trainer_comes_back_too(folder, settings, tmp_path):
    training = "dataset_type=synthetic steps=1 learning_rate=0"
    arguments = [
        *["-m", "maxtext.trainers.pre_train.train"],
        *f"{OFF_THE_CLOUD} {ON_CPU} {training}".split(),
        *settings["llama2"],
        f"base_output_directory={tmp_path}",
    ]
    Program(tmp_path, "trainer", arguments, on_engine=False).finish()
    check_the_way_back(tmp_path / "run/checkpoints/0/items", tmp_path / "back", folder / "llama2")


def with_config(model, copy, change):
    shutil.copytree(model, copy)
    config = json.loads((copy / "config.json").read_text())
    change(config)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def as_in_transformers_4(config):
    rope = config.pop("rope_parameters")
    if "sliding_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope


@pytest.mark.parametrize("name", ["llama3.1", "qwen2", "gemma3"])
def test_an_older_config_gives_the_same_settings(folder, settings, name, tmp_path):
    model = with_config(folder / name, tmp_path / "model", as_in_transformers_4)
    *got, _path = example("to_maxtext.py", model, tmp_path / "out")
    assert got == settings[name][:-1]


def test_a_name_on_the_hub_goes_there_and_back(hub, tmp_path):
    tiny_llama.publish(hub)
    name = f"hf://{tiny_llama.NAME}"
    example("to_maxtext.py", name, tmp_path / "out")
    example("from_maxtext.py", tmp_path / "out", tmp_path / "back", "--template", name)
    got = load_file(tmp_path / "back/model.safetensors")
    assert_same(dict(sorted(got.items())), dict(sorted(tiny_llama.tensors().items())))


@pytest.mark.parametrize(
    ("name", "change", "feature"),
    [
        ("llama3.1", lambda config: config["rope_parameters"].update(factor=32), "the rotary"),
        ("gemma3", lambda config: config.update(rms_norm_eps=1e-5), "this rms_norm_eps"),
    ],
)
def test_a_model_that_maxtext_would_get_wrong_is_refused(folder, tmp_path, name, change, feature):
    model = with_config(folder / name, tmp_path / "model", change)
    with pytest.raises(AssertionError, match=f"a model with {feature}"):
        example("to_maxtext.py", model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
