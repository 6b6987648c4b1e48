"""Finds the map of a model on the Hugging Face Hub, or in a folder."""

import json
from pathlib import Path

import gemma
import layout
import llama
import qwen

import shardkeep as sk

FAMILIES = {"llama": llama, "qwen2": qwen, "qwen3": qwen, "gemma3_text": gemma}
# How the names of the language model begin, in a model that also sees images.
LANGUAGE_MODEL = "language_model."


class Model:
    def __init__(self, name: str) -> None:
        whole = json.loads(config_file(name).read_text(encoding="utf-8-sig"))
        self.sees_images = "text_config" in whole
        self.config = whole.get("text_config", whole)
        kind = self.config.get("model_type")
        layout.require(kind in FAMILIES, f"the model_type {kind!r}")
        self.family = FAMILIES[kind]

    def mapping(self, scan_layers: bool) -> sk.WeightMap:
        """From the language model's names in transformers to MaxText's."""
        return sk.WeightMap(self.family.rules(self.config, scan_layers))

    def settings(self, scan_layers: bool) -> layout.Settings:
        return self.family.settings(self.config) | {"scan_layers": scan_layers}


def config_file(name: str) -> Path:
    if not name.startswith("hf://"):
        return Path(name, "config.json")
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.removeprefix("hf://").partition("@")
    return Path(hf_hub_download(repository, "config.json", revision=revision or None))
