"""Turns a step function into one that runs without Python, and checks that its bits are the same.

A step function takes tensors of fixed shapes, updates some of them in place, and returns nothing.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from bitfold.coding.device.fusion import fuse_graph
from bitfold.coding.device.modes import DeviceMode, is_out_of_memory
from bitfold.errors import get_first_line
from bitfold.models.torch_private import trace_graph, tree_leaves, tree_map_only

type BoundStep = Callable[[], Any]  # A step function, bound to its tensors.

_LOGGER = logging.getLogger(__name__)


class UntraceableError(Exception):
    """A step does not run the same operations on tensors of the same shapes at every call."""


def accelerate(
    function: Callable[..., None],
    arguments: Sequence[Any],
    mode: DeviceMode,
    is_correct: Callable[[BoundStep], bool],
) -> tuple[BoundStep, DeviceMode]:
    """Return `function` bound to `arguments`, in the highest mode up to `mode` that works.

    Call it, and the result, under `torch.inference_mode`, with the tensors' device current.

    Args:
        function: A step function. It is run a few times, which changes `arguments`.
        arguments: Tensors, or nested tuples and lists of them.
        mode: The highest mode to try.
        is_correct: Runs a candidate, and compares its results with those of eager code.

    Returns:
        The bound step, and the mode that it runs in.

    Raises:
        torch.OutOfMemoryError: The device cannot hold the step's intermediate results.
    """
    module = None
    for candidate_mode in (DeviceMode.FUSED, DeviceMode.TRACED):
        if candidate_mode > mode:
            continue
        try:
            module = module or trace_step(function, arguments)
            is_fused = candidate_mode == DeviceMode.FUSED
            step = _capture_graph(fuse_graph(module) if is_fused else module, arguments)
            if is_correct(step):
                return step, candidate_mode
            _LOGGER.warning("the %s step gives other bits, and is not used", candidate_mode.name)
        except Exception as error:  # Users' code, the tracer and the compiler raise many types.
            if is_out_of_memory(error):
                raise
            _LOGGER.info(
                "no %s step: %s", candidate_mode.name, get_first_line(error), exc_info=True
            )
            if module is None:
                break
    return partial(function, *arguments), DeviceMode.EAGER


def accelerate_checked(
    function: Callable[..., None], arguments: Sequence[Any], mode: DeviceMode
) -> tuple[BoundStep, DeviceMode]:
    """`accelerate`, checked by one step from the present values of `arguments`, which it keeps.

    The values should be realistic, and must be valid for three steps in a row.
    """
    if mode == DeviceMode.EAGER:
        return partial(function, *arguments), mode
    initial, expected = (tree_map_only(Tensor, torch.clone, arguments) for _ in range(2))
    function(*expected)

    def is_correct(step: BoundStep) -> bool:
        copy_tensors(arguments, initial)
        step()
        is_equal = all(map(torch.equal, tree_leaves(arguments), tree_leaves(expected)))
        copy_tensors(arguments, initial)
        return is_equal

    result = accelerate(function, arguments, mode, is_correct)
    copy_tensors(arguments, initial)
    return result


def copy_tensors(targets: Any, sources: Any) -> None:
    """Copy each tensor of the nested `sources` into its counterpart in `targets`."""
    for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
        if target is not source:
            target.copy_(source)


def trace_step(function: Callable[..., None], arguments: Sequence[Any]) -> fx.GraphModule:
    """Run `function` once, and return its basic operations as a graph of the arguments' tensors.

    Raises:
        UntraceableError: A shape depends on a tensor's values, or a tensor changes device.
        RuntimeError: Python code reads a tensor's values.
    """
    module = trace_graph(function, arguments)
    for node in module.graph.nodes:
        tags = getattr(node.target, "tags", ())
        values = tree_leaves([source.meta.get("val") for source in node.all_input_nodes])
        tensors = [value for value in values if isinstance(value, Tensor)]
        is_gather = node.target is torch.ops.aten.index.Tensor and all(
            index.dtype != torch.bool for index in tensors[1:]
        )
        if torch.Tag.dynamic_output_shape in tags and not is_gather:
            raise UntraceableError(f"the shape of the result of {node.target} depends on values")
        tensors += [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]
        if len({tensor.device for tensor in tensors if tensor.dim()}) > 1:
            raise UntraceableError(f"{node.target} moves a tensor between devices")
    return module


def _capture_graph(module: fx.GraphModule, arguments: Sequence[Any]) -> BoundStep:
    tensors = tree_leaves(arguments)
    step = partial(module, *tensors)
    step()  # Compiles and tunes kernels, which a capture does not allow.
    if not tensors[0].is_cuda:
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        step()
    return partial(_replay_graph, graph, step)


def _replay_graph(graph: torch.cuda.CUDAGraph, _step: BoundStep) -> None:
    """The graph holds bare addresses, so `_step` keeps their tensors allocated."""
    graph.replay()
