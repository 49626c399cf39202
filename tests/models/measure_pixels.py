"""What `evaluate` scores, with no option, for published models rewritten for each convention.

python -m tests.models.measure_pixels SHARED
"""

import json
import sys
import tempfile
from pathlib import Path

from recognition.backbones import Pixels
from recognition.models import open_model
from recognition.models.pixels import CONVENTIONS
from tests.cli.commands import succeed
from tests.models.test_pixels import IMAGENET
from tests.models.weights import ONLY_ONNXRUNTIME, wanting

if __name__ == "__main__":
    shared = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        edgeface, model, figures = (Path(scratch, name) for name in ("e.onnx", "m.onnx", "f.json"))
        succeed("export", shared / "models/edgeface_xxs.pt", "--out", edgeface, *ONLY_ONNXRUNTIME)
        sources = {edgeface: Pixels(), shared / "models/mobilefacenet_imagenet.onnx": IMAGENET}
        for source, its_pixels in sources.items():
            for pixels in CONVENTIONS:
                by_portraits = open_model(wanting(pixels, source, its_pixels, model), warn=False)
                succeed("evaluate", model, shared / "faces/lfw_unseen.bin", "--json", figures)
                accuracy = json.loads(figures.read_text())["lfw_unseen"]["accuracy"]
                is_right = str(by_portraits.network.pixels) == str(pixels)
                print(
                    f"{source.name}, {pixels}: {accuracy:.2%}; portraits suffice: {is_right}",
                    flush=True,
                )
