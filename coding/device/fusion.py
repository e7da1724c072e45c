"""Compiles a traced graph with Inductor, the compiler of `torch.compile`, without changing a bit.

Nothing fuses across a matrix product, so the graph is cut there, and each distinct segment is
compiled once. A network of thirty equal layers then compiles about as fast as one layer.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from bitfold.models.torch_private import compile_graph

aten = torch.ops.aten

# Matrix products, and updates of a few entries of a large buffer, which Inductor might copy whole.
_UNFUSED = {aten.mm, aten.bmm, aten._int_mm, aten.index_copy_, aten.scatter_}
_OPTIONS = {
    "emulate_precision_casts": True,  # Also turns off fused multiply-add in Triton.
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "pattern_matcher": False,  # Its rewrites hold in real arithmetic only.
}

_compiled_segments: dict[Hashable, Callable[..., Any]] = {}


def fuse_graph(module: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of `module` that calls compiled segments, which compile at their first call."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    module = fx.GraphModule(module, graph)
    _hoist_divisors(module)
    operations = [node for node in graph.nodes if node.op == "call_function"]
    for is_unfused, run in itertools.groupby(operations, _is_unfused):
        nodes = list(run)
        if not (is_unfused or all(getattr(node.target, "is_view", True) for node in nodes)):
            _replace_by_segment(graph, nodes)
    module.recompile()
    return module


def _is_unfused(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _UNFUSED


def _hoist_divisors(module: fx.GraphModule) -> None:
    """Make constant divisors inputs: on CUDA, Inductor would multiply by their reciprocals."""
    for node in list(module.graph.nodes):
        is_scalar = node.target is aten.new_full.default and not node.args[1]
        if is_scalar and all(user.target is aten.div.Tensor for user in node.users):
            example, name = node.meta["val"], f"divisor_{node.name}"
            value = torch.full((), node.args[2], dtype=example.dtype, device=example.device)
            module.register_buffer(name, value)
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.get_attr(name))
            module.graph.erase_node(node)


def _replace_by_segment(graph: fx.Graph, nodes: Sequence[fx.Node]) -> None:
    members, subgraph = set(nodes), fx.Graph()
    sources = (source for node in nodes for source in node.all_input_nodes)
    inputs = list(dict.fromkeys(source for source in sources if source not in members))
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    # Nodes are named by position, so that equal segments have equal source code.
    copies = {node: subgraph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for index, node in enumerate(nodes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = subgraph.create_node(node.op, node.target, args, kwargs, f"value_{index}")
    subgraph.output(tuple(copies[node] for node in outputs))
    with graph.inserting_before(nodes[-1].next):
        call = graph.call_function(_create_segment(fx.GraphModule({}, subgraph)), tuple(inputs))
        for index, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
    for node in reversed(nodes):
        graph.erase_node(node)


def _create_segment(module: fx.GraphModule) -> Callable[..., Any]:
    source_code = module.code

    def run_segment(*inputs: Tensor) -> Any:
        key = source_code, tuple((x.shape, x.stride(), x.dtype, x.device) for x in inputs)
        if key not in _compiled_segments:
            _compiled_segments[key] = compile_graph(module, inputs, _OPTIONS)
        return _compiled_segments[key](*inputs)

    return run_segment
