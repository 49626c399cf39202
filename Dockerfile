# PyTorch's wheels bring the CUDA libraries, so the base image is enough.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04

# Triton and the CPU kernels compile at first use. Ubuntu withdraws old package versions, so
# pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1

# The dependencies have a layer of their own, which a change to the code does not rebuild.
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
    e = p["optional-dependencies"]; print(*p["dependencies"], *e["demo"], *e["onnx"], *e["timm"], sep="\n")' \
    > requirements.txt \
    && pip install --no-cache-dir -c constraints.txt -r requirements.txt

COPY README.md LICENSE ./
COPY configs configs
COPY recognition recognition
RUN pip install --no-cache-dir --no-deps . \
    && useradd --create-home --uid 10001 trainer \
    && install -d -o trainer /home/trainer/runs

USER 10001
WORKDIR /home/trainer
# Lets a replaced host rejoin a job; see docs/clusters.md.
ENV TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# No shell stands in between, so signals reach torchrun.
ENTRYPOINT ["torchrun", "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1", "--shutdown-timeout=170"]
CMD ["--standalone", "--nproc-per-node=auto", "-m", "recognition.train"]
