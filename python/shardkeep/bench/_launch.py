"""Writes a Kubernetes JobSet that runs a suite, with a ConfigMap that holds the suite's files."""

import argparse
import re
import secrets
import tokenize
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from shardkeep import _arguments
from shardkeep._errors import MismatchError
from shardkeep.bench import _folder, _image, _results, _suite_file

_SUITE_MOUNT = "/suite"
_PORT = 8476
_JOB = "hosts"
_RESOURCES = {"tpu": "google.com/tpu", "gpu": "nvidia.com/gpu"}
_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


class _Dumper(yaml.SafeDumper):
    """Writes the ConfigMap's files as blocks that a person can read."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    add("suite", type=Path, metavar="SUITE.yaml")
    add("--image", required=True, help="as the command `image` built it, with its tag")
    add("--storage", metavar="CLAIM[:PATH]", help="mount a volume claim, at /mnt/CLAIM", **many)
    add("--folder", metavar="PATH_OR_URL", help="the storage to measure (the first --storage)")
    add("--device", choices=_image.DEVICES, default="tpu", help="default: %(default)s")
    add("--hosts", type=int, default=1, metavar="N", help="hosts in each slice (1)")
    add("--slices", type=int, default=1, metavar="N", help="TPU slices (1)")
    add("--chips", type=int, default=4, metavar="N", help="accelerators on each host (4)")
    add("--node-selector", metavar="LABEL=VALUE", help="run on such nodes", **many)
    add("--env", metavar="NAME=VALUE", help="set an environment variable", **many)
    add("--secret", metavar="NAME", help="take environment variables from a Secret", **many)
    add("--service-account", metavar="NAME")
    add("--priority", metavar="CLASS", help="the pods' priority class")
    add("--namespace", metavar="NAME")
    add("--name", help="of the JobSet (the suite's, with a random end)")
    _results.add_folder_argument(parser)
    add("--dry-run", action="store_true", help="print the manifest, and submit nothing")


def launch(options: argparse.Namespace) -> int:
    """Writes a JobSet that runs the suite on every host, and submits it with kubectl."""
    from shardkeep.bench import _suite

    for name in ("hosts", "slices", "chips"):
        _arguments.whole(f"--{name}", getattr(options, name), 1)
    if options.slices > 1 and options.device != "tpu":
        raise MismatchError("--slices is for TPUs. For other devices, raise --hosts.")
    mounts = _mounts(options.storage)
    data = _suite_file.read(options.suite) | {"processes": options.hosts * options.slices}
    if options.device != "cpu":
        data.pop("cpu_devices", None)
    data["folder"] = options.folder or next(iter(mounts), data.get("folder"))
    suite, _ = _suite.parse(data)
    if suite.folder is None:
        raise MismatchError(
            "the hosts need storage in common: pass --storage, or a URL as --folder"
        )
    for path in filter(None, [suite.folder, suite.checkpoint.path]):
        if "://" not in path and not any(map(PurePosixPath(path).is_relative_to, mounts)):
            raise MismatchError(f"the hosts will not see {path}: it is on no --storage")

    name = _name(options, suite.name)
    metadata = _present(name=name, namespace=options.namespace)
    manifest = yaml.dump_all(
        [
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": _files(data)},
            _job_set(options, metadata, _pod(options, name, mounts)),
        ],
        Dumper=_Dumper,
        sort_keys=False,
    )
    if options.dry_run:
        print(manifest, end="")
        return 0
    file = options.out.resolve() / f"{name}.yaml"
    _results.make_folder(options.out)
    _results.write(file, manifest)
    return _image.run_tools([["kubectl", "create", "--filename", str(file)]], dry_run=False)


def _mounts(storage: list[str]) -> dict[str, str]:
    """Claims by the path at which they are mounted."""
    mounts = {}
    for item in storage:
        claim, _, path = item.partition(":")
        path = path or f"/mnt/{claim}"
        if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", claim) or not _folder.is_local(path):
            raise MismatchError(
                f"--storage takes a claim's name and an absolute path, not {item!r}"
            )
        if path in mounts or path == _SUITE_MOUNT:
            raise MismatchError(f"--storage {item}: something else is mounted at {path}")
        mounts[path] = claim
    return mounts


def _name(options: argparse.Namespace, suite: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", suite.lower())[:24].strip("-")
    name: str = options.name or "-".join(filter(None, ["bench", stem, secrets.token_hex(3)]))
    # The names of pods must fit a DNS label.
    room = 63 - len(f"-{_JOB}-{options.slices - 1}-{options.hosts - 1}-xxxxx")
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name) or len(name) > room:
        raise MismatchError(
            f"--name takes up to {room} lower-case letters, digits and `-`, and not {name!r}"
        )
    return name


def _files(data: dict[str, Any]) -> dict[str, str]:
    """The suite, and the files of its own benchmarks. Points `data` at their copies."""
    files: dict[str, str] = {}
    for entry in _suite_file.entries(data):
        if source := _suite_file.source_file(entry["benchmark"]):
            with tokenize.open(source) as stream:
                text = stream.read()
            name = re.sub(r"[^a-zA-Z0-9._-]", "_", source.name)
            while files.setdefault(name, text) != text:
                name = f"_{name}"
            entry["benchmark"] = f"{name}:{entry['benchmark'].rpartition(':')[2]}"
    return {"suite.yaml": yaml.safe_dump(data, sort_keys=False, default_flow_style=None)} | files


def _job_set(
    options: argparse.Namespace, metadata: dict[str, Any], pod: dict[str, Any]
) -> dict[str, Any]:
    job = {
        "parallelism": options.hosts,
        "completions": options.hosts,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        "template": {"spec": pod},
    }
    # Each slice must have a node pool to itself.
    exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata | _present(annotations=options.device == "tpu" and exclusive),
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": {"maxRestarts": 0},
            "replicatedJobs": [
                {"name": _JOB, "replicas": options.slices, "template": {"spec": job}}
            ],
        },
    }


def _pod(options: argparse.Namespace, name: str, mounts: dict[str, str]) -> dict[str, Any]:
    # Without a volume for the results, the log of process 0 has them.
    output = ["--out", _literal(f"{next(iter(mounts))}/bench-results")] if mounts else ["--json"]
    joining = [
        "--coordinator",
        f"{name}-{_JOB}-0-0.{name}:{_PORT}",
        "--process-id",
        "$(HOST_INDEX)",
    ]
    volumes = {claim: f"storage-{number}" for number, claim in enumerate(mounts.values())}
    resource = _RESOURCES.get(options.device)
    container = _present(
        name="bench",
        image=options.image,
        command=["python3", "-m", "shardkeep.bench"],
        args=[
            f"{_SUITE_MOUNT}/suite.yaml",
            *output,
            *(["--distributed"] if options.device == "tpu" else joining),
        ],
        env=[
            {"name": "HOST_INDEX", "valueFrom": {"fieldRef": {"fieldPath": _INDEX}}},
            *({"name": k, "value": _literal(v)} for k, v in _pairs("--env", options.env).items()),
        ],
        envFrom=[{"secretRef": {"name": secret}} for secret in options.secret],
        ports=[{"containerPort": _PORT}],
        resources=resource and {"limits": {resource: options.chips}},
        volumeMounts=[
            {"name": "suite", "mountPath": _SUITE_MOUNT, "readOnly": True},
            # A container's own is 64 MiB, too little for collectives.
            {"name": "memory", "mountPath": "/dev/shm"},
            *({"name": volumes[claim], "mountPath": path} for path, claim in mounts.items()),
        ],
    )
    return _present(
        restartPolicy="Never",
        serviceAccountName=options.service_account,
        priorityClassName=options.priority,
        nodeSelector=_pairs("--node-selector", options.node_selector),
        containers=[container],
        volumes=[
            {"name": "suite", "configMap": {"name": name}},
            {"name": "memory", "emptyDir": {"medium": "Memory"}},
            *({"name": v, "persistentVolumeClaim": {"claimName": c}} for c, v in volumes.items()),
        ],
    )


def _pairs(flag: str, items: list[str]) -> dict[str, str]:
    for item in items:
        if item.find("=") < 1:
            raise MismatchError(f"{flag} takes NAME=VALUE, not {item!r}")
    return dict(item.split("=", 1) for item in items)


def _literal(text: str) -> str:
    """Kubernetes would expand `$(NAME)`."""
    return text.replace("$", "$$")


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
