"""Check and time the trainer on this machine's GPUs, and write one report.

Each part runs in its own processes and has its own time limit. A failure does not stop the others.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from recognition.distributed import driver_problem
from recognition.files import write_text_atomically
from recognition.runs.folder import RunLayout

ROOT = Path(__file__).resolve().parents[2]
SECONDS_IN_ALL = 510
SLOWER_ON_A_CPU = 5
TITLE = "# GPU report"
# A run that falls back on a slow path succeeds, but its part must not.
FALLBACKS = {
    "plain PyTorch takes over": "The fused kernels were not used.",
    "so it runs uncompiled": "The backbone was not compiled.",
}


class Failed(Exception):
    pass


class NotRun(Exception):
    pass


@dataclass
class Checks:
    """Each public method is a part of the report, and returns its lines."""

    device: str
    processes: int
    faces: list[str]  # overrides that name them
    unseen: Path | None  # other people, for the race
    scratch: Path
    deadline: float = 0

    def tests(self) -> list[str]:
        # On a CPU, the nearest thing is Triton's interpreter.
        chosen = ["-m", "gpu"] if self.device == "cuda" else ["-k", "twins"]
        # Only these files, as the others import packages that a bare machine lacks.
        tests = ROOT.glob("tests/**/test_*.py")
        files = sorted(str(file) for file in tests if b"mark.gpu" in file.read_bytes())
        output = self._run("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, *chosen)
        return [output.strip().splitlines()[-1]]

    def training(self) -> list[str]:
        run, steps = RunLayout(self.scratch / "run"), 300 if self.device == "cuda" else 20
        command = [*self._training_command(run, steps), "augmentation=jitter"]
        self._run(*command, f"train.stop_after_steps={steps // 2}", processes=self.processes)
        if f"Resuming from step {steps // 2}" not in self._run(*command, processes=self.processes):
            raise Failed("The run did not resume.")
        summary = f"{steps} steps on {self.processes} process(es), stopped halfway:"
        return [summary, "", *_progress(run)]

    def teacher(self) -> list[str]:
        model, run = RunLayout(self.scratch / "run").model, RunLayout(self.scratch / "student")
        if not model.exists():
            raise NotRun("Its teacher is the model that the part `training` makes.")
        command = self._training_command(run, 60 if self.device == "cuda" else 20)
        command += [f"teacher.model={model}", "head.weight=0", "train.compile=false", "seed=1"]
        self._run(*command)
        return _progress(run)

    def collectives(self) -> list[str]:
        if self.processes < 2:
            raise NotRun("NCCL needs two GPUs.")
        self._run("-m", "tests.head.across_devices", self.device, processes=self.processes)
        return [f"Loss, gradients and updates on {self.processes} ranks match the dense formula."]

    def head(self) -> list[str]:
        # Each process gets an eighth of the classes, as it would among eight GPUs.
        shards = [(11_679, 1), (250_000, 0.2)] if self.device == "cuda" else [(2000, 0.5)]
        batch = self.processes * (1024 // self.processes if self.device == "cuda" else 8)
        cases = [f"--case={count * self.processes},{rate},{batch}" for count, rate in shards]
        options = ["--centers=trained", "--heads", "sgd", "plain", "lamb", "dense"]
        rows = self._benchmark("head", *cases, *options, processes=self.processes)
        return _table(rows, "case", "contender", "milliseconds", "time_ratio", "peak_mib")

    def precision(self) -> list[str]:
        return self._steps(
            *(f"train.compile=false train.precision={name}" for name in ("bf16", "fp16"))
        )

    def vit(self) -> list[str]:
        backbone = "backbone=vit_b" if self.device == "cuda" else "backbone=vit_t"
        return self._steps(f"train.compile=true {backbone}")

    def compiling(self) -> list[str]:
        return self._steps("train.compile=false", "train.compile=true")

    def graphs(self) -> list[str]:
        if self.device == "cpu":
            raise NotRun("CUDA graphs need a GPU.")
        return self._steps("train.cuda_graphs=true")

    def speed(self) -> list[str]:
        """On several processes, this is also the check of DDP with compiling."""
        settings = [*self._size(self.processes), "train.compile=true"]
        (row,) = self._benchmark("step", *settings, "--conventional", processes=self.processes)
        return [
            f"{self.processes} process(es), `{' '.join(settings)}`:",
            "",
            f"**{row['samples_per_second']:,.0f} samples a second**, against a conventional "
            f"trainer's {row['conventional_samples_per_second']:,.0f}: {row['speedup']:.2f} times.",
        ]

    def race(self) -> list[str]:
        if self.unseen is None:
            raise NotRun("It needs --faces, and other people to score as --unseen.")
        settings = ["experiment=ms1mv3_r50", "backbone=iresnet18", "train.batch_size=128"]
        if self.device == "cpu":
            settings += ["backbone.width=4", "backbone.image_size=16", "train.epochs=1"]
        # Uncompiled, as compiling would take longer than these runs.
        settings += ["train.compile=false", self.faces[0]]
        rows = self._benchmark("race", *settings, "--points=1", f"--sets={self.unseen}")
        table = _table(rows, "setting", "step", "seconds", "time_ratio", str(self.unseen))
        return [f"`{' '.join(settings)}`, with the rejects at a FAR of 1e-2:", "", *table]

    def _training_command(self, run: RunLayout, steps: int) -> list[str]:
        command = ["-m", "recognition.train", *self.faces, f"train.device={self.device}"]
        command += [f"output_dir={run.path}", f"train.max_steps={steps}", "log.every_steps=5"]
        return [*command, "wandb.mode=disabled"]

    def _size(self, processes: int, with_backbone: bool = True) -> list[str]:
        """Each GPU has the share that it would have of 2M classes and a batch of 1,024 on eight."""
        backbone, batch = ["backbone=iresnet50"], 128
        size = [f"data.synthetic_classes={250_000 * processes}", "head.sample_rate=0.2"]
        if self.device == "cpu":
            backbone, batch, size = ["backbone.blocks=[1]"], 8, ["backbone.image_size=18"]
        size.append(f"train.batch_size={batch * processes}")
        return backbone + size if with_backbone else size

    def _steps(self, *settings: str) -> list[str]:
        size = self._size(1, with_backbone="backbone=" not in settings[0])
        rows = [
            {"setting": setting} | self._benchmark("step", *size, *setting.split())[0]
            for setting in settings
        ]
        columns = ("milliseconds", "backbone_milliseconds", "samples_per_second", "peak_mib")
        return [f"One process, `{' '.join(size)}`:", "", *_table(rows, "setting", *columns)]

    def _benchmark(self, *arguments: str, processes: int = 1) -> list[dict[str, Any]]:
        out = self.scratch / f"{time.monotonic_ns()}.json"
        options = [f"--device={self.device}", f"--json={out}"]
        self._run("-m", "recognition.benchmark", *arguments, *options, processes=processes)
        return json.loads(out.read_text())

    def _run(self, *arguments: str, processes: int = 1) -> str:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*launcher, f"--nproc-per-node={processes}"] if processes > 1 else []
        log = self.scratch / "log"
        with log.open("w") as output:
            command = [sys.executable, *launcher, *arguments]
            job = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
        try:
            ending = f"Exit status {job.wait(max(0, self.deadline - time.monotonic()))}."
        except subprocess.TimeoutExpired:
            ending = "Out of time."
            own = psutil.Process(job.pid)
            for process in [*own.children(recursive=True), own]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        text = log.read_text(errors="replace")
        if not job.wait():
            ending = " ".join(meaning for words, meaning in FALLBACKS.items() if words in text)
            if not ending:
                return text
        raise Failed(f"{' '.join(arguments)}\n{text[-3000:]}\n{ending}")


# With each part's seconds at most. The first also compiles the kernels. What a run does by default
# comes before the options, as the last parts may find no time left.
PARTS: dict[str, tuple[Callable[[Checks], list[str]], str, int]] = {
    "tests": (Checks.tests, "The tests that need a GPU", 180),
    "training": (Checks.training, "Training, stopping and resuming on real faces", 150),
    "speed": (Checks.speed, "Our step against a conventional trainer's", 180),
    "collectives": (Checks.collectives, "Collectives against the reference", 60),
    "vit": (Checks.vit, "A compiled vision transformer", 180),
    "race": (Checks.race, "The fast pace against the plain one", 180),
    "teacher": (Checks.teacher, "Learning from a teacher", 60),
    "head": (Checks.head, "Our head against the dense one", 90),
    "precision": (Checks.precision, "bf16 against fp16", 90),
    "compiling": (Checks.compiling, "Compiled against plain", 240),
    "graphs": (Checks.graphs, "CUDA graphs", 150),
}


def _progress(run: RunLayout) -> list[str]:
    records = list(map(json.loads, run.metrics.read_text().splitlines()))
    series = {key: [record[key] for record in records if key in record] for key in records[-1]}
    lines = [
        f"- {key}: from {values[0]:.4g} to {values[-1]:.4g}"
        for key, values in series.items()
        if key.endswith(("/loss", "/accuracy", "samples_per_second"))
    ]
    if not series["train/loss"][-1] < series["train/loss"][0]:
        raise Failed("\n".join(["The loss did not fall.", *lines]))
    return lines


def _table(rows: list[dict[str, Any]], *columns: str) -> list[str]:
    cells = [[row[key] for key in columns] for row in rows]
    cells = [[own if isinstance(own, str) else f"{own:,.2f}" for own in row] for row in cells]
    return [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *cells)]


def _machine(checks: Checks) -> str:
    devices = "No GPU was used. This run checks only the script."
    if checks.device == "cuda":
        devices = f"{checks.processes} × {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}."
    names = {own.name: own.version for own in metadata.distributions()}
    versions = ", ".join(f"{name} {names.get(name, 'absent')}" for name in ("torch", "triton"))
    return f"{devices} {os.cpu_count()} cores, Python {platform.python_version()}, {versions}."


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/check_gpu.sh", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    add("--faces", type=Path, metavar="SET", help="to train on (default: the demo's)")
    add("--pairs", type=Path, metavar="SET", help="to verify on, with --faces")
    add("--unseen", type=Path, metavar="SET", help="labelled faces of other people, for the race")
    add("--seconds", type=float, default=SECONDS_IN_ALL, help="in all (default: %(default)s)")
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="run just these parts")
    add("--cpu", action="store_true", help="try the script itself, at small sizes")
    arguments = parser.parse_args()
    if arguments.unseen and not arguments.faces:
        sys.exit("error: --unseen needs --faces, the set that the race trains on.")
    if not arguments.cpu and not torch.cuda.is_available():
        cause = driver_problem() or "PyTorch sees no GPU. Check that it is a CUDA build."
        sys.exit(f"error: {cause} To try the script without a GPU, add --cpu.")
    if arguments.out.exists() and not arguments.out.read_bytes().startswith(TITLE.encode()):
        sys.exit(f"error: {arguments.out} is not an earlier report. Give another --out.")
    return arguments


def main() -> int:
    arguments = _parse()
    patience = SLOWER_ON_A_CPU if arguments.cpu else 1
    end = time.monotonic() + patience * arguments.seconds
    sets = {"data.root": arguments.faces, "eval.sets": arguments.pairs}
    faces = [f"{key}={path.resolve()}" for key, path in sets.items() if path]
    device, processes = ("cpu", 2) if arguments.cpu else ("cuda", torch.cuda.device_count())
    failures, postponed = 0, []
    unseen = arguments.unseen and arguments.unseen.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(device, processes, faces, unseen, Path(scratch))
        report = [TITLE, "", _machine(checks)]
        chosen = [name for name in PARTS if name in arguments.only]
        for name in chosen:
            part, title, seconds = PARTS[name]
            start, outcome = time.monotonic(), "passed"
            checks.deadline = min(start + patience * seconds, end)
            try:
                if end - start < seconds / 2:
                    postponed.append(name)
                    raise NotRun(f"Too little time was left. Run it with `--only {name}`.")
                lines = part(checks)
            except NotRun as reason:
                outcome, lines = "not run", [str(reason)]
            except Exception as error:
                outcome, lines = "FAILED", [f"    {line}" for line in str(error).splitlines()]
                failures += 1
            section = ["", f"## {title}: {outcome}, {time.monotonic() - start:.0f} s", "", *lines]
            print(*section, sep="\n", flush=True)
            report += section
            write_text_atomically(arguments.out, "\n".join(report) + "\n")
    print(f"\n{failures} part(s) failed. The report is {arguments.out}")
    if postponed:
        print(f"Time ran out. For the rest, give another --out and --only {' '.join(postponed)}")
    return 1 if failures else 3 if postponed else 0


if __name__ == "__main__":
    sys.exit(main())
