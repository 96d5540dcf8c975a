"""Recognises what users pass as a run. A tracker's library is imported only once such a run turns up."""

import os
import re
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .base import Tracker

CHOICES = (
    "a W&B run (wandb.init()), an MLflow run (mlflow.start_run() or 'runs:/<id>'), "
    "a Lightning logger for either, a list of these, or a folder"
)


@dataclass
class Destinations:
    trackers: list[Tracker] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    silent: bool = False  # nothing is meant to be kept: a disabled run, or a rank that does not log


def resolve(run: Any, slug: str) -> Destinations:
    """Call it on the user's thread, since MLflow's active run belongs to a thread."""
    if run is False:
        return Destinations(silent=True)
    runs = active_runs() if run is None else list(run) if isinstance(run, list | tuple) else [run]
    if not runs and run is not None:
        raise ValueError(f"run is an empty list: pass {CHOICES}")
    found = Destinations()
    for item in runs:
        destination = _destination(item, slug)
        if isinstance(destination, Path):
            found.folders.append(destination)
        elif destination and destination.address not in [tracker.address for tracker in found.trackers]:
            found.trackers.append(destination)
    found.silent = bool(runs) and not (found.trackers or found.folders)
    return found


def active_runs() -> list[Any]:
    wandb, mlflow = sys.modules.get("wandb"), sys.modules.get("mlflow")
    # A folder named wandb or mlflow in the working directory imports as an empty package.
    runs = [getattr(wandb, "run", None), getattr(mlflow, "active_run", lambda: None)()]
    return [run for run in runs if run is not None]


def require(library: str) -> None:
    try:
        spec = find_spec(library)
    except (ImportError, ValueError):
        spec = None
    if spec is None or spec.origin is None:
        raise ImportError(f"{library} is not installed: pip install 'torchspace-track[{library}]'")


def _destination(run: Any, slug: str) -> Tracker | Path | None:
    if _is_a(run, "lightning", "WandbLogger"):
        return _destination(run.experiment, slug)
    if _is_a(run, "lightning", "_DummyExperiment"):  # what a logger has on the ranks that do not log
        return None
    if _is_a(run, "wandb", "Run") and hasattr(type(run), "define_metric"):
        from .wandb import WandbTracker

        return None if run.disabled else WandbTracker(run, slug)
    if (
        _is_a(run, "mlflow", "Run")
        or _is_a(run, "lightning", "MLFlowLogger")
        or (isinstance(run, str) and run.startswith("runs:"))
    ):
        require("mlflow")
        from .mlflow import MlflowTracker

        return MlflowTracker.of(run, slug)
    if isinstance(run, str) and run.startswith("wandb:"):
        raise ValueError(f"{run!r} can be loaded, but to write to it pass wandb.init(id=..., resume='must')")
    if isinstance(run, str) and (not run or re.match(r"\w\w+:/", run)):
        raise ValueError(f"{run!r} is neither a run nor a local folder: pass {CHOICES}")
    if isinstance(run, str | os.PathLike):
        return Path(run)
    raise TypeError(f"expected {CHOICES}; got {type(run).__name__}")


def _is_a(value: Any, package: str, name: str) -> bool:
    """isinstance without the import. Lightning has three package names."""
    return any(
        kind.__name__ == name and package in kind.__module__.split(".")[0] for kind in type(value).__mro__
    )
