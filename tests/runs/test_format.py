import safetensors.torch
import torch

from recognition.files import sha256_of
from recognition.runs import checkpoint_files as checkpoint_format


def test_tensors_are_written_as_the_library_writes_them(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{dtype} {shape} é": (9 * torch.rand(shape, generator=generator)).to(dtype)
        for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool)
        for shape in ((), (3,), (2, 0), (5, 7))
    }
    tensors["transposed"] = torch.arange(6.0).view(2, 3).T
    record = checkpoint_format.write_tensors(path := tmp_path / "file", tensors)["file"]
    torch.testing.assert_close(safetensors.torch.load_file(path), tensors, rtol=0, atol=0)
    assert record == {"bytes": path.stat().st_size, "sha256": sha256_of(path)}
