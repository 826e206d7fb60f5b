"""Autograd graph analysis: the uses of each parameter, and their per-example gradients."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from w2s_torch.ntk import gradients
from w2s_torch.ntk.dispatch_modes import FastMatmulMode
from w2s_torch.ntk.gradients import DenseGradient, FactoredGradient, Gradient
from w2s_torch.ntk.rules import GradientRule, find_rule
from w2s_torch.utils.torch_internals import Node, get_leaf_tensor, get_result_shape

type Layout = Callable[[int, Tensor], Tensor]
_VIEW_NODE_PATTERN = re.compile(
    "(Unsafe)?View|Reshape|Expand|Transpose|Permute|Unbind|Select|Slice"
)


def make_batch_first_layout(row_count: int, tokens: Tensor) -> Tensor:
    """Reshape batch-first `tokens` [row_count * T, ...] to [row_count, T, ...]."""
    return tokens.unflatten(0, (row_count, -1))


def make_sequence_first_layout(row_count: int, tokens: Tensor) -> Tensor:
    """Reshape sequence-first `tokens` [T * row_count, ...] to [row_count, T, ...]."""
    return tokens.unflatten(0, (-1, row_count)).transpose(0, 1)


@dataclass(frozen=True)
class ParameterUse:
    """An operand that all rows share: a parameter, or a function of parameters.

    Attributes:
        node: The autograd node of the operation.
        operand: The edge from `node` to the operand.
        rule: Computes the operand's per-example gradient.
        parameter_names: The parameters on which the operand depends.
    """

    node: Node
    operand: GradientEdge
    rule: GradientRule
    parameter_names: tuple[str, ...]

    @property
    def token_count(self) -> int:
        """The number of tokens, over all rows, to which the operand is applied."""
        return math.prod(get_result_shape(self.node)[: self.rule.token_ndim])


class AutogradGraph:
    """The autograd graph of one forward pass, split into activations and parameter uses.

    Args:
        outputs: The network's outputs [n, outputs], with their graph.
        parameters: The trainable parameters, by name.

    Attributes:
        uses: The parameter uses that have a `GradientRule`.
        unsupported_parameters: The names of the parameters that have a use without a rule.
        activation_count: The number of elements that the forward pass computed, excluding views.
    """

    def __init__(self, outputs: Tensor, parameters: Mapping[str, Tensor]) -> None:
        self.outputs, self.parameters = outputs, parameters
        self._names_by_id = {id(parameter): name for name, parameter in parameters.items()}
        shared_operands: list[tuple[Node, GradientEdge, GradientRule]] = []

        def iter_activation_inputs(node: Node) -> Iterable[Node]:
            for operand, (child, output_index) in enumerate(node.next_functions):
                if child is not None and (rule := find_rule(node, operand)):
                    shared_operands.append((node, GradientEdge(child, output_index), rule))
                else:
                    yield child

        activation_nodes = _traverse(outputs.grad_fn, iter_activation_inputs)
        non_view_nodes = (
            node
            for node in activation_nodes
            if node.next_functions and not _VIEW_NODE_PATTERN.match(node.name())
        )
        self.activation_count = sum(math.prod(get_result_shape(node)) for node in non_view_nodes)
        self.unsupported_parameters = set(self._find_parameter_names(activation_nodes))
        self.uses = []
        for node, operand, rule in shared_operands:
            operand_nodes = collect_nodes(operand.node)
            self.uses.append(
                ParameterUse(node, operand, rule, self._find_parameter_names(operand_nodes))
            )
            if any(
                node in activation_nodes for node in operand_nodes
            ):  # its gradient would be counted twice
                self.unsupported_parameters.update(self.uses[-1].parameter_names)

    def _find_parameter_names(self, nodes: Iterable[Node]) -> tuple[str, ...]:
        leaves = (id(get_leaf_tensor(node)) for node in nodes)
        return tuple(self._names_by_id[leaf] for leaf in leaves if leaf in self._names_by_id)

    @property
    def signature(self) -> object:
        """A value that is equal for two batches with the same control flow through the network."""
        row_count = len(self.outputs)
        uses = [
            (
                u.node.name(),
                u.parameter_names,
                u.token_count % row_count or u.token_count / row_count,
            )
            for u in self.uses
        ]
        return uses, self.unsupported_parameters

    def find_bias_names(self) -> dict[str, str]:
        """Map the weight's name to the bias's, for each operation that alone uses both."""
        use_counts = Counter(name for use in self.uses for name in use.parameter_names)
        weights: dict[Node, str] = {}
        biases: dict[Node, str] = {}
        for use in self.uses:
            names = use.parameter_names
            if len(names) == 1 == use_counts[names[0]] and (
                names[0] not in self.unsupported_parameters
            ):
                leaf = get_leaf_tensor(use.operand.node)
                (biases if leaf is not None and leaf.ndim == 1 else weights)[use.node] = names[0]
        return {name: biases[node] for node, name in weights.items() if node in biases}

    def _compute_result_gradients(
        self, uses: Sequence[ParameterUse], cotangent: Tensor
    ) -> list[Tensor]:
        """Return the gradient [tokens, ...] at each use's result, computing no weight gradients."""
        if not uses:
            return []
        edges = [GradientEdge(use.node, 0) for use in uses]
        grads = torch.autograd.grad(
            self.outputs, edges, cotangent, retain_graph=True, allow_unused=True
        )
        return [
            (self.outputs.new_zeros(get_result_shape(use.node)) if grad is None else grad).flatten(
                0, use.rule.token_ndim - 1
            )
            for use, grad in zip(uses, grads, strict=True)
        ]

    def infer_layouts(self, cotangent: Tensor) -> list[Layout | None]:
        """Infer, for each use, which tokens belong to which row.

        A layout is accepted if scaling one row's cotangent scales the gradients of that row's
        tokens and of no others.

        Args:
            cotangent: A random cotangent of the outputs, [n, outputs].

        Returns:
            One layout for each of `uses`, or None where neither layout matches.
        """
        row_count = len(cotangent)
        scales = 2.0 ** torch.arange(row_count, device=cotangent.device).to(cotangent)[:, None]
        unscaled = self._compute_result_gradients(self.uses, cotangent)
        scaled = self._compute_result_gradients(self.uses, cotangent * scales)

        # A weight and its bias have the same result gradients, which are compared once.
        keys = [(use.node, use.rule.token_ndim) for use in self.uses]
        pending = {
            key: grads
            for key, use, *grads in zip(keys, self.uses, unscaled, scaled, strict=True)
            if use.token_count % row_count == 0
        }
        layouts: dict[tuple[Node, int], Layout] = {}
        for layout in (make_batch_first_layout, make_sequence_first_layout):
            norms: list[Tensor] = []
            for grads in pending.values():
                before, after = (layout(row_count, grad) for grad in grads)
                row_scales = scales.view(-1, *[1] * (before.ndim - 1)).to(before)
                difference = torch.addcdiv(before, after, row_scales, value=-1)
                norms += map(torch.linalg.vector_norm, (difference, before))
            pairs = torch.stack(norms).view(-1, 2).tolist() if norms else []  # one synchronization
            for key, (error, norm) in zip(list(pending), pairs, strict=True):
                if error <= 100 * torch.finfo(pending[key][0].dtype).eps * norm:
                    layouts[key] = layout
                    del pending[key]
        return [layouts.get(key) for key in keys]

    def compute_gradients(
        self, cotangents: Tensor, layouts: Sequence[Layout | None], skip: set[str]
    ) -> dict[str, Gradient]:
        """Compute the per-example gradients of `outputs @ cotangents.T`.

        Args:
            cotangents: [k, outputs].
            layouts: The result of `infer_layouts` for a graph with the same `signature`.
            skip: The names of the parameters to omit.

        Returns:
            The gradients on the n rows, by parameter name.
        """
        row_count = len(self.outputs)
        selected = [
            (use, layout)
            for use, layout in zip(self.uses, layouts, strict=True)
            if layout and not skip.issuperset(use.parameter_names)
        ]
        uses = [use for use, _ in selected]
        with FastMatmulMode():  # on every device, to skip the tokens with zero gradient
            grads = [
                self._compute_result_gradients(uses, row.expand(row_count, -1).contiguous())
                for row in cotangents
            ]
        parts_by_name: dict[str, list[Gradient]] = defaultdict(list)
        with torch.no_grad():
            for (use, layout), *by_output in zip(selected, *grads, strict=True):
                gradient = use.rule.gradient(by_output, partial(layout, row_count))
                for name, part in self._backpropagate_to_parameters(use, gradient).items():
                    parts_by_name[name].append(part)
            return {
                name: gradients.sum_gradients(parts)
                for name, parts in parts_by_name.items()
                if name not in skip
            }

    def _backpropagate_to_parameters(
        self, use: ParameterUse, gradient: Gradient
    ) -> dict[str, Gradient]:
        """Backpropagate an operand's gradient to the parameters from which it was computed."""
        node = use.operand.node
        if get_leaf_tensor(node) is not None:
            return {use.parameter_names[0]: gradient}
        is_transpose = (
            node.name() == "TBackward0" and get_leaf_tensor(node.next_functions[0][0]) is not None
        )
        if is_transpose and isinstance(gradient, FactoredGradient):
            return {
                use.parameter_names[0]: replace(gradient, is_transposed=not gradient.is_transposed)
            }
        values = gradient.to_dense().to_parameter_shape(
            get_result_shape(node, use.operand.output_nr)
        )
        parameters = [self.parameters[name] for name in use.parameter_names]
        parameter_grads = [
            torch.autograd.grad(
                [use.operand], parameters, [value], retain_graph=True, materialize_grads=True
            )
            for value in values.flatten(0, 1)
        ]
        return {
            name: DenseGradient.from_parameter_shape(
                torch.stack([p.to_dense() for p in parts]).unflatten(0, values.shape[:2])
            )
            for name, *parts in zip(use.parameter_names, *parameter_grads, strict=True)
        }


def collect_nodes(root: Node) -> dict[Node, None]:
    """Return every node of the autograd graph below `root`, as an ordered set."""
    return _traverse(root, lambda node: (child for child, _ in node.next_functions))


def _traverse(root: Node, get_children: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    """Return the nodes that are reachable from `root`, as an ordered set."""
    visited: dict[Node, None] = {}
    stack = [root]
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited[node] = None
            stack.extend(get_children(node))
    return visited
