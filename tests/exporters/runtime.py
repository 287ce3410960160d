"""An exported file in onnxruntime, looked at without qpass's own report."""

from collections import Counter

import onnx
import onnxruntime
import torch

CODES = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8)


class Exported:
    """A checked file, with onnxruntime's default optimizations."""

    def __init__(self, path, **settings):
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        options.optimized_model_filepath = f"{path}.optimized"
        for name, value in settings.items():
            options.add_session_config_entry(f"session.{name}", value)
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.graph = onnx.load(path).graph
        self.optimized = onnx.load(options.optimized_model_filepath, "protobuf", load_external_data=False).graph
        self.operators = Counter(node.op_type for node in self.optimized.node)
        self.inputs = {value.name: value.shape for value in self.session.get_inputs()}
        self.outputs = [value.name for value in self.session.get_outputs()]

    def run(self, *tensors):
        feed = {name: tensor.contiguous().numpy() for name, tensor in zip(self.inputs, tensors, strict=True)}
        return list(map(torch.from_numpy, self.session.run(None, feed)))

    def __call__(self, *tensors):
        return self.run(*tensors)[0]

    @property
    def is_standard(self):
        return {node.domain for node in self.graph.node} == {""}

    def code_shapes(self):
        return [tuple(t.dims) for t in self.graph.initializer if t.data_type in CODES and len(t.dims) == 2]

    def attributes(self, operator, name):
        nodes = [node for node in self.optimized.node if node.op_type == operator]
        return [onnx.helper.get_node_attr_value(node, name) for node in nodes]

    def assert_integer_products(self, count):
        assert self.operators["MatMulIntegerToFloat"] == count
        assert self.operators["DequantizeLinear"] == self.operators["MatMulNBits"] == 0
        constants = {tensor.name for tensor in self.optimized.initializer}
        assert not [node.op_type for node in self.optimized.node if constants.issuperset(node.input)]


def assert_same_rows(actual, expected):
    """The runtimes' floats differ in the last bit, which now and then moves a code."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 1e-5
    assert errors.max() < 0.03
