"""An ONNX file behind the interface of a backbone, run by onnxruntime."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recognition.backbones import Backbone
from recognition.errors import InputError
from recognition.models.description import METADATA_KEY, Facts, parse_description
from recognition.models.onnx.ports import (
    are_parallel,
    check_embedding,
    find_embedding,
    find_input,
    guess_pixels,
)
from recognition.models.onnx.runtime import open_session


class OnnxModel(Backbone):
    """For inference only. It follows its input to a GPU where onnxruntime has CUDA.

    `pixels` has those fields of `Pixels` that are not to be guessed.
    """

    def __init__(self, path: Path, pixels: Mapping[str, Any] | None = None) -> None:
        session = open_session(path)
        port = find_input(path, session.get_inputs())
        text = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        description = None if text is None else parse_description(text, path)
        super().__init__(0, port.size or (description.image_size if description else 112))
        self.path, self.input, self.description = path, port, description
        self.facts = description.facts if description else Facts(pixels_are_assumed=True)
        self._sessions = {torch.device("cpu"): session}
        if description and pixels:
            raise InputError(
                f"{path} was written by this package, and has its preprocessing in its graph. "
                "To change that, import the file that it was made from."
            )

        shape = (1, 3, self.image_size, self.image_size)
        trial = port.arrange(np.random.default_rng(0).random(shape))
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, self._run(session, names, trial), strict=True))
        self.output = find_embedding(path, outputs, len(trial))
        self.embedding_dim = outputs[self.output][0].size
        if description is None:
            check_embedding(path, outputs[self.output][0])
            if not (port.batch or self._takes_batches(trial, outputs[self.output])):
                self.input = replace(port, batch=1)
            self.pixels = replace(guess_pixels(path, port, self.image_size), **(pixels or {}))

    def _takes_batches(self, image: np.ndarray, expected: np.ndarray) -> bool:
        """A graph that was traced on one image may claim any batch, and hold a 1 inside."""
        batch = np.concatenate([image, np.zeros_like(image)])
        with suppress(InputError):
            (found,) = self._run(self._sessions[torch.device("cpu")], [self.output], batch)
            rows = (own.reshape(len(own), -1)[:1].astype(float) for own in (found, expected))
            return len(found) == 2 and are_parallel(*rows)
        return False

    def forward(self, images: Tensor) -> Tensor:
        if images.device not in self._sessions:
            self._sessions[images.device] = open_session(self.path, images.device)
        values = self.pixels.convert(images.detach().float()).cpu()
        embeddings = []
        for part in values.split(self.input.batch or len(images)):
            batch = self.input.arrange(part.numpy())
            (output,) = self._run(self._sessions[images.device], [self.output], batch)
            if output.shape[:1] != batch.shape[:1] or output[0].size != self.embedding_dim:
                raise InputError(
                    f"{self.path} gives an output of shape {output.shape} for {len(batch)} images, "
                    "not one embedding each. Give a face embedding model."
                )
            embeddings.append(output.reshape(len(batch), -1)[: len(part)])
        return torch.from_numpy(np.concatenate(embeddings)).to(images.device, torch.float32)

    def _run(self, session: Any, outputs: list[str], batch: np.ndarray) -> list[Any]:
        try:
            return session.run(outputs, {self.input.name: batch})
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise InputError(
                f"onnxruntime cannot run {self.path} on a batch of shape {batch.shape}: {error}"
            ) from error
