"""The rules on real training runs. benchmarks/diagnostics.py scores more of them, on more seeds."""

import pytest

from tests.cases import runs
from tests.cases.scoring import judge_sparsely, mark, record
from torchspace_track.recording.findings import alerts


@pytest.mark.parametrize("name", runs.SUITE.all())
def test_a_fault_is_named_and_a_healthy_run_is_left_in_peace(name):
    run = runs.SUITE.all()[name]()
    recording = record(run, every=1)
    for findings in (recording.findings, judge_sparsely(recording)[0]):
        result = mark(run, findings)
        assert not result.strays
        if run.fault:
            assert result.found and result.located and result.first and result.timely
            assert result.alerts == 1
            (cause,) = alerts(findings)
            assert cause.hint and "threshold" in cause.evidence


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilgpt2", "distilbert", "resnet18_adamw"])
def test_ordinary_fine_tuning_raises_no_warning(name):
    from tests.cases import pretrained

    recording = record(pretrained.SUITE.runs[name]())
    assert len(recording.steps) == pretrained.STEPS
    assert alerts(recording.findings) == []
