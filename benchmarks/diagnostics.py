"""Scores the diagnostics on the labelled runs: python -m benchmarks.diagnostics --help"""

import logging

import click
import torch

from tests.cases import held_out, more_healthy, pretrained, runs
from tests.cases.scoring import Mark, mark, record

SUITES = {
    "basic": runs.SUITE,
    "further": more_healthy.SUITE,
    "held-out": held_out.SUITE,
    "well-known": pretrained.SUITE,
}
COLUMNS = "Set", "Sampling", "Right kind", "Right layer", "Ranked first", "One alert", "Healthy runs warned"


@click.command()
@click.option("--suite", "suites", multiple=True, default=list(SUITES), type=click.Choice(list(SUITES)))
@click.option("--seed", "seeds", multiple=True, default=[0], help="Repeat to pool several seeds.")
def main(suites: list[str], seeds: list[int]) -> None:
    """Train each run under watch(), at every=1 and at default sampling, and print a Markdown table."""
    logging.getLogger("torchspace_track").setLevel(logging.CRITICAL)
    torch.set_num_threads(1)
    print(_row(*COLUMNS), _row(*["---"] * len(COLUMNS)), sep="\n")
    remarks = []
    for suite in suites:
        for every in (1, "auto"):
            marks = {}
            for seed in seeds:
                for name, make in SUITES[suite].all().items():
                    run = make(seed)
                    marks[f"{name}, seed {seed}"] = mark(run, record(run, every=every).findings)
            print(_row(suite, f"`every={every!r}`", *_totals(list(marks.values()))), flush=True)
            remarks += [
                f"- {name}, every={every}: {flaw}" for name, one in marks.items() if (flaw := _flaw(one))
            ]
    print("", *remarks, sep="\n")


def _totals(marks: list[Mark]) -> list[str]:
    faulty = [one for one in marks if one.faulty]
    found = [one for one in faulty if one.found]
    shares = (
        [one.found for one in faulty],
        [one.located for one in found],
        [one.first for one in found],
        [one.alerts == 1 for one in found],
        [bool(one.strays) for one in marks if not one.faulty],
    )
    return [f"{sum(share)} of {len(share)}" for share in shares]


def _flaw(one: Mark) -> str:
    flaws = {
        "missed": one.faulty and not one.found,
        "wrong layer": one.found and not one.located,
        "not first": one.found and not one.first,
        "dated too early": one.found and not one.timely,
        f"{one.alerts} alerts": one.alerts > 1,
        f"unexpected {' and '.join(one.strays)}": one.strays,
    }
    return ", ".join(flaw for flaw, applies in flaws.items() if applies)


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
