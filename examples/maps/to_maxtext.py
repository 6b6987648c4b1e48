"""Turns a Llama, Qwen or Gemma model into a checkpoint for MaxText, and prints its settings.

python examples/maps/to_maxtext.py hf://HuggingFaceTB/SmolLM2-135M-Instruct smollm
"""

import argparse
import os
import re

from families import LANGUAGE_MODEL, Model

import shardkeep as sk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="hf://NAME[@REVISION], or a folder")
    parser.add_argument("checkpoint", help="a new folder, which may be in a bucket")
    parser.add_argument("--unscanned", action="store_true", help="for scan_layers=false")
    parser.add_argument("--dtype", help="by default the model's, or float32 if values are changed")
    arguments = parser.parse_args()

    model = Model(arguments.model)
    scan_layers = not arguments.unscanned
    settings = model.settings(scan_layers)
    mapping = model.mapping(scan_layers)
    # In the model's own dtype, a scale or an offset would round some bits away.
    changes_values = any(rule.scale or rule.offset for rule in mapping.rules)
    sk.convert(
        arguments.model,
        arguments.checkpoint,
        to="orbax",
        select=f"{LANGUAGE_MODEL}*" if model.sees_images else None,
        rename={f"^{re.escape(LANGUAGE_MODEL)}": ""} if model.sees_images else None,
        mapping=mapping,
        dtype=arguments.dtype or ("float32" if changes_values else None),
        metadata={"scan_layers": scan_layers},
    )
    is_url = "://" in arguments.checkpoint
    path = arguments.checkpoint if is_url else os.path.abspath(arguments.checkpoint)
    for name, value in (settings | {"load_parameters_path": path}).items():
        print(f"{name}={value}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, sk.CheckpointError) as error:
        raise SystemExit(str(error)) from None
