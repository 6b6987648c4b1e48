"""The built-in benchmark `tiers`: a step through the tier service, and then without it."""

import contextlib
import dataclasses
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from shardkeep import multihost
from shardkeep._errors import MismatchError, StorageError
from shardkeep.bench import _checkpoint, _contenders
from shardkeep.bench._definition import Context, Options, benchmark
from shardkeep.bench._folder import Folder
from shardkeep.bench._metrics import Metrics
from shardkeep.bench._trial import Trial
from shardkeep.tiers import Client

_LONGEST_START_SECONDS = 600
_LONGEST_COPY_SECONDS = 6 * 3600


@dataclasses.dataclass(frozen=True)
class TierOptions(Options):
    contender: _contenders.Name = "shardkeep"
    url: str | None = None
    fast: str | None = None

    def __post_init__(self) -> None:
        if self.url is not None and self.fast is not None:
            raise MismatchError("a service at `url` has its own fast tier, so leave `fast` out")

    def is_valid(self) -> bool:
        """The service takes only checkpoints that show when they are complete."""
        return self.contender not in ("jax", "shardkeep-serialization", "safetensors")


@benchmark(TierOptions)
def tiers(context: Context[TierOptions], metrics: Metrics) -> None:
    trial = Trial(context.options.contender, context.pytree, metrics)
    # The name of its folder keeps this case apart from the run's others at a shared service.
    step = f"bench-{context.run_id}-{os.path.basename(context.path)}", context.repeat_index
    with _service(context) as url:
        client = Client(url)
        # Calls to the service skip the priming of memory, and so its barrier. This one lines the
        # processes up for `resolve`, and the one that ends a save does so for `finalize`.
        multihost.sync_global_processes("resolve")
        with metrics.measure("resolve", together=False):
            path = Folder(client.resolve(*step))
        trial.save("save", path)
        with metrics.measure("finalize", together=False):
            client.finalize(*step)
        with metrics.measure("until durable", together=False):
            client.wait(*step, timeout=_LONGEST_COPY_SECONDS)
        trial.load("restore", path, cached=False)
        if multihost.process_index() == 0:
            client.delete(*step)
    # Arrays remember their copies on the host, which the first save had to make.
    trial = Trial(context.options.contender, _checkpoint.fresh_copy(context.pytree), metrics)
    trial.save("direct save", context.path / "direct")
    trial.load("direct restore", context.path / "direct", cached=False)


@contextlib.contextmanager
def _service(context: Context[TierOptions]) -> Iterator[str]:
    """The URL of the given service, or of one that process 0 runs meanwhile."""
    if context.options.url is not None:
        yield context.options.url
        return
    if len(set(multihost.all_gather(socket.gethostname()))) > 1:
        raise MismatchError("on several hosts, `tiers` needs the `url` of a running service")
    with contextlib.ExitStack() as stack:
        url = _start(context, stack) if multihost.process_index() == 0 else ""
        yield multihost.broadcast_one_to_all(url)


def _start(context: Context[TierOptions], stack: contextlib.ExitStack) -> str:
    parent = context.options.fast and os.path.expanduser(context.options.fast)
    own = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardkeep-bench-", dir=parent))
    command = [sys.executable, "-m", "shardkeep", "serve", "--listen=127.0.0.1:0"]
    command += [f"--fast={own}/fast", f"--state={own}/state", f"--durable={context.path}/durable"]
    service = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(service.kill)
    assert service.stdout is not None
    has_spoken = select.select([service.stdout], [], [], _LONGEST_START_SECONDS)[0]
    line = service.stdout.readline() if has_spoken else ""
    if not line.startswith("listening on "):
        raise StorageError("the tier service did not start")
    return line.split()[-1]
