"""What a new watcher takes over from the recording that it continues."""

import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue

from ..faults import Notes
from ..recording import layout, reader, writer
from ..recording.findings import Finding
from ..recording.graph import Graph
from ..recording.result import Summary
from ..trackers.base import Store, Tracker, UnknownRunError

# How long watch() waits for each answer of a tracker, in seconds.
PATIENCE, PATIENCE_IF_RESUMED = 3.0, 15.0


def download_missing(store: Store, slug: str, have: layout.Listing, into: Path) -> Iterator[str]:
    for file in store.files(slug).keys() - have.keys():
        store.download(slug, file, into)
        yield file


def restore(tracker: Tracker, folder: Path, notes: Notes) -> None:
    """Fetch the files that the run has and the folder lacks, for as long as the tracker keeps answering."""
    if tracker.earlier_folder:
        with notes.guard("recording"):
            source = tracker.earlier_folder / tracker.slug
            for file in layout.listing(source).keys() - layout.listing(folder).keys():
                writer.mirror(source / file, folder / file)
    have, progress = layout.listing(folder), SimpleQueue[Path | Exception | None]()
    finished = threading.Event()

    def fetch() -> None:
        """Into a folder of its own, so that a late answer cannot change the history under the watcher."""
        try:
            with tempfile.TemporaryDirectory(prefix="torchspace-") as inbox:
                store = tracker.store()
                for file in download_missing(store, tracker.slug, have, Path(inbox)) if store else ():
                    progress.put(Path(inbox, file))
                    if finished.is_set():
                        break
                progress.put(None)
                finished.wait()
        except Exception as error:
            progress.put(error)

    threading.Thread(target=fetch, name=f"torchspace {tracker.label}", daemon=True).start()
    patience = PATIENCE_IF_RESUMED if tracker.resumed else PATIENCE
    try:
        while (news := progress.get(timeout=patience)) is not None:
            if isinstance(news, Exception):
                raise news
            writer.mirror(news, folder / news.name)
    except UnknownRunError:
        raise
    except Exception as error:
        if tracker.resumed:
            cause = (
                f"no answer in {patience:g} s"
                if isinstance(error, Empty)
                else f"{type(error).__name__}: {error}"
            )
            reason = f"could not be asked for earlier steps; pass start_step= if the count is off ({cause})"
            notes.add(tracker.label, reason, fault=True)
    finally:
        finished.set()


def earlier(folder: Path, start_step: int | None) -> tuple[int, Summary | None]:
    """The next step, and what was known before it."""
    files = layout.listing(folder)
    end = layout.next_step(files)
    start = end if start_step is None else start_step
    if not layout.sessions(files):
        return start, None
    summary = reader.read_summary(folder, files)
    if start < end:
        findings = [_until(finding, start) for finding in summary.findings if finding.step < start]
        notes = [
            replace(it, last_step=min(it.last_step, start - 1)) for it in summary.notes if it.step < start
        ]
        summary = replace(summary, findings=findings, notes=notes)
    return start, summary


def architecture_change(before: Graph, after: Graph) -> str:
    """Empty if the two have the same modules and parameters."""
    old, new = _structure(before), _structure(after)
    changes = [
        f"{name!r:.80} was {old.get(name, 'absent')} and is {new.get(name, 'absent')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    if not changes:
        return ""
    more = f", and {len(changes) - 1} more" if len(changes) > 1 else ""
    return (
        f"differs from that of the recording which this one continues ({changes[0]}{more}). "
        "To keep the two models apart, give this one a name= or a new folder or run"
    )


def _structure(graph: Graph) -> dict[str, str]:
    modules = [node for node in graph.nodes if node.kind == "module"]
    shapes = {name: str(list(shape)) for node in modules for name, shape in node.parameters.items()}
    return {node.name: node.type for node in modules} | shapes


def _until(finding: Finding, stop: int) -> Finding:
    """A finding as it stood before a step."""
    cause = _until(finding.cause, stop) if finding.cause and finding.cause.step < stop else None
    resolved = finding.resolved and finding.last_step < stop
    return replace(finding, last_step=min(finding.last_step, stop - 1), cause=cause, resolved=resolved)
