"""The two ways in which tests make an ONNX model: from text, and node by node."""

import math
import re
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper, parser


def parsed(text, *, opset=21, ir_version=10, **weights):
    """A graph in ONNX's syntax, where `$2` and `$[0,-1]` are int64 constants and `$0.5` a float."""
    constants = {}

    def name_of(match):
        text = match.group(1)
        numbers = np.array(text.strip("[]").split(","), np.float32 if "." in text else np.int64)
        name = f"constant{len(constants)}"
        constants[name] = numbers if text.startswith("[") else numbers[0]
        return name

    text = re.sub(r"\$(\[[^\]]*\]|-?[\d.]+)", name_of, text)
    imports = f'"" : {opset}' + ', "com.microsoft" : 1' * ("com.microsoft" in text)
    header = f"<ir_version: {ir_version}, opset_import: [{imports}]>"
    model = parser.parse_model(f"{header} model {text}")
    for name, value in (constants | weights).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def model_of(signature, body, **weights):
    return parsed(f"{signature} {{ {body} }}", **weights)


class ModelBuilder:
    """Collects nodes and weights. Given `data`, weights stream to that file as external data.

    An operand is a value's name, or else a constant.
    """

    def __init__(self, dtype=np.float32, seed=0, data=None):
        self.dtype, self.rng, self.data = np.dtype(dtype), np.random.default_rng(seed), data
        self.nodes, self.weights, self.feeds = [], [], {}
        if data:
            Path(data).write_bytes(b"")

    def normal(self, *shape, scale=1.0):
        return (scale * self.rng.standard_normal(shape, np.float32)).astype(self.dtype)

    def octets(self, *shape):
        return np.frombuffer(self.rng.bytes(math.prod(shape)), np.uint8).reshape(shape)

    def input(self, name, *shape):
        self.feeds[name] = self.normal(*shape)
        return name

    def constant(self, value):
        if isinstance(value, list | int):
            value = np.array(value, np.int64)
        elif isinstance(value, float):
            value = np.array(value, self.dtype)
        name = f"c{len(self.weights)}"
        if not self.data or value.nbytes < 4096:
            self.weights.append(numpy_helper.from_array(np.asarray(value), name))
            return name
        with open(self.data, "ab") as file:
            offset = file.tell()
            value.tofile(file)
        return self.external(np.asarray(value), Path(self.data).name, offset)

    def external(self, value, location, offset):
        """A constant whose bytes are in a file beside the model."""
        tensor = TensorProto(
            name=f"c{len(self.weights)}",
            data_type=helper.np_dtype_to_tensor_dtype(value.dtype),
            dims=value.shape,
            data_location=TensorProto.EXTERNAL,
        )
        for key, entry in {"location": location, "offset": offset, "length": value.nbytes}.items():
            tensor.external_data.add(key=key, value=str(entry))
        self.weights.append(tensor)
        return str(tensor.name)

    def op(self, kind, *inputs, **attributes):
        return self.op_with_outputs(kind, 1, *inputs, **attributes)[0]

    def op_with_outputs(self, kind, outputs, *inputs, **attributes):
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        sources = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(kind, sources, names, **attributes))
        return names

    def model(self, outputs, shape=None, opset=21, **declared):
        """The inputs are the feeds, and those that are `declared` with a shape."""
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        inputs = [
            helper.make_tensor_value_info(name, kind, each) for name, each in declared.items()
        ]
        inputs += [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        results = [
            helper.make_empty_tensor_value_info(name)
            if shape is None
            else helper.make_tensor_value_info(name, kind, shape)
            for name in outputs
        ]
        graph = helper.make_graph(self.nodes, "workload", inputs, results, self.weights)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def finish(self, result, *shape):
        return self.finish_several({"y": result}, shape)

    def finish_several(self, results, shape, opset=21):
        """The model and its feeds. `results` holds values of one shape, by their outputs' names."""
        self.nodes += [helper.make_node("Identity", [x], [name]) for name, x in results.items()]
        return self.model(results, shape, opset), self.feeds
