import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import recognition as r
from recognition.head.kernels import Kernels, SgdRule, choose_kernels
from recognition.head.kernels import records as products
from recognition.head.kernels.cpu import CpuKernels
from recognition.head.kernels.verify import check_against_plain
from recognition.head.sampling import ascending, sample_classes
from tests.head.test_training_steps import follow_the_reference

CPU = torch.device("cpu")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def chosen(device=CPU, width=72, fused=True):
    return choose_kernels(device, torch.float32, width, torch.float32, fused)


@pytest.fixture(params=[True, False], ids=["fused", "plain"])
def kernels(request):
    return chosen(fused=request.param)


@pytest.fixture
def choose_again():
    choose_kernels.cache_clear()
    products.has_onednn.cache_clear()
    yield
    choose_kernels.cache_clear()
    products.has_onednn.cache_clear()


@pytest.mark.parametrize(
    ("width", "batch_size"), [(1, 5), (2, 1), (17, 15), (512, 128), (515, 131)]
)
def test_c_kernels_agree_with_plain(width, batch_size):
    kernels = chosen()
    assert kernels.name == "C"
    for dtype in DTYPES:
        check_against_plain(kernels, width, dtype, (batch_size,))


def test_exponentials_are_accurate_and_never_denormal(kernels):
    exponents = torch.linspace(-120, 0, 100_000).view(-1, 50)
    out, peaks = torch.empty_like(exponents), torch.zeros(50)
    kernels.exponentiate(exponents.clone(), peaks, 1.0, 0.0, out)
    exact = exponents.double().exp()
    assert_close(out.double(), exact, rtol=3e-7, atol=1.1e-19)
    assert out[out > 0].min() > 1e-19


def test_nan_reaches_the_sums(kernels):
    cosines = torch.zeros(40, 20)
    cosines[7, 3] = torch.nan
    _, sums = kernels.exponentiate(cosines, torch.zeros(20), 64.0, 0.0, torch.empty(40, 20))
    assert sums.isnan().nonzero().tolist() == [[3]]


def test_bf16_state_follows_changes_below_its_precision(kernels):
    centers, velocity = torch.ones(4, 512), torch.ones(4, 512, dtype=torch.bfloat16)
    for step in range(300):
        rule = SgdRule(centers, velocity, 0.0, 0.999, 0.0, step * 2654435761 % 2**31)
        kernels.sgd(rule, torch.arange(4), torch.zeros(4, 512), torch.tensor(1.0))
    assert velocity.float().mean().item() == pytest.approx(0.999**300, rel=0.005)


def test_threads_do_not_change_the_result_or_the_float_mode():
    kernels, results = chosen(), []
    cosines = torch.rand(300, 70, generator=torch.Generator().manual_seed(0))
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            out = torch.empty_like(cosines)
            results.append([out, *kernels.exponentiate(cosines, torch.zeros(70), 64, 0, out)])
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.usefixtures("choose_again")
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_plain_path_trains(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    with pytest.warns(RuntimeWarning, match="plain PyTorch takes over"):
        follow_the_reference()


@pytest.mark.usefixtures("choose_again")
@pytest.mark.parametrize("kernel", ["unit_rows", "sgd"])
def test_a_kernel_that_disagrees_is_not_used(monkeypatch, kernel):
    monkeypatch.setattr(CpuKernels, kernel, lambda *arguments: None)
    with pytest.warns(RuntimeWarning, match="disagree"):
        assert type(chosen()) is Kernels


@pytest.mark.usefixtures("choose_again")
def test_without_the_private_product_torch_mm_trains(monkeypatch):
    monkeypatch.setattr(products, "onednn_multiply", lambda a, b: torch.ops.mkldnn.missing(a, b))
    follow_the_reference()
    assert not products.has_onednn()


@pytest.mark.usefixtures("choose_again")
def test_rocm_gets_the_plain_kernels(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0.51831")
    with pytest.warns(RuntimeWarning, match="ROCm"):
        assert type(chosen(torch.device("cuda", 0))) is Kernels


@pytest.mark.parametrize(("capability", "dtypes"), [((7, 5), ()), ((8, 0), (torch.float16,))])
def test_the_product_is_fused_from_sm80_on(monkeypatch, capability, dtypes):
    gpu = pytest.importorskip("recognition.head.kernels.gpu")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert gpu.TritonKernels(torch.device("cuda", 0)).fused_product_dtypes == dtypes


def test_a_gradient_that_is_not_finite_shows_in_its_magnitude(ranks):
    ranks(1, pytest.importorskip("tests.head.triton_checks").spoil_one_gradient)


def test_triton_kernels_match_their_twins_in_the_interpreter(ranks):
    ranks(1, pytest.importorskip("tests.head.triton_checks").interpret)


def test_triton_kernels_follow_the_dense_head_in_the_interpreter(ranks):
    ranks(3, pytest.importorskip("tests.head.triton_checks").train_in_the_interpreter)


def test_triton_kernels_compile_for_sm80_and_sm90_without_spills(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.head.triton_checks", "80", "90"]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("optimizer_class", [r.CenterSGD, r.CenterAdamW, r.CenterLamb])
@pytest.mark.parametrize("margin", [r.ArcFace, r.AdaFace, r.MagFace, r.CurricularFace])
def test_a_step_off_the_cpu_reads_no_value(optimizer_class, margin):
    """Meta tensors have no values, so whatever would make the host wait for a GPU raises."""
    head = r.PartialFC(8, 3000, margin=margin(), device="meta", tile_size=1024)
    head.product_dtype = torch.float16
    optimizer = optimizer_class(head, lr=0.1)
    embeddings = torch.empty(6, 8, device="meta", requires_grad=True)
    head(embeddings, torch.empty(6, dtype=torch.int64, device="meta"), batch_sizes=[6]).backward()
    optimizer.step()
    assert embeddings.grad.shape == (6, 8)


def test_sampling_off_the_cpu_reads_no_value():
    labels = torch.empty(6, dtype=torch.int64, device="meta")
    assert ascending(sample_classes(labels, 3000, 300, None, Kernels(labels.device))).shape == (
        300,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "batch_size"), [(17, 15), (512, 1024)])
def test_triton_kernels_on_a_gpu(width, batch_size):
    kernels = chosen(torch.device("cuda", 0), width)
    assert kernels.name == "Triton"
    for dtype in DTYPES:
        check_against_plain(kernels, width, dtype, (batch_size,))


@pytest.mark.gpu
def test_a_gpu_step_never_synchronises():
    head = r.PartialFC(64, 100_000, sample_rate=0.1, device="cuda", product_dtype=torch.float16)
    optimizer = r.CenterSGD(head, lr=0.1)
    embeddings = torch.randn(32, 64, device="cuda", requires_grad=True)
    labels = torch.arange(32, device="cuda")
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            head(embeddings, labels, batch_sizes=[32]).backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert head.centers.isfinite().all()
