"""Delivers a recording to an MLflow run, and reads it back.

Only a client is used: the fluent API would start a new run from our thread, and `log_table` loses small
values and breaks the run after about a hundred files.
"""

import math
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.entities import Metric, Run, RunTag
from mlflow.exceptions import MlflowException

from ..recording import layout
from ..recording.findings import health
from ..recording.tables import csv_text
from . import backlog, internals, signals, views
from .base import Bulletin, Pulse, RefusedError, Store, Tracker, UnknownRunError

ROOT = "torchspace"
HEALTH = ("healthy", "warning", "error")
DESCRIPTION = "mlflow.note.content"
MAX_DESCRIPTION = 5000  # older servers refuse more, and newer ones silently cut at 8,000
BATCH = 900  # the client splits larger batches than 1,000, which could then arrive in part

_tagging: dict[str, threading.Lock] = {}  # by run: its models share the description and the health tag


class MlflowStore(Store):
    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self._client, self._run_id, self.address = client, run_id, f"runs:/{run_id}"

    def slugs(self) -> list[str]:
        folders = [
            name for name, entry in self._list("").items() if entry.is_dir and layout.SLUG.fullmatch(name)
        ]
        return [slug for slug in ("", *sorted(folders)) if self.files(slug)]

    def files(self, slug: str) -> layout.Listing:
        entries = self._list(slug).items()
        return {name: it.file_size or 0 for name, it in entries if layout.is_ours(name) and not it.is_dir}

    def download(self, slug: str, file: str, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as inbox, _no_progress_bars():
            os.replace(
                self._client.download_artifacts(self._run_id, f"{_path(slug)}/{file}", inbox), folder / file
            )

    def _list(self, slug: str) -> dict[str, Any]:
        try:
            entries = self._client.list_artifacts(self._run_id, _path(slug))
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise UnknownRunError(
                f"MLflow has no run {self._run_id!r} at {self._client.tracking_uri.rpartition('@')[2]}: "
                "check the id, and set MLFLOW_TRACKING_URI or call mlflow.set_tracking_uri() first"
            ) from None
        return {entry.path.rpartition("/")[2]: entry for entry in entries}


class MlflowTracker(Tracker):
    label = "MLflow"

    def __init__(
        self, client: MlflowClient, run_id: str, slug: str, *, resumed: bool, reused: bool = False
    ) -> None:
        super().__init__(slug)
        self._client, self._run_id, self._reused = client, run_id, reused
        self.address, self.resumed = f"runs:/{run_id}", resumed
        self.home = Path("torchspace", layout.slug(run_id))
        self._tag = self.prefix.replace("/", ".")
        self._panel = (
            f"torchspace-{slug}.html" if slug else layout.PANEL
        )  # at the root, where runs are compared
        self._sizes: layout.Listing | None = None  # of the files that the run had at first
        self._uploaded: dict[str, int] = {}  # modification times of files, and hashes of texts

    @classmethod
    def of(cls, run: Any, slug: str) -> "MlflowTracker | None":
        """The client is made now, since a run does not know its server and the global one can change."""
        if isinstance(run, str):
            run_id = run.removeprefix("runs:").strip("/").removesuffix(f"/{ROOT}")
            if not run.startswith("runs:/") or not run_id or "/" in run_id:
                raise ValueError(f"expected 'runs:/<run id>', not {run!r}")
            return cls(MlflowClient(), run_id, slug, resumed=True)
        if isinstance(run, Run):
            resumed = any(tag.startswith(f"{ROOT}.") for tag in run.data.tags)
            return cls(MlflowClient(), run.info.run_id, slug, resumed=resumed)
        # A Lightning logger has no run on the other ranks. It ends its run after every fit, and then reuses it.
        return cls(run.experiment, run.run_id, slug, resumed=True, reused=True) if run.run_id else None

    def store(self) -> Store:
        return MlflowStore(self._client, self._run_id)

    def source(self) -> Store:
        return self.store()

    def on_end(self, callback: Callable[[bool], None]) -> Callable[[], None]:
        return internals.before_mlflow_ends(self._run_id, partial(callback, not self._reused))

    def send(self, bulletin: Bulletin) -> None:
        with _refusals():
            run = self._reach()
            if run.info.lifecycle_stage == "deleted":
                raise RefusedError("the run was deleted")
            try:
                self._send_tags(bulletin)
                self._send_scalars(bulletin, run)
            finally:  # a full quota of metrics should not cost the tables too
                self._send_files(bulletin)

    def _reach(self) -> Run:
        """Read the run, asking afresh while there is no answer.

        One call sleeps up to two minutes between its retries, and would miss a server that has come back.
        """
        answers = SimpleQueue[Run | Exception]()

        def ask() -> None:
            try:
                answers.put(self._client.get_run(self._run_id))
            except Exception as error:
                answers.put(error)

        asked = -math.inf
        while True:
            if time.monotonic() - asked > (3 if self.hurry.is_set() else 30):
                asked = time.monotonic()
                threading.Thread(target=ask, name="torchspace MLflow", daemon=True).start()
            with suppress(Empty):
                answer = answers.get(timeout=0.5)
                if isinstance(answer, Exception):
                    raise answer
                return answer
            if self.abandoned:
                raise TimeoutError("no answer")

    def _send_tags(self, bulletin: Bulletin) -> None:
        findings = bulletin.summary.findings
        with _tagging.setdefault(self._run_id, threading.Lock()):
            run = self._client.get_run(self._run_id)  # again, to lose none of the user's edits
            have, tags = run.data.tags, {f"{self._tag}.health": HEALTH[health(findings)]}
            others = [
                have[tag]
                for tag in have.keys() - tags.keys()
                if re.fullmatch(rf"{ROOT}\.[\w-]+\.health", tag)
            ]
            worst = signals.run_health(self.address, self.slug, findings)
            tags[f"{ROOT}.health"] = HEALTH[
                max([worst, *(HEALTH.index(it) for it in others if it in HEALTH)])
            ]
            culprits = {signals.alert_key(it.kind): it.name for it in findings[::-1] if it.severity != "info"}
            for key in signals.alert_counts(findings):
                tags[f"{self._tag}.{key}"] = signals.one_line(culprits[key], 250) or "(model)"
            link = (
                f"#/experiments/{quote(run.info.experiment_id)}/runs/{self._run_id}/artifacts/{self._panel}"
            )
            text = views.description(
                have.get(DESCRIPTION, ""), self.slug, bulletin.summary.name, findings, link
            )
            if len(text) <= MAX_DESCRIPTION:
                tags[DESCRIPTION] = text
            self._log(tags=[RunTag(key, value) for key, value in tags.items() if have.get(key) != value])
            for stale in have.keys() - tags.keys():  # after going back to a checkpoint
                if stale.startswith(f"{self._tag}.alert_") and stale.count(".") == self._tag.count(".") + 1:
                    self._client.delete_tag(self._run_id, stale)

    def _send_scalars(self, bulletin: Bulletin, run: Run) -> None:
        """Each batch carries a tag that says how far it reaches, so that no retry repeats a point."""
        if bulletin.pulse is None:
            return
        tag, metrics = f"{self._tag}.sent", []
        match = re.fullmatch(r"(\d+):(\d+)", run.data.tags.get(tag, ""))
        sent = (int(match[1]), int(match[2])) if match else (0, -1)
        present = (bulletin.session, bulletin.pulse.step.step)
        if present < sent:  # the run has later steps than this folder
            return
        for position, pulse in backlog.pulses(bulletin, after=sent):
            metrics += self._metrics(pulse, self._scalars(pulse), pulse.step.time)
            if len(metrics) >= BATCH:
                self._log(metrics, [RunTag(tag, "{}:{}".format(*position))])
                metrics = []

        pulse, values = bulletin.pulse, self._scalars(bulletin.pulse)
        values[f"{ROOT}/health"] = signals.run_health(self.address, self.slug, pulse.findings)
        changed = {key: value for key, value in values.items() if run.data.metrics.get(key) != value}
        if present == sent:  # a finding can come after its step was sent
            counts = {key: changed[key] for key in changed if re.search(r"/(health|alert[^/]*)$", key)}
            self._log(self._metrics(pulse, counts, max(time.time(), pulse.step.time + 1)))
        else:
            own = {key: value for key, value in values.items() if key.startswith(f"{self.prefix}/")}
            metrics += self._metrics(pulse, changed | own, pulse.step.time)
            self._log(metrics, [RunTag(tag, "{}:{}".format(*present))])

    def _send_files(self, bulletin: Bulletin) -> None:
        if self._sizes is None:
            self._sizes = self.store().files(self.slug)
        latest_summary = layout.document("summary", bulletin.session)
        for file, size in sorted(layout.lasting(layout.listing(bulletin.folder)).items(), reverse=True):
            modified = (bulletin.folder / file).stat().st_mtime_ns
            had = file not in self._uploaded and self._sizes.get(file) == size and file != latest_summary
            if not had and self._uploaded.get(file) != modified:
                self._client.log_artifact(self._run_id, str(bulletin.folder / file), _path(self.slug))
                self._uploaded[file] = modified
        if bulletin.session < max(layout.sessions(self._sizes), default=0):
            return  # the run's own panel is the newer one
        texts = {
            self._panel: bulletin.panel,
            f"{_path(self.slug)}/latest_step.csv": csv_text(views.latest_frame(bulletin.latest)),
            f"{_path(self.slug)}/findings.csv": csv_text(views.findings_frame(bulletin.summary.findings)),
        }
        for path, text in texts.items():
            if text and self._uploaded.get(path) != hash(text):
                self._client.log_text(self._run_id, text, path)
                self._uploaded[path] = hash(text)

    def _scalars(self, pulse: Pulse) -> dict[str, float]:
        return {f"{self.prefix}/{key}": value for key, value in signals.scalars(pulse).items()}

    def _metrics(self, pulse: Pulse, values: dict[str, float], seconds: float) -> list[Metric]:
        return [Metric(key, value, int(seconds * 1000), pulse.step.step) for key, value in values.items()]

    def _log(self, metrics: Sequence[Metric] = (), tags: Sequence[RunTag] = ()) -> None:
        if metrics or tags:
            # MLflow's own asynchronous mode, which users can switch on globally, fails or hangs at exit.
            self._client.log_batch(self._run_id, metrics=metrics, tags=tags, synchronous=True)


def _path(slug: str) -> str:
    return f"{ROOT}/{slug}" if slug else ROOT


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.get_http_status_code() in (400, 401, 403, 404):
            raise RefusedError(error.message) from error
        raise


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """MLflow would print a bar for each file, and only this variable stops it."""
    variable = "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"
    unset = variable not in os.environ
    os.environ.setdefault(variable, "false")
    try:
        yield
    finally:
        if unset:
            os.environ.pop(variable, None)
