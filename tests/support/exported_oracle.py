"""ONNX Runtime on a model builder's folder, token by token, with its caches updated in place."""

import json

import numpy as np
import onnx
import onnxruntime


class Oracle:
    def __init__(self, folder, threads=1):
        self._decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
        model = onnx.load(folder / self._decoder["filename"])
        for attribute in (each for node in model.graph.node for each in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 0  # other levels quantise the activations
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def begin(self, prompt, capacity):
        """The logits after a prompt."""
        self._binding, self._length, self._caches = self._session.io_binding(), 0, []
        shape = 1, self._decoder["num_key_value_heads"], capacity, self._decoder["head_size"]
        for layer in range(self._decoder["num_hidden_layers"]):
            for kind in ("key", "value"):
                cache = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32))
                self._binding.bind_ortvalue_input(f"past_key_values.{layer}.{kind}", cache)
                self._binding.bind_ortvalue_output(f"present.{layer}.{kind}", cache)
                self._caches.append(cache)
        return self.step(prompt)

    def step(self, tokens):
        self._length += len(tokens)
        self._binding.bind_cpu_input("input_ids", np.array([tokens], np.int64))
        self._binding.bind_cpu_input("attention_mask", np.ones((1, self._length), np.int64))
        self._binding.bind_output("logits")
        self._session.run_with_iobinding(self._binding)
        return self._binding.get_outputs()[-1].numpy()[0, -1]
