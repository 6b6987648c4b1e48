"""Turns a checkpoint of MaxText into a folder that `from_pretrained` opens.

python examples/maps/from_maxtext.py smollm served --template hf://HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
from typing import Any

from families import LANGUAGE_MODEL, Model
from layout import DECODER, PARAMS

import shardkeep as sk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", help="what load_parameters_path takes, such as run/0/items")
    parser.add_argument("folder", help="a new folder")
    parser.add_argument("--template", required=True, help="the model that training started from")
    parser.add_argument("--dtype", help="by default the template's")
    arguments = parser.parse_args()

    model = Model(arguments.template)
    names = (leaf.name for leaf in sk.describe(arguments.checkpoint).leaves)
    scan_layers = not any(name.startswith(f"{DECODER}/layers_0/") for name in names)
    view = {"select": f"{PARAMS}/*", "mapping": model.mapping(scan_layers).inverse}
    output = {"template": arguments.template, "dtype": arguments.dtype, "metadata": {}}
    if model.sees_images:
        tensors = with_vision(arguments.checkpoint, view, arguments.template)
        sk.convert(tensors, arguments.folder, **output)
    else:
        sk.convert(arguments.checkpoint, arguments.folder, **view, **output)


def with_vision(checkpoint: str, view: dict[str, Any], template: str) -> dict[str, Any]:
    """The checkpoint's language model beside the template's other weights, all in memory."""
    language = sk.load(checkpoint, **view, dtype="float32")
    others = {
        name: array[...]
        for name, array in sk.open(template).items()
        if not name.startswith(LANGUAGE_MODEL)
    }
    return others | {LANGUAGE_MODEL + name: array for name, array in language.items()}


if __name__ == "__main__":
    try:
        main()
    except (OSError, sk.CheckpointError) as error:
        raise SystemExit(str(error)) from None
