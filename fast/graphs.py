"""CUDA graphs. Python takes longer to launch a pass's thousands of kernels than a GPU takes to run them. A graph
records the kernels once, and a replay launches them all in one call.

A replay runs the same kernels on the same memory, and none of the Python around them. So:

    shapes are fixed        inputs are padded to a few sizes, and each size has a graph
    memory is fixed         inputs are copied in, and a graph is freed when a cache that it reads has moved
    no Python runs          a function that waits for the GPU, prints or sets an attribute is not recorded

Each graph proves itself: its first replay must repeat the eager call that warmed it up. If a recording fails or
differs, the functions run eagerly from then on, and one line says why. Off CUDA they always run eagerly.
"""

import io
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.devices import send
from common.messages import say

_recording = threading.RLock()  # a warm-up watches the whole process, so two must not overlap


class Graph(NamedTuple):
    recording: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # where a replay reads its arguments
    outputs: tuple  # and where it leaves its results


class Graphs:
    """The graphs of some functions that work together, such as a tree pass and its commit."""

    def __init__(self, device: torch.device, enabled: bool = True, compile: bool = False, pooled: bool = False) -> None:
        """With `compile`, shapes are fixed on any device.

        `pooled` graphs share their memory, so each one's outputs must be read before another is replayed.
        """
        self.device = device
        self.on = enabled and device.type == "cuda"
        self.compile = compile
        self.pooled = pooled
        self.stream = torch.cuda.Stream(device) if self.on else None  # to record on
        self.recorded: dict[str, dict[Hashable, Graph]] = {}  # by the function's name, then by its key and shapes
        self.depends_on: dict[str, object] = {}  # by the function's name
        self.told: set[str] = set()

    def __deepcopy__(self, memo: dict) -> "Graphs":
        """A copy of a model has other memory, and so records anew."""
        return self.sibling()

    def sibling(self) -> "Graphs":
        """For functions that may fail without stopping these. No reason is told twice."""
        other = Graphs(self.device, self.on, self.compile)
        other.told = self.told
        return other

    def turn_off(self, reason: str) -> None:
        if self.on and reason not in self.told:
            say(f"Running eagerly, without CUDA graphs, which is slower: {reason}", on_any_rank=True)
            self.told.add(reason)
        self.on = False
        self.recorded.clear()

    @property
    def fixed_shapes(self) -> bool:
        return self.on or self.compile

    def size(self, count: int, smallest: int = 16) -> int:
        """What `count` is padded to: a power of two, if shapes are fixed."""
        if not self.fixed_shapes or count == 0:
            return count
        return max(smallest, 1 << (count - 1).bit_length())

    def run(
        self,
        name: str,
        function: Callable[..., tuple],
        *inputs: Tensor,
        rows: int | None = None,
        key: Hashable = (),
        depends_on: object = (),
        writes: Callable[[], Sequence[Tensor]] = tuple,
        watch: Callable[[], Iterable[object]] = tuple,
    ) -> tuple:
        """`function(*inputs)`, which is recorded when these shapes first come. The next replay overwrites the results.

        rows        pads the inputs to this many rows of anything, for a function that takes each row alone
        key         whatever else decides which kernels the function launches
        depends_on  when this changes, as the address of a cache may, the function's graphs are freed
        writes      gives the tensors to restore between the warm-up and the replay; idempotent writes may be left out
        watch       gives the objects whose attributes the function might set, such as the modules that it calls
        """
        if not self.on:
            return function(*(send(tensor, self.device) for tensor in inputs))
        shapes = [(rows or len(tensor), *tensor.shape[1:], tensor.dtype) for tensor in inputs]
        if name not in self.recorded or self.depends_on[name] != depends_on:
            self.recorded[name] = {}
            self.depends_on[name] = depends_on
        key = (key, *shapes)
        graph = self.recorded[name].get(key)
        if graph is None:
            own_inputs = [_pad_rows(send(tensor, self.device), rows or len(tensor)) for tensor in inputs]
            with _recording:
                return self._first_call(name, key, function, own_inputs, writes(), list(watch()))
        for place, tensor in zip(graph.inputs, inputs, strict=True):
            filled = place[: len(tensor)] if rows else place
            filled.copy_(tensor, non_blocking=True)
        graph.recording.replay()
        return graph.outputs

    def _first_call(
        self, name: str, key: Hashable, function: Callable, inputs: list, written: Sequence[Tensor], watched: list
    ) -> tuple:
        """Warm up, record, replay and compare. Whatever happens, `written` ends as one eager call leaves it."""
        before = [tensor.clone() for tensor in written]
        if self.compile:  # the compiler waits for the GPU, which is no fault of the function
            function(*inputs)
            _copy(before, written)
        with _waits() as waits, python_effects(watched) as effects:
            eager = function(*inputs)
        if waits or effects:
            self.turn_off((waits + effects)[0])
            return eager

        after = [tensor.clone() for tensor in written]
        try:
            graph = self._record(function, inputs)
            _copy(before, written)
            for output in _tensors(graph.outputs):
                output.fill_(-1)  # so that a replay which does nothing cannot pass
            graph.recording.replay()
            agrees = all(map(_is_close, [*_tensors(graph.outputs), *written], [*_tensors(eager), *after]))
            fault = None if agrees else "a graph's replay differs from the eager pass"
        except Exception as error:  # a layer's own kernels can fail in any way
            fault = f"recording failed ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
        if fault:
            self.turn_off(fault)
            _copy(before, written)
            return function(*inputs)
        self.recorded[name][key] = graph
        return graph.outputs

    def _record(self, function: Callable, inputs: list[Tensor]) -> Graph:
        recording = torch.cuda.CUDAGraph()
        others = [graph for graphs in self.recorded.values() for graph in graphs.values()]
        pool = others[0].recording.pool() if self.pooled and others else None
        with (
            _own_cublas_workspace(),
            torch.cuda.stream(self.stream),  # torch.cuda.graph does not leave its stream if the recording fails
            torch.cuda.graph(recording, pool, self.stream, capture_error_mode="thread_local"),
        ):
            outputs = function(*inputs)
        return Graph(recording, inputs, outputs)


def _pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """A copy, with rows of zeros at the end."""
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, rows - len(tensor)))


def compiled(forward: Callable) -> Callable:
    """Compile a layer's forward for each shape. The compiler goes by source, so layers of a kind share the result."""
    more_shapes = torch._dynamo.config.patch(recompile_limit=256)  # kinds of layer, times sizes, times lengths
    return more_shapes(torch.compile(forward, dynamic=False))


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Or a graph would use the workspace in an earlier graph's memory, which is freed with that graph."""
    forget_workspaces = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)  # a CPU build has none
    forget_workspaces()
    try:
        yield
    finally:
        forget_workspaces()


def _attributes(objects: Iterable[object]) -> list[tuple]:
    """A summary that changes when an attribute of one of these objects is set, or grows."""

    def summary(value: Any) -> Any:
        if isinstance(value, bool | int | float | str | None):
            return repr(value)
        return id(value), len(value) if isinstance(value, Sized) and not torch.is_tensor(value) else None

    return [(type(each).__name__, name, summary(value)) for each in objects for name, value in vars(each).items()]


@contextmanager
def python_effects(watched: list) -> Iterator[list[str]]:
    """Yields a list. After the block, it names what the block did that would be left out if no Python ran."""
    effects: list[str] = []
    before = _attributes(watched)
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        yield effects
    sys.stdout.write(out.getvalue())
    sys.stderr.write(err.getvalue())

    if out.getvalue() or err.getvalue():
        effects.append("a layer prints")
    for kind, name, _ in sorted(set(_attributes(watched)) - set(before), key=str):
        effects.append(f"a pass sets {kind}.{name}")


@contextmanager
def _waits() -> Iterator[list[str]]:
    """The same for waits. A recording that meets one breaks off, and can leave CUDA's allocator unusable."""
    waits: list[str] = []
    sync_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")  # the mode holds for all threads, and "error" would stop the others
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(sync_mode)

    for warning in caught:
        if "called a synchronizing CUDA operation" in str(warning.message):
            waits.append("a layer waits for the GPU, to read a value or a size")
        elif "Synchronization debug mode" not in str(warning.message):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def _tensors(outputs: tuple) -> list[Tensor]:
    return [output for output in outputs if torch.is_tensor(output)]


def _copy(sources: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        destination.copy_(source)


def _is_close(replayed: Tensor, eager: Tensor) -> bool:
    """The same kernels give the same bits, but for those that add up in no fixed order."""
    if not eager.is_floating_point():
        return torch.equal(replayed, eager)
    tolerance = torch.finfo(eager.dtype).eps ** 0.5 / 4
    return torch.allclose(replayed, eager, rtol=tolerance, atol=tolerance, equal_nan=True)
