"""The image and the JobSet, with stand-ins for Docker and kubectl that note their arguments."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from shardkeep import bench
from shardkeep.bench._command import main
from tests.support.paths import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.processes]


DOCKERFILE = Path(bench.__file__).with_name("Dockerfile")
MINE = """
from shardkeep import bench, multihost

@bench.benchmark(bench.Options)
def mine(context, metrics):
    metrics.record("id", context.run_id)

@bench.benchmark(bench.Options)
def last(context, metrics):
    assert multihost.process_index() == 0, "only here"
"""
SUITE = """
extends: base.yaml
benchmarks:
  - benchmark: save_load
  - benchmark: my benchmarks.py:mine
  - benchmark: my benchmarks.py:last
"""
BASE = "{cpu_devices: 2, repeats: 1, checkpoint: {spec: {w: {shape: [8], sharding: [devices]}}}}"
LAUNCH = ["launch", "My_Suite.yaml", "--image", "bench:v1"]


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    """The tools fail for the tag `broken`."""
    for tool in ("docker", "kubectl"):
        (tmp_path / tool).write_text(
            f'#!/bin/sh\necho {tool} "$@" >> calls\ncase "$*" in *:broken*) exit 3; esac\n'
        )
        (tmp_path / tool).chmod(0o755)
    files = {"My_Suite.yaml": SUITE, "base.yaml": BASE, "my benchmarks.py": MINE, "calls": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return lambda: (tmp_path / "calls").read_text().splitlines()


def manifest(capsys, *arguments):
    assert main([*LAUNCH, *arguments, "--dry-run"]) == 0
    files, job_set = yaml.safe_load_all(capsys.readouterr().out)
    job = job_set["spec"]["replicatedJobs"][0]
    return files, job_set, job, job["template"]["spec"]["template"]["spec"]


def test_every_option_of_the_image_reaches_docker_and_its_dockerfile(calls, capsys):
    arguments = "--image host:5000/b --tag v1 --jax-version 0.10.2 --device gpu --base-image base"
    assert (
        main(["image", "--source", str(ROOT), *arguments.split(), "--no-cache", "--dry-run"]) == 0
    )
    assert shlex.split(capsys.readouterr().out) == [
        *["docker", "build", "--file", str(DOCKERFILE.resolve()), "--no-cache"],
        *["--build-arg", "BASE_IMAGE=base", "--build-arg", "JAX_REQUIREMENT=jax[cuda12]==0.10.2"],
        *["--tag", "host:5000/b:v1", str(ROOT.resolve())],
    ]
    assert not calls()
    nightly = ["--jax-version", "nightly", "--jax-index", "http://localhost/simple"]
    assert main(["image", "--source", str(ROOT), *nightly, "--base-image", "base"]) == 0
    assert "JAX_PIP_OPTIONS=--pre --index-url=http://localhost/simple" in calls()[0]
    declared = re.findall(r"^ARG (\w+)", DOCKERFILE.read_text(), re.MULTILINE)
    assert re.findall(r"--build-arg (\w+)", calls()[0]) == declared


def test_tags_are_pushed_only_after_a_good_build(calls):
    image = ["image", "--dockerfile", "calls", "--push", "--tag", "a"]
    assert main([*image, "--tag", "broken"]) == 1
    assert main([*image, "--tag", "b"]) == 0
    assert calls()[2:] == ["docker push shardkeep-bench:a", "docker push shardkeep-bench:b"]


def test_a_tpu_job_set_has_its_slices_chips_and_storage(calls, capsys):
    arguments = "--slices 2 --hosts 4 --storage lustre --storage nfs:/data --folder /data/x"
    more = ["--node-selector", "topology=4x4", "--env", "A=$(B) c=d", "--secret", "keys"]
    files, job_set, job, pod = manifest(capsys, *arguments.split(), *more)
    (container,) = pod["containers"]
    assert re.fullmatch(r"bench-my-suite-[0-9a-f]+", job_set["metadata"]["name"])
    assert (job["replicas"], job["template"]["spec"]["completions"]) == (2, 4)
    assert container["resources"] == {"limits": {"google.com/tpu": 4}}
    assert container["args"][1:] == ["--out", "/mnt/lustre/bench-results", "--distributed"]
    assert container["env"][-1] == {"name": "A", "value": "$$(B) c=d"}
    assert pod["nodeSelector"] == {"topology": "4x4"}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/data"]["persistentVolumeClaim"] == {"claimName": "nfs"}
    assert mounted["/suite"]["configMap"] == {"name": files["metadata"]["name"]}
    suite = yaml.safe_load(files["data"]["suite.yaml"])
    assert suite["folder"] == "/data/x" and "cpu_devices" not in suite
    assert not calls() and not os.path.exists("bench-results")


def test_launch_submits_the_file_that_it_wrote(calls, tmp_path):
    assert main([*LAUNCH, "--folder", "gs://bucket/x", "--name", "one"]) == 0
    file = tmp_path / "bench-results/one.yaml"
    assert calls() == [f"kubectl create --filename {file}"]
    assert [item["kind"] for item in yaml.safe_load_all(file.read_text())] == [
        "ConfigMap",
        "JobSet",
    ]


def test_the_pods_command_runs_the_suite_from_the_config_map_up_to_a_failure(tmp_path, capsys):
    arguments = ["--device", "cpu", "--hosts", "2", "--name", "n", "--storage", f"c:{tmp_path}/c"]
    files, _, _, pod = manifest(capsys, *arguments)
    (tmp_path / "suite").mkdir()
    for name, text in files["data"].items():
        (tmp_path / "suite" / name).write_text(text)
    (tmp_path / "my benchmarks.py").unlink()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    (container,), pods = pod["containers"], []
    assert "n-hosts-0-0.n:8476" in container["args"]
    for index in "01":
        here = {"n-hosts-0-0.n:8476": address, "$(HOST_INDEX)": index}
        here["/suite/suite.yaml"] = "suite/suite.yaml"
        command = [here.get(word, word) for word in container["command"][1:] + container["args"]]
        pods.append(subprocess.Popen([sys.executable, *command]))
    try:
        assert [process.wait(200) for process in pods] == [1, 1]
    finally:
        for process in pods:
            process.kill()
    assert os.listdir(tmp_path / "c") == ["bench-results"]
    (file,) = tmp_path.glob("c/bench-results/*.json")
    results = json.loads(file.read_text())
    assert results["cases"][1]["figures"]["id"]["value"]["processes"] == [results["run_id"]] * 2
    assert [case["status"] for case in results["cases"]] == ["ok", "ok", "failed"]
    assert "AssertionError: only here" in results["cases"][2]["reason"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["image"], "no checkout of Shardkeep"),
        (["image", "--dockerfile", "absent"], "no Dockerfile"),
        (["image", "--dockerfile", "calls", "--image", "a:b"], "with no tag"),
        (["image", "--dockerfile", "calls", "--tag", "a b"], "--tag takes"),
        (["image", "--dockerfile", "calls", "--jax-version", "latest"], "newest, nightly or"),
        (["image", "--dockerfile", "calls", "--jax-version", "nightly"], "--jax-index"),
        (LAUNCH, "storage in common"),
        ([*LAUNCH, "--storage", "c", "--folder", "/tmp"], "will not see /tmp"),
        ([*LAUNCH, "--storage", "c:relative"], "an absolute path"),
        ([*LAUNCH, "--storage", "c", "--name", "x" * 50], "up to 47"),
        ([*LAUNCH, "--storage", "c", "--env", "A"], "NAME=VALUE"),
        ([*LAUNCH, "--storage", "c", "--device", "gpu", "--slices", "2"], "for TPUs"),
        (["My_Suite.yaml", "--process-id", "0"], "go together"),
    ],
)
def test_bad_arguments_are_refused_before_any_tool_runs(calls, capsys, arguments, complaint):
    assert main(arguments) == 2
    assert complaint in capsys.readouterr().err
    assert not calls()


@pytest.mark.parametrize(
    "index", ["https://me:hunter2@localhost/simple", "https://localhost/?t=hunter2", "me:hunter2@x"]
)
def test_an_index_with_a_secret_is_refused_and_not_shown(calls, capsys, index):
    assert main(["image", "--dockerfile", "calls", "--jax-index", index]) == 2
    shown = "".join(capsys.readouterr())
    assert "--jax-index" in shown
    assert "hunter2" not in shown
    assert not calls()
