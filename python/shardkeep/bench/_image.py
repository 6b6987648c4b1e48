"""Builds a container image with Shardkeep, JAX for one kind of device, and the contenders."""

import argparse
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from shardkeep._errors import MismatchError

DEVICES = {"tpu": "jax[tpu]", "gpu": "jax[cuda12]", "cpu": "jax"}
_REPOSITORY = r"([a-zA-Z0-9][a-zA-Z0-9.-]*(:\d+)?/)?[a-z0-9]+([._/-]+[a-z0-9]+)*"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--image", default="shardkeep-bench", help="its name, with any registry (%(default)s)")
    add("--tag", action="append", help="may be given several times (latest)")
    add("--jax-version", default="newest", metavar="VERSION", help="newest, nightly or X.Y.Z")
    add("--jax-index", metavar="URL", help="a public index to take JAX from; nightly needs it")
    add("--device", choices=DEVICES, default="tpu", help="default: %(default)s")
    add("--base-image", metavar="IMAGE", help="with apt, and Python 3.11 or later")
    add("--dockerfile", type=Path, metavar="FILE", help="in place of Shardkeep's own")
    add("--source", type=Path, default=".", metavar="DIR", help="a checkout of Shardkeep (.)")
    add("--no-cache", action="store_true", help="build every layer anew")
    add("--push", action="store_true", help="push each tag once it is built")
    add("--dry-run", action="store_true", help="print the commands, and run nothing")


def build(options: argparse.Namespace) -> int:
    """Builds the image that runs suites on a cluster, with Docker."""
    dockerfile = options.dockerfile or Path(__file__).with_name("Dockerfile")
    if not dockerfile.is_file():
        raise MismatchError(f"there is no Dockerfile at {dockerfile}")
    if not (options.dockerfile or (options.source / "crates/shardkeep/Cargo.toml").is_file()):
        raise MismatchError(
            f"{options.source.resolve()} is no checkout of Shardkeep: pass --source"
        )
    if not re.fullmatch(_REPOSITORY, options.image):
        raise MismatchError(f"--image takes a lower-case name with no tag, not {options.image!r}")
    for tag in options.tag or ():
        if not re.fullmatch(r"\w[\w.-]{0,127}", tag, re.ASCII):
            raise MismatchError(f"--tag takes letters, digits, `_`, `.` and `-`, not {tag!r}")
    names = [f"{options.image}:{tag}" for tag in options.tag or ["latest"]]
    command = ["docker", "build", "--file", str(dockerfile.resolve())]
    command += ["--no-cache"] * options.no_cache
    for name, value in _build_arguments(options).items():
        command += ["--build-arg", f"{name}={value}"] if value else []
    for name in names:
        command += ["--tag", name]
    pushes = [["docker", "push", name] for name in names if options.push]
    command.append(str(options.source.resolve()))
    return run_tools([command, *pushes], dry_run=options.dry_run)


def _build_arguments(options: argparse.Namespace) -> dict[str, str | None]:
    version = options.jax_version
    index = options.jax_index
    requirement = DEVICES[options.device]
    if re.fullmatch(r"\d+\.\d+\.\d+[\w.]*", version):
        requirement += f"=={version}"
    elif version not in ("newest", "nightly"):
        raise MismatchError(f"--jax-version takes newest, nightly or X.Y.Z, not {version!r}")
    if version == "nightly" and not index:
        raise MismatchError("nightly needs --jax-index, with the URL in JAX's installation guide")
    if index and not re.fullmatch(r"https?://\S+", index):
        raise MismatchError("--jax-index takes a URL that starts with https:// or http://")
    if index and re.search(r"[@?]", index):
        raise MismatchError(
            "--jax-index cannot hold a login or a token, because the image's history would show it"
            " to all who pull the image. Build your own Dockerfile with `docker build --secret`."
        )
    pip_options = ["--pre"] if version == "nightly" else []
    if index:
        pip_options.append(f"--index-url={index}")
    return {
        "BASE_IMAGE": options.base_image,
        "JAX_REQUIREMENT": requirement,
        "JAX_PIP_OPTIONS": " ".join(pip_options),
    }


def run_tools(commands: list[list[str]], *, dry_run: bool) -> int:
    """Prints and runs each command, up to the first that fails."""
    for command in commands:
        print(shlex.join(command), flush=True)
        if dry_run:
            continue
        if shutil.which(command[0]) is None:
            raise MismatchError(f"{command[0]} is not installed. --dry-run does without it.")
        if subprocess.run(command).returncode:
            return 1
    return 0
