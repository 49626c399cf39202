"""Runs and times a file as an app would. It is a program of its own, as a runtime may crash."""

import sys
import timeit
from collections.abc import Callable

import numpy as np


def open_with(
    runtime: str, path: str, output: str = "embeddings"
) -> tuple[Callable[[np.ndarray], np.ndarray], str]:
    """A function that runs the file on one thread, and the runtime's version."""
    if runtime == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        port = session.get_inputs()[0].name
        return lambda images: session.run([output], {port: images})[0], onnxruntime.__version__
    if runtime == "opencv":
        import cv2

        cv2.setNumThreads(1)
        network = cv2.dnn.readNetFromONNX(path)
        return lambda images: network.setInput(images) or network.forward(output), cv2.__version__
    # OpenVINO reports its own import over the network, unless this module cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return lambda images: compiled(images)[output], openvino.__version__.partition("-")[0]


if __name__ == "__main__":
    runtime, path, output, given, answer = sys.argv[1:]
    run, version = open_with(runtime, path, output)
    batches = list(np.load(given).values())
    embeddings = np.concatenate([np.array(run(batch)).reshape(len(batch), -1) for batch in batches])
    seconds = min(timeit.repeat(lambda: run(batches[-1]), number=1, repeat=5))
    np.savez(answer, embeddings, version, 1000 * seconds / len(batches[-1]))
