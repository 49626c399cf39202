"""InsightFace's .bin verification sets: a pickle of (encoded images, same).

The unpickler knows only the opcodes that such files need. The numpy names that they use resolve
to inert stand-ins, so nothing in a file is ever run, not even numpy's constructors.
"""

import mmap
import pickle
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from recognition.data.images import check_image_bytes
from recognition.errors import InputError

_OPCODES = """
    PROTO STOP MARK GLOBAL STACK_GLOBAL REDUCE BUILD NONE NEWTRUE NEWFALSE INT LONG LONG1
    BININT BININT1 BININT2 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE
    SHORT_BINUNICODE BINBYTES SHORT_BINBYTES BINBYTES8 EMPTY_LIST LIST APPEND APPENDS EMPTY_TUPLE
    TUPLE TUPLE1 TUPLE2 TUPLE3 PUT BINPUT LONG_BINPUT MEMOIZE GET BINGET LONG_BINGET
"""
_NUMBER_TYPES = ("b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")


class _DataType:
    __slots__ = ("code",)

    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code = code.decode("ascii") if isinstance(code, bytes) else code
        if self.code not in _NUMBER_TYPES:
            raise ValueError("it holds an array of something other than numbers")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] in (">", b">"):
            self.code = ">" + self.code[-2:]


class _Array:
    __slots__ = ("code", "data", "shape")

    def __init__(self, *_: object) -> None:
        self.data, self.code, self.shape = b"", "u1", (0,)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.shape, kind, _, self.data = state
        self.code = kind.code

    def values(self) -> np.ndarray:
        values = np.frombuffer(self.data, self.code)
        if self.shape not in ((), (len(values),), (len(values), 1), (1, len(values))):
            raise ValueError("it holds an array that is not a row or a column")
        return values


def _from_buffer(data: bytes, kind: _DataType, shape: tuple[int, ...], *_: object) -> _Array:
    array = _Array()
    array.__setstate__((1, shape, kind, False, data))
    return array


def _scalar(kind: _DataType, data: bytes) -> Any:
    return np.frombuffer(data, kind.code).item()


_NUMPY_GLOBALS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _DataType,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
}


class _Opcodes(dict[int, Any]):
    def __missing__(self, code: int) -> Any:
        raise ValueError(f"the pickle opcode {code:#04x} has no place in a .bin")


# The C unpickler allocates whatever a length or a memo index asks for, and tells no offset.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[Any] = _Opcodes(
        (code, pickle._Unpickler.dispatch[code])
        for code in (getattr(pickle, name)[0] for name in _OPCODES.split())
    )

    def __init__(self, data: mmap.mmap) -> None:
        super().__init__(data, encoding="bytes")  # type: ignore[arg-type]
        self._encoded: dict[str, bytes] = {}

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name == "_codecs.encode":
            return self._encode
        found = _NUMPY_GLOBALS.get(full_name.replace("numpy._core.", "numpy.core."))
        if found is None:
            raise ValueError(f"it names {full_name[:80]!r}, which could run code and is refused")
        return found

    def _encode(self, text: str, encoding: str) -> bytes:
        """Protocol 2's spelling of bytes. Remembered, so that references cannot multiply it."""
        if not isinstance(text, str) or encoding != "latin1":
            raise ValueError("it uses _codecs.encode for something other than bytes")
        if text not in self._encoded:
            self._encoded[text] = text.encode("latin1")
        return self._encoded[text]

    def _skip_frame_length(self: Any) -> None:
        """Frames only buffer, and reading ahead would blur the offset of an error."""
        self.read(8)

    dispatch[pickle.FRAME[0]] = _skip_frame_length
    # The stock handler allocates the stated length before it reads.
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]


def read_bin(path: Path) -> tuple[list[bytes], np.ndarray, np.ndarray]:
    """The distinct encoded images, (N, 2) indices into them, and (N,) whether each pair is same."""
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty (0 bytes). Copy or download it again.")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            content = _Unpickler(data).load()
        except (
            *(pickle.UnpicklingError, EOFError, struct.error, ValueError, TypeError),
            *(LookupError, AttributeError, OverflowError, AssertionError),
        ) as error:
            ended_early = isinstance(error, EOFError) or data[-1:] != pickle.STOP
            if data.tell() == len(data) and ended_early:
                raise InputError(
                    f"{path} ends at offset {len(data)}, inside its pickle: the file is truncated. "
                    "Copy or download it again."
                ) from error
            raise InputError(
                f"{path}, offset {data.tell()}: {error}. A .bin must be a pickle of (images, same) "
                "and nothing else."
            ) from error
    try:
        return _interpret(content, path)
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a pickle of (images, same): {error}.") from error


def _interpret(content: Any, path: Path) -> tuple[list[bytes], np.ndarray, np.ndarray]:
    if not isinstance(content, list | tuple) or len(content) != 2:
        raise ValueError("it does not hold two things")
    images, same = content
    same = same.values().tolist() if isinstance(same, _Array) else same
    if not isinstance(images, list | tuple) or not isinstance(same, list | tuple):
        raise ValueError("they are not lists")
    if not all(isinstance(flag, int | float) and flag in (1, 0, -1) for flag in same):
        raise ValueError("`same` holds something other than true and false")
    if len(images) != 2 * len(same) or not same:
        raise InputError(
            f"{path} holds {len(images):,} images for {len(same):,} pairs. It needs at least one "
            "pair, and two images for each. Make it again."
        )
    distinct: dict[bytes, int] = {}
    indices = []
    for number, image in enumerate(images):
        if isinstance(image, _Array) and image.values().dtype == np.uint8:
            image = image.data
        if not isinstance(image, bytes):
            raise ValueError(f"image {number} is not an encoded image")
        check_image_bytes(len(image), f"{path}, image {number},")
        indices.append(distinct.setdefault(image, len(distinct)))
    return list(distinct), np.array(indices).reshape(-1, 2), np.array(same) > 0


def format_bin(images: Sequence[bytes], pairs: np.ndarray, same: np.ndarray) -> bytes:
    """A .bin that InsightFace reads. An image that is used again is stored once."""
    return pickle.dumps(([images[i] for i in pairs.ravel().tolist()], same.tolist()), protocol=4)
