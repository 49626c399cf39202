"""The link `best` in a run's folder. Whatever else has that name is the user's."""

from contextlib import suppress
from pathlib import Path

from recognition.errors import InputError
from recognition.files import partial_path, remove
from recognition.models.folder import THRESHOLDS_FILE
from recognition.run_layout import RunLayout
from recognition.training.checkpoint.format import MANIFEST, CheckpointReader


def point_best_at(run: RunLayout, checkpoint: Path, settings: object) -> str | None:
    """Returns why that could not be done, if it could not."""
    is_link = run.best.is_symlink()
    copied_step = None if is_link else _copied_step(run.best, settings)
    is_ours = (
        run.best.readlink().match("checkpoints/step-*") if is_link else copied_step is not None
    )
    if not is_ours and (is_link or run.best.exists()):
        return f"{run.best} is not this run's link, so it stays as it is."
    link = partial_path(run.best)
    try:
        link.symlink_to(checkpoint.relative_to(run.path))
        if copied_step is not None:  # A copy of the run has turned the link into a folder.
            if run.checkpoint(copied_step).exists():
                remove(run.best.rename(partial_path(run.best)))
            else:
                run.best.rename(run.checkpoint(copied_step))
        link.replace(run.best)
    except OSError as error:
        return f"The link {run.best} cannot be made ({error.strerror})."
    finally:
        link.unlink(missing_ok=True)
    return None


def _copied_step(folder: Path, settings: object) -> int | None:
    """The step, if the folder is one of this run's checkpoints and holds nothing else."""
    with suppress(InputError, OSError):
        manifest = CheckpointReader(folder).manifest
        names = {path.name for path in folder.iterdir()}
        is_whole = names <= {MANIFEST, THRESHOLDS_FILE, *manifest["files"]}
        if manifest["settings"] == settings and is_whole:
            return manifest["step"]
    return None
