"""Runs an ONNX file once in OpenVINO: `FILE IDS [PRECISION]`."""

import sys

import numpy as np
import openvino

file, ids, *precision = sys.argv[1:]
settings = {"INFERENCE_PRECISION_HINT": precision[0]} if precision else {}
model = openvino.Core().compile_model(file, "CPU", settings)
logits = model({"input_ids": np.array([[int(token) for token in ids.split(",")]])})[model.output()]
print(logits.argmax(-1))
