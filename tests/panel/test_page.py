"""What a page keeps of a run."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest

from torchspace_track.panel import Digest, inline, page
from torchspace_track.panel.thinning import choose
from torchspace_track.recording.findings import Finding
from torchspace_track.recording.result import Summary

from . import made_up


def header(html):
    data = made_up.unpacked(made_up.payload(html))
    return json.loads(data[4 : 4 + struct.unpack_from("<I", data)[0]])


def kept(html, sheet="frames"):
    return header(html)["runs"][0][sheet]["steps"]


def test_a_short_run_is_kept_whole():
    html = page(made_up.sick())
    assert kept(html) == kept(html, "details") == list(range(0, 100, 10))


@pytest.mark.parametrize("batch", [7, 3000])
def test_a_long_run_keeps_its_ends_its_extremes_and_the_steps_around_findings(batch):
    graph = made_up.residual_graph(2)
    keys = made_up.keys_of(graph)
    samples = [made_up.sample(step, keys) for step in range(3000)]
    samples[333].columns["rms"][4] = 1e6
    samples[777].columns["rms"][5] = 1e-12
    samples[1001].columns["nan"][6] = 1
    finding = Finding("spike", "warning", "head", 1501, 1507)
    digest = Digest()
    for start in range(0, 3000, batch):
        # It is reported some steps after it began.
        digest.add(*made_up.tables(samples[start : start + batch]), [finding] * (start + batch > 1510))
    steps = kept(digest.page(Summary(graph=graph, findings=[finding])))
    assert {0, 333, 777, 1001, 1500, 1501, 1502, 1507, 2999} <= set(steps)
    assert len(steps) <= 200
    assert np.diff(steps).max() <= 64


@pytest.mark.parametrize("seed", range(30))
def test_thinning_gives_ascending_steps_within_the_limit(seed):
    random = np.random.default_rng(seed)
    steps = np.cumsum(random.integers(1, 50, random.integers(1, 400)))
    level = random.choice([np.nan, 0.0, 1.0, -3.0, 400.0], (len(steps), 3))
    findings = [Finding("spike", "warning", "", step, step) for step in random.integers(0, 9000, 5).tolist()]
    limit = int(random.integers(1, 60))
    chosen = choose(steps, level, findings, limit)
    assert len(chosen) <= limit
    assert chosen[-1] == len(steps) - 1
    assert (np.diff(chosen) > 0).all()


def test_going_back_supersedes_later_steps_and_new_layers_join():
    small, large = made_up.residual_graph(2), made_up.residual_graph(3)
    digest = Digest()
    digest.add(*made_up.tables([made_up.sample(step, made_up.keys_of(small)) for step in range(6)]), [])
    digest.add(*made_up.tables([made_up.sample(3, made_up.keys_of(large))]), [])
    run = header(digest.page(Summary(graph=large)))["runs"][0]
    assert run["frames"]["steps"] == run["trend"]["steps"] == [0, 1, 2, 3]
    assert not run["thinned"]
    assert len(run["keys"]) == len(made_up.keys_of(large))


def test_two_thousand_modules_fit_in_five_megabytes():
    large = made_up.recording(blocks=400, steps=range(90), noisy=True)
    for html in page(large), page(large, large, baseline=large):
        assert len(html.encode()) <= 5_000_000
        assert kept(html)[-1] == 89


def test_the_verdict_claims_no_health_before_the_first_step():
    assert header(Digest().page(Summary()))["runs"][0]["verdict"] == "No step recorded yet"
    assert "<title>Structure only" in page(made_up.recording(steps=[]))


def test_a_page_is_ascii_and_a_name_cannot_end_its_title():
    sick = made_up.sick()
    html = page(replace(sick, findings=[replace(sick.findings[0], name="</title>层%PAYLOAD%")]))
    assert html.isascii()
    assert html.count("</title>") == 1
    assert kept(html)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"expected a Recording.*not str"):
        page(made_up.sick(), baseline="folder")
    with pytest.raises(ValueError, match="at least one"):
        page()
    with pytest.raises(ValueError, match="height"):
        inline("", '1"><script>')
