"""Every rank holds the whole drafter, learns from its own rows, and keeps a share of the optimiser."""

import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from datetime import timedelta
from typing import Any, TextIO

import torch
import torch.distributed as dist

from common.devices import pick_device
from common.messages import Refusal

STEP_TIMEOUT = timedelta(minutes=20)  # a rank that is this late for a step, an evaluation or a save has hung
DATA_TIMEOUT = timedelta(hours=12)  # the longest that a rank may lag in loading the target, writing or tokenising


class Ranks(AbstractContextManager):
    """The processes that torchrun started, or this one alone."""

    def __init__(self, device: str) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.device = pick_device(device)
        if self.device.type == "cuda" and not torch._C._accelerator_getAllocatorSettings():  # PYTORCH_ALLOC_CONF
            # Rows differ in size, and would leave fixed segments in fragments. NCCL reads this when its group is made.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        if self.size == 1:
            return
        if self.device.type == "cuda":
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            if self.device.index >= torch.cuda.device_count():
                raise Refusal(f"this node has {torch.cuda.device_count()} GPUs: lower --nproc_per_node to that")
            torch.cuda.set_device(self.device)
        elif self.device.type != "cpu":
            raise Refusal(f"several ranks cannot share {self.device}: run one, or pass --device=cpu")
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=STEP_TIMEOUT)
        self.step_group = dist.new_group(backend="gloo", timeout=STEP_TIMEOUT)
        self.data_group = dist.new_group(backend="gloo", timeout=DATA_TIMEOUT)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.step_group)
        return values

    def sum(self, values: dict[str, Any]) -> dict[str, Any]:
        """Each tensor or number, summed over the ranks in fp64, as a NumPy value."""
        on_host = {name: torch.as_tensor(value).cpu().double().numpy() for name, value in values.items()}
        sums: dict[str, Any] = defaultdict(float)
        for of_a_rank in self.gather(on_host):
            for name, value in of_a_rank.items():
                sums[name] += value
        return sums

    def wait(self) -> None:
        """Wait for the other ranks, through work that can take hours."""
        if self.size > 1:
            dist.barrier(self.data_group)

    @contextmanager
    def refusing_together(self) -> Iterator[None]:
        """Wait for all ranks at the end of the block. If one of them was refused in it, all are, with its message."""
        mine = None
        try:
            yield
        except Refusal as refusal:
            mine = refusal
        for refused in [mine, *self.gather(mine)]:
            if refused:
                raise refused

    def shard(self, optimizer_class: Any, parameters: list[Any], **settings: Any) -> torch.optim.Optimizer:
        """An optimiser of which each rank keeps the state for a share of the parameters."""
        if self.size == 1:
            return optimizer_class(parameters, **settings)
        from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

        return ZeroRedundancyOptimizer(parameters, optimizer_class, **settings)

    def __exit__(self, error: Any, *_: object) -> None:
        if self.size > 1 and error in (None, SystemExit):  # all ranks come here together
            self.wait()
            dist.destroy_process_group()


# ---------------------------------------------------------------------------------------------------------------------
# A signal asks a run to stop, and the run does so once it has saved. Losing its terminal does not end it.

# Ctrl-C and Ctrl-\, kill, a dropped ssh session, and the warnings of job schedulers
STOP_SIGNALS = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Yields a list, to which each stop signal is added as it comes."""
    caught: list[int] = []
    names = [name for name in STOP_SIGNALS if hasattr(signal, name)]
    if "SIGHUP" in names and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        names.remove("SIGHUP")
    numbers = [getattr(signal, name) for name in names]
    handlers = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        with redirect_stderr(_UnbreakableStream(sys.stderr)):  # type: ignore[type-var]
            yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _UnbreakableStream:
    """Writes to the null device once nobody reads the stream. Ctrl-C ends a `| tee` too, before the run has saved."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.write = self._guarded(stream.write)
        self.flush = self._guarded(stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def _guarded(self, method: Callable) -> Callable:
        def guarded(*text: str) -> Any:
            try:
                return method(*text)
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())

        return guarded
