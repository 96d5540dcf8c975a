"""Peak memory, time against the number of modules, and the time to import.

python -m benchmarks.scale
"""

import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

import torchspace_track
from benchmarks.workloads import WORKLOADS
from tests.capture.loops import peak_bytes


def memory(name, watched):
    def train():
        workload = WORKLOADS[name]("cpu")
        optimizer = torch.optim.AdamW(workload.model.parameters(), 1e-4)
        with tempfile.TemporaryDirectory() as folder:
            watcher = torchspace_track.watch(workload.model, folder, every=1) if watched else None
            for _ in range(3):
                optimizer.zero_grad()
                workload.loss().backward()
                optimizer.step()
            if watcher:
                watcher.close()

    return peak_bytes(train)


class Block(nn.Sequential):
    def forward(self, x):
        return x + 0.01 * super().forward(x)


def microseconds_a_module(modules):
    """Ours alone, in CPU time: watch() and the first step, a sampled step, an unsampled one, and close()."""
    blocks = (Block(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh()) for _ in range(modules // 4))
    model, x = nn.Sequential(*blocks), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    def timed(work):
        began = time.process_time()
        work()
        return (time.process_time() - began) * 1e6 / modules

    plain = statistics.median(timed(step) for _ in range(5))
    with tempfile.TemporaryDirectory() as folder:
        watchers = []
        first = timed(lambda: (watchers.append(torchspace_track.watch(model, folder, every=3)), step()))
        later = [timed(step) - plain for _ in range(15)]
        closing = timed(watchers[0].close)
    return plain, first - plain, statistics.median(later[2::3]), statistics.median(later[::3]), closing


def import_seconds(statement):
    timer = (
        f"import time, torch; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    )
    return min(float(subprocess.check_output([sys.executable, "-c", timer])) for _ in range(3))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in ("resnet18", "gpt2"):
        plain, ours = memory(name, False), memory(name, True)
        print(f"{name}: tensors peak at {plain / 1e6:.0f} MB, and {ours / plain:.3f} times that at every=1")
    print("modules: plain step, first step, sampled step, unsampled step, close (microseconds a module)")
    for modules in (200, 2000, 20_000):
        print(f"{modules}:", ", ".join(f"{value:.0f}" for value in microseconds_a_module(modules)))
    for statement in ("import torchspace_track", "from torchspace_track import watch"):
        print(f"{statement}: {import_seconds(statement):.3f} s after torch")
