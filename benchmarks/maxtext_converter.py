"""Times `examples/maps/to_maxtext.py` beside MaxText's own converter, start-up included.

That converter does not know SmolLM2, and takes the number of layers from its own table. So the
model is a random Qwen 3 with SmolLM2's widths and as many weights. Both must write the same bits.

Run it on Linux with `PYTHONPATH=.`, once `make test-frameworks` has installed MaxText.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tests.frameworks.check_maxtext import OFF_THE_CLOUD
from tests.frameworks.programs import Program
from tests.support.paths import ROOT

CONFIG: dict[str, Any] = {
    "model_type": "qwen3",
    "hidden_act": "silu",
    "hidden_size": 576,
    "intermediate_size": 1680,
    "num_hidden_layers": 28,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "vocab_size": 49_152,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
TINY = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64}


class Cost(NamedTuple):
    seconds: float
    peak_mib: int


def write_model(folder: Path, config: dict[str, Any]) -> int:
    """Returns the number of weights."""
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save_file

    width = config["hidden_size"]
    mlp = config["intermediate_size"]
    head = config["head_dim"]
    queries = config["num_attention_heads"] * head
    keys = config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": random.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return sum(tensor.size for tensor in tensors.values())


def cost_of(process: subprocess.Popen[bytes], log: Path, began: float) -> Cost:
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise SystemExit(log.read_text()[-6000:])
    return Cost(seconds, usage.ru_maxrss >> 10)


def ours(folder: Path) -> Cost:
    """Leaves the model's settings for MaxText in `ours.log`."""
    program = ROOT / "examples/maps/to_maxtext.py"
    log = folder / "ours.log"
    shutil.rmtree(folder / "ours", ignore_errors=True)
    began = time.perf_counter()
    with log.open("w") as output:
        command = [sys.executable, program, folder / "model", folder / "ours"]
        return cost_of(subprocess.Popen(command, stdout=output), log, began)


def theirs(folder: Path) -> Cost:
    """With the converter's defaults, and without a network, since MaxText's would use one."""
    lines = (folder / "ours.log").read_text().splitlines()
    arguments = [
        *["-m", "maxtext.checkpoint_conversion.to_maxtext"],
        *["model_name=qwen3-0.6b", "override_model_config=true", "hardware=cpu"],
        *(line for line in lines if not line.startswith("load_parameters_path=")),
        *OFF_THE_CLOUD.split(),
        f"base_output_directory={folder / 'theirs'}",
        f"--hf_model_path={folder / 'model'}",
    ]
    shutil.rmtree(folder / "theirs", ignore_errors=True)
    began = time.perf_counter()
    with Program(folder, "theirs", arguments, on_engine=False) as program:
        return cost_of(program.process, folder / "theirs.log", began)


def check_same_bits(folder: Path) -> None:
    import shardkeep as sk
    from tests.support.oracle import assert_bits

    first, second = (sk.open(folder / name, at="params") for name in ("ours", "theirs/0/items"))
    assert set(first) == set(second)
    for name in first:
        assert_bits(first[name][...], second[name][...])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    parser.add_argument("--dir", help="where to write")
    arguments = parser.parse_args()
    config = CONFIG | TINY if arguments.tiny else CONFIG
    with tempfile.TemporaryDirectory(dir=arguments.dir) as name:
        folder = Path(name).resolve()
        # A child's peak starts at the size of its parent, so this process stays small.
        with ProcessPoolExecutor(1) as pool:
            weights = pool.submit(write_model, folder / "model", config).result()
        rounds = [(ours(folder), theirs(folder)) for _ in range(arguments.repeats)]
        check_same_bits(folder)
    print(f"{weights / 1e6:.0f} million weights in bfloat16, medians of {arguments.repeats} runs")
    print(f"{'':12}{'seconds':>10}{'peak MiB':>10}")
    for converter, costs in zip(["Shardkeep", "MaxText"], zip(*rounds, strict=True), strict=True):
        seconds = statistics.median(cost.seconds for cost in costs)
        peak = statistics.median(cost.peak_mib for cost in costs)
        print(f"{converter:12}{seconds:10.2f}{peak:10.0f}")


if __name__ == "__main__":
    main()
