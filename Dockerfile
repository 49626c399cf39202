# PyTorch's wheels bring the CUDA libraries, so the base image is enough. They need NVIDIA driver
# 580 or newer on the host, and a GPU of sm_75 or later.
# For CPUs, give BASE=ubuntu:24.04, and PyTorch's index of CPU wheels as TORCH_INDEX.
ARG BASE=nvidia/cuda:13.0.2-base-ubuntu24.04
FROM $BASE

# Kernels and the backbone compile at first use. Without the verbs libraries, NCCL silently
# uses TCP in place of RDMA. Ubuntu withdraws old package versions, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ python3-dev python3-venv \
       libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1

# The dependencies have a layer of their own, which a change to the code does not rebuild.
WORKDIR /src
COPY pyproject.toml constraints.txt ./
ARG TORCH_INDEX
ARG EXTRAS="demo detect heic lora onnx parquet s3 timm"
RUN python -c 'import sys, tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
    print(*sum(map(p["optional-dependencies"].__getitem__, sys.argv[1:]), p["dependencies"]), sep="\n")' \
    $EXTRAS > requirements.txt \
    && pip install --no-cache-dir -c constraints.txt --no-deps \
       ${TORCH_INDEX:+"--index-url=$TORCH_INDEX"} torch torchvision \
    && pip install --no-cache-dir -c constraints.txt -r requirements.txt

COPY README.md LICENSE ./
COPY configs configs
COPY recognition recognition
RUN pip install --no-cache-dir --no-deps . \
    && useradd --create-home --uid 10001 trainer \
    && install -d -o trainer -m 1777 /home/trainer /home/trainer/runs /home/trainer/.cache

USER 10001
WORKDIR /home/trainer
# HOME and USER also serve an id from `docker run --user`, which has no account. The third lets a
# replaced host rejoin a job; see docs/clusters.md.
ENV HOME=/home/trainer USER=trainer TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# It is torchrun, and takes torchrun's options. No shell stands in between, so signals reach it.
ENTRYPOINT ["python", "-m", "recognition.launch", "--shutdown-timeout=170"]
CMD ["--standalone", "--nproc-per-node=auto", "-m", "recognition.train"]
