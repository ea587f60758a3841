"""`export`: one agent's actor as an ONNX model."""

from pathlib import Path
from typing import Any

import numpy as np

from ..core.discrete import MASK_LOGIT_PENALTY
from ..core.environment import AgentSpec
from ..errors import MaddpgError, import_optional
from ..storage.files import wrap_os_errors
from .policy import Policy, load_policy, read_layers

# Those of ONNX 1.8. Runtimes reject a model with newer versions than they know.
OPSET_VERSION = 13
IR_VERSION = 7


def export(path: str | Path, out: str | Path, agent: str | int | None = None) -> Path:
    """Write the actor of `agent`, a name or an index, to the new file `out`, and return its path.

    The input "observation" is flat, with shape (batch, obs_size). The output "action" is in the
    environment's units. A discrete actor has the second output "probabilities".
    """
    policy = load_policy(path)
    content = build_model(policy, find_actor_index(policy, agent)).SerializeToString()
    output_path = Path(out).expanduser()
    with wrap_os_errors("write", output_path):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            output_path.touch(exist_ok=False)
        except FileExistsError:
            raise MaddpgError(f"{output_path} exists; delete it or choose another --out") from None
        try:
            output_path.write_bytes(content)
        except BaseException:
            output_path.unlink()
            raise
    return output_path


def find_actor_index(policy: Policy, agent: str | int | None) -> int:
    names = list(policy.actor_indices)
    agent_count = max(len(names), len(policy.actors))
    indices = {str(i): i % len(policy.actors) for i in range(agent_count)}
    if isinstance(agent, str):
        indices |= policy.actor_indices
    if agent is None and len(policy.actors) == 1:
        return 0
    if agent is None or str(agent) not in indices:
        cause = "has an actor for each agent" if agent is None else f"has no agent {agent!r}"
        raise MaddpgError(
            f"the policy {cause}; set --agent to an index from 0 to {agent_count - 1}"
            + (f" or to one of {names!s:.200}" if names else "")
        )
    return indices[str(agent)]


class GraphBuilder:
    """Collects the nodes of an ONNX graph. A tensor is identified by its name."""

    def __init__(self) -> None:
        self.onnx = import_optional("onnx", extra="onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_node(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Return the name of the node's output. An input that is not a name is a constant."""
        names = [each if isinstance(each, str) else self.add_constant(each) for each in inputs]
        output = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        name = f"constant_{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def slice_columns(self, tensor: str, columns: slice) -> str:
        return self.add_node("Slice", tensor, [columns.start], [columns.stop], [1])

    def describe_batch(self, name: str, dtype: type, *shape: int) -> Any:
        element_type = self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.onnx.helper.make_tensor_value_info(name, element_type, ["batch", *shape])


def build_model(policy: Policy, index: int) -> Any:
    graph = GraphBuilder()
    agent = policy.actors[index].agent
    x = "observation"
    for layer in read_layers(policy.arrays, index):
        x = graph.add_node("Gemm", x, layer.w.value, layer.b.value)
        if layer.relu:
            x = graph.add_node("Relu", x)
    if agent.discrete_branches:
        outputs = add_discrete_head(graph, x, agent, policy.is_stochastic[index])
    else:
        outputs = add_continuous_head(graph, x, agent)
    inputs = [graph.describe_batch("observation", np.float32, agent.obs_size)]
    helper = graph.onnx.helper
    return helper.make_model(
        helper.make_graph(graph.nodes, "actor", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        ir_version=IR_VERSION,
        producer_name="maddpg-np",
    )


def add_continuous_head(graph: GraphBuilder, preactivation: str, agent: AgentSpec) -> list[Any]:
    low, high = agent.bounds
    action = graph.add_node("Tanh", preactivation)
    action = graph.add_node("Mul", action, (high - low) / 2)
    action = graph.add_node("Add", action, (high + low) / 2)
    action = graph.add_node("Max", action, low)  # rounding must not exceed the bounds
    graph.add_node("Min", action, high, output="action")
    return [graph.describe_batch("action", np.float32, agent.action_size)]


def add_discrete_head(
    graph: GraphBuilder, logits: str, agent: AgentSpec, is_stochastic: bool
) -> list[Any]:
    if agent.masked:
        mask = graph.slice_columns("observation", agent.action_mask_slice)
        penalty = graph.add_node("Mul", graph.add_node("Sub", 1.0, mask), MASK_LOGIT_PENALTY)
        logits = graph.add_node("Sub", logits, penalty)
    scores = logits
    if is_stochastic:  # the Gumbel-max trick, with finite noise so that the mask always prevails
        uniform = graph.add_node("RandomUniformLike", logits, low=1e-20, high=1 - 1e-6)
        exponential = graph.add_node("Neg", graph.add_node("Log", uniform))
        scores = graph.add_node("Sub", logits, graph.add_node("Log", exponential))

    has_branch_axis = len(agent.discrete_branches) > 1
    indices, probabilities = [], []
    for branch in agent.branch_slices:
        branch_scores = graph.slice_columns(scores, branch)
        indices.append(graph.add_node("ArgMax", branch_scores, axis=1, keepdims=has_branch_axis))
        probabilities.append(graph.add_node("Softmax", graph.slice_columns(logits, branch)))
    graph.add_node("Add", graph.add_node("Concat", *indices, axis=-1), agent.start, output="action")
    graph.add_node("Concat", *probabilities, axis=1, output="probabilities")
    action_shape = [len(indices)] if has_branch_axis else []
    return [
        graph.describe_batch("action", np.int64, *action_shape),
        graph.describe_batch("probabilities", np.float32, agent.action_size),
    ]
