#!/usr/bin/env python3
"""Times a graph with one input in relume and in ncnn, in turns. Needs `pip install ncnn`.

ncnn runs in f32, with each of its Winograd settings, and the fastest counts.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

import ncnn
import numpy as np

WINOGRAD = ("23", "43", "63")


def time_ncnn(graph: Path, shape: list[int], threads: int, runs: int, winograd: tuple[str, ...]) -> float:
    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_vulkan_compute = net.opt.use_bf16_storage = False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_winograd_convolution = bool(winograd)
    for kind in WINOGRAD:
        setattr(net.opt, f"use_winograd{kind}_convolution", kind in winograd)
    if net.load_param(str(graph)) or net.load_model(str(graph.with_suffix(".bin"))):
        raise SystemExit(f"ncnn cannot load {graph}")
    values = np.random.default_rng(0).random(shape, np.float32)
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        with net.create_extractor() as extractor:
            extractor.input(net.input_names()[0], ncnn.Mat(values))
            for name in net.output_names():
                extractor.extract(name)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", type=Path, help="a .param file")
    parser.add_argument("shape", help="such as 3,227,227")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=9, help="in each of five rounds")
    parser.add_argument("--relume", default="relume")
    asked = parser.parse_args()
    shape = [int(size) for size in asked.shape.split(",")]
    flags = [f"--shape={asked.shape}", f"--threads={asked.threads}", f"--runs={asked.runs}", "--json"]
    ours = []
    theirs: dict[tuple[str, ...], list[float]] = {setting: [] for setting in [WINOGRAD, (), *zip(WINOGRAD)]}
    for _ in range(5):
        ours.append(json.loads(subprocess.check_output([asked.relume, "bench", asked.graph, *flags]))["latency_ms"])
        for setting, times in theirs.items():
            times.append(time_ncnn(asked.graph, shape, asked.threads, asked.runs, setting))
    own, best = statistics.median(ours), min(map(statistics.median, theirs.values()))
    print(f"relume {own:.2f} ms, ncnn {best:.2f} ms: {best / own:.2f} times as fast")


if __name__ == "__main__":
    main()
