"""Makes a Piper voice repeatable.

Its graph draws noise from a generator that ONNX Runtime keeps in the session, so the sound would
depend on all that the voice has said before, a warm-up included. Reading the noise from a fixed
table makes the sound a function of the text alone: the same with prewarm, and after a failover.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

TABLE_SIZE = 262_139  # a prime, so that the rows of a longer draw seldom line up


def with_fixed_noise(model_bytes: bytes) -> bytes:
    model = onnx.load_from_string(model_bytes)
    nodes: list[onnx.NodeProto] = []
    for number, node in enumerate(model.graph.node):
        nodes += _table_lookup(node, number) if node.op_type == "RandomNormalLike" else [node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def _table_lookup(draw: onnx.NodeProto, number: int) -> list[onnx.NodeProto]:
    """table[arange(like.size) % TABLE_SIZE].reshape(like.shape)"""
    given = {item.name: helper.get_attribute_value(item) for item in draw.attribute}
    generator = np.random.RandomState(number)  # its stream is the same in every NumPy
    table = generator.normal(given.get("mean", 0), given.get("scale", 1), TABLE_SIZE)
    names = {"like": draw.input[0], "noise": draw.output[0]}

    def node(op: str, inputs: list[str], output: str, **attributes: object) -> onnx.NodeProto:
        *sources, target = (names.get(n, f"fixed_noise_{number}_{n}") for n in (*inputs, output))
        return helper.make_node(op, sources, [target], **attributes)  # type: ignore[arg-type]

    constants: dict[str, np.ndarray] = {
        "table": table.astype(np.float32),
        "zero": np.array(0, np.int64),
        "one": np.array(1, np.int64),
        "period": np.array(TABLE_SIZE, np.int64),
    }
    return [
        *(node("Constant", [], n, value=numpy_helper.from_array(v)) for n, v in constants.items()),
        node("Size", ["like"], "size"),
        node("Range", ["zero", "size", "one"], "positions"),
        node("Mod", ["positions", "period"], "wrapped"),
        node("Gather", ["table", "wrapped"], "flat"),
        node("Shape", ["like"], "shape"),
        node("Reshape", ["flat", "shape"], "noise"),
    ]
