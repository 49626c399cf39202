"""What a user of a model must know beside its weights. It travels with every format we write."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recognition.backbones import complete_spec
from recognition.data import ALIGNMENT_TEMPLATE
from recognition.errors import InputError

FORMAT_VERSION = 1
# The key under which ONNX and model.pt files hold the description.
METADATA_KEY = "recognition"
# A network's input is (pixel - mean) / std, for pixels from 0 to 255.
_PIXELS = {"color_order": "RGB", "layout": "NCHW", "mean": [127.5] * 3, "std": [127.5] * 3}


def describe(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The description of the backbone that `build_backbone(**spec)` makes."""
    backbone = complete_spec(spec)
    # These two say how training began and ran. Loading must neither download nor depend on them.
    backbone.pop("pretrained", None)
    backbone.pop("activation_checkpointing")
    size = backbone["image_size"]
    template = [[round(float(axis) * size / 112, 4) for axis in xy] for xy in ALIGNMENT_TEMPLATE]
    return {
        "format_version": FORMAT_VERSION,
        "backbone": backbone,
        "input": {**_PIXELS, "size": size, "alignment_template": template},
    }


def parse_description(text: str | bytes, source: Path) -> dict[str, Any]:
    """A checked description, whose `backbone` can be built without reaching the network."""
    try:
        description = json.loads(text)
        version = description["format_version"]
        if version != FORMAT_VERSION:
            raise InputError(
                f"it has format version {version!r}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade the package."
            )
        for key, value in _PIXELS.items():
            if description["input"][key] != value:
                raise InputError(f"input.{key} must be {value}. Restore the file as it was saved.")
        return {**description, "backbone": describe(description["backbone"])["backbone"]}
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{source} does not hold a model's description ({type(error).__name__}: {error}). "
            "Copy it again from the run that wrote it."
        ) from error
