"""From `watch()` to the picture."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_in_mlflow, tab
from torchspace_track import panel

from . import gallery
from .looks import inks, labels, overlapping, picture, pixels

pytestmark = pytest.mark.slow


def test_the_scene_is_drawn_inside_the_mlflow_ui(browser, mlflow_server):
    import mlflow

    with mlflow.start_run() as run:
        gallery.record(gallery.vanishing_mlp, run)
    with tab(browser, 1440, 900) as page:
        frame = open_in_mlflow(page, mlflow_server.artifact_url(run))
        expect(frame.locator(".verdict")).to_contain_text("Vanishing gradient")
        iframe = page.locator("iframe.mlflow-html-iframe")
        expect(iframe).to_have_attribute("sandbox", "allow-scripts")
        seen = inks(pixels(page.screenshot(clip=frame.locator(".scene").bounding_box())))
        assert min(seen.values()) > 1000
        frame.locator(".verdict").click()
        expect(frame.locator(".finding").first).to_be_visible()


def test_densenet_121_over_five_steps_fits_in_one_and_a_half_megabytes(show):
    html = panel.page(gallery.record(gallery.densenet121, "run"))
    assert len(html.encode()) <= 1_500_000
    page = show(html)
    assert {"norm1", "conv2"} <= set(labels(page))
    assert not overlapping(page)


def test_a_loop_over_one_cell_rolls_up(show):
    page = show(panel.page(gallery.record(gallery.unrolled_lstm, "run")))
    unrolled = inks(picture(page))["green"]
    page.keyboard.press("o")
    page.get_by_label("Roll up repeated calls").check()
    assert "cell \u00d716" in labels(page)
    assert 0 < inks(picture(page))["green"] < unrolled
