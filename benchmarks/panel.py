"""The panel's budgets: size, time to the first picture, and script time while scrubbing.

python -m benchmarks.panel
"""

import statistics
import tempfile
import time
from pathlib import Path

from tests.panel import gallery, made_up
from tests.support.browser import DRAWN, chromium, tab
from torchspace_track.panel import Digest, page
from torchspace_track.recording.result import Summary

MODULES_PER_BLOCK = 1 + len(made_up.LAYERS)
RUNS = 5

# The frame after the labels appear is the first in which the scene can be on screen.
FIRST_PICTURE = f"""window.firstPicture = new Promise((done) => {{
    const look = () => requestAnimationFrame(
        document.querySelector("{DRAWN}") ? () => done(performance.now()) : look
    );
    look();
}})"""
SCRUB = """async (steps) => {
    const slider = document.querySelector(".track input");
    for (let step = 0; step < steps; step++) {
        slider.value = step % (Number(slider.max) + 1);
        slider.dispatchEvent(new Event("input", { bubbles: true }));
        await new Promise((done) => setTimeout(() => requestAnimationFrame(done)));
    }
}"""


def long_run(modules, samples):
    """The page after many samples of noise, added as a live run adds them, and its cost in CPU seconds."""
    graph = made_up.residual_graph(modules // MODULES_PER_BLOCK)
    keys, digest = made_up.keys_of(graph), Digest()
    for start in range(0, samples, 20):
        batch = [made_up.sample(step * 64, keys, noisy=True) for step in range(start, start + 20)]
        digest.add(*made_up.tables(batch), [])
    started = time.process_time()
    return digest.page(Summary(graph=graph)), time.process_time() - started


def in_browser(browser, file, keys, steps=40):
    """Seconds to the first picture, and main-thread CPU milliseconds a step, after pressing `keys`."""
    with tab(browser) as opened:
        opened.add_init_script(FIRST_PICTURE)
        opened.goto(file.as_uri())
        first = opened.evaluate("window.firstPicture") / 1000
        for key in keys:
            opened.keyboard.press(key)
        opened.wait_for_timeout(1000)
        tools = opened.context.new_cdp_session(opened)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy():
            metrics = {
                each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]
            }
            return metrics["TaskDuration"]

        before = busy()
        opened.evaluate(SCRUB, steps)
        return first, (busy() - before) / steps * 1000


def main():
    with tempfile.TemporaryDirectory() as folder:
        print(f"Viewer alone: {len(Digest().page(Summary())) / 1e6:.2f} MB")
        densenet = page(gallery.record(gallery.densenet121, Path(folder, "run")))
        print(f"DenseNet-121, 5 steps: {len(densenet) / 1e6:.2f} MB (budget 1.5)")
        for samples in (100, 2000):
            html, seconds = long_run(2000, samples)
            print(f"2,000 modules, {samples} samples: {len(html) / 1e6:.2f} MB (budget 5), {seconds:.2f} s")

        file = Path(folder, "panel.html")
        file.write_text(long_run(1000, 400)[0])
        for title, keys in {"scene": [], "with heatmap and inspector": ["h", "ArrowDown", "i"]}.items():
            results = []
            for _ in range(RUNS):
                with chromium() as browser:
                    results.append(in_browser(browser, file, keys))
            first, scrub = map(statistics.median, zip(*results, strict=True))
            print(
                f"1,000 modules, {title}: first picture {first:.2f} s (budget 2), {scrub:.1f} ms a step (16)"
            )


if __name__ == "__main__":
    main()
