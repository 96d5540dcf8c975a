"""What people read in a tracker: two small tables, and a few lines of text."""

import re

import pandas as pd
import pyarrow as pa

from ..recording.findings import Finding, alerts, verdict
from ..recording.tables import to_frame
from .signals import one_line

_LATEST = ["step", "name", "kind", "call", "output", "numel", "nan", "inf"]
_LATEST += ["mean", "std", "rms", "min", "max", "zero_frac", "dead_frac"]
_FINDINGS = ["severity", "kind", "name", "step", "last_step", "resolved", "message", "hint", "cause"]
MAX_FINDINGS = 200


def latest_frame(stats: pa.Table, limit: int | None = None) -> pd.DataFrame:
    """Past `limit` rows, the innermost layers are left out."""
    frame = to_frame(stats.select(_LATEST))
    if limit is not None and len(frame) > limit:
        frame = frame.loc[frame["name"].str.count(r"\.").nsmallest(limit).index.sort_values()]
    return frame


def findings_frame(findings: list[Finding]) -> pd.DataFrame:
    rows = [vars(it) | {"cause": it.cause.kind if it.cause else ""} for it in findings[:MAX_FINDINGS]]
    return pd.DataFrame(rows, columns=_FINDINGS)


def alert_title(finding: Finding, model: str) -> str:
    """W&B takes under 64 characters, and holds back a title that it has just seen."""
    kind = one_line(finding.kind.replace("_", " ").capitalize(), 24)
    where = ".".join(filter(None, (model, finding.name)))
    # The end of a long name is what tells it from its neighbours.
    return _inert(f"{kind} in {one_line(where[::-1], 59 - len(kind))[::-1]}" if where else kind)


def alert_text(finding: Finding, model: str) -> str:
    where = " of ".join(one_line(name, 200) for name in (finding.name, model) if name) or "the model"
    lines = f"{finding.kind} in {where}, since step {finding.step}.", finding.message, finding.hint
    return _inert("\n".join(one_line(line, 1000) for line in lines if line))


def description(current: str, slug: str, model: str, findings: list[Finding], link: str) -> str:
    """A run's Markdown description with this model's block put in. The rest of the text is kept."""
    begin, end = (f"<!-- {mark}{f' {slug}' if slug else ''} -->" for mark in ("torchspace", "/torchspace"))
    title = f"torchspace, {markdown(model, 60)}" if model else "torchspace"
    lines = [f"**{title}:** [Open the panel]({link}) · {markdown(verdict(findings), 160)}"]
    lines += [f"- {markdown(finding.message, 240)}" for finding in alerts(findings)[:2]]
    block = "\n".join([begin, "", *lines, "", end])
    updated, found = re.subn(f"{begin}.*?{end}", lambda _: block, current, count=1, flags=re.DOTALL)
    # On top, since the UI folds the description after four lines.
    return updated if found else f"{block}\n\n{current}" if current else block


def _inert(text: str) -> str:
    """W&B passes alerts on to Slack and e-mail, where <!channel> or <a href> might take effect."""
    return re.sub(r"<(?=[^\s\d=])", "\u2039", text)


def markdown(text: str, limit: int) -> str:
    """Character references for whatever could be markup. An underscore inside a word cannot."""
    markup = r"[\\`*\[\]<>&~|$@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.|^[-+=#]"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", one_line(text, limit).strip())
