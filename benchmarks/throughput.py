"""vstream beside the loaders that it replaces, on the same files, frames, size and cores.

    pip install -c constraints.txt -e ".[bench]"     # torchcodec also needs the system's FFmpeg
    python benchmarks/throughput.py --data DIR       # DIR holds clips/*.mp4 and photos/*.jpg

Each contender lives in its own process. Its first epoch shows the time to a first batch and the
peak memory, and must give the same samples as vstream. Then the contenders take turns at whole
timed epochs, and the median is reported.
"""

import argparse
import json
import os
import platform
import statistics
import tempfile
from contextlib import ExitStack, closing, suppress
from importlib import metadata
from pathlib import Path

import numpy as np
from measure import Contender
from rich.console import Console
from rich.table import Table
from workloads import WORKLOADS, draw_corpus, lay_out

GPU_CONTENDERS = ("vstream, to the GPU", "vstream, NVDEC")
# Resize filters and colour matrices differ by a few levels; a wrong frame or crop by far more.
MAX_MEAN_DIFFERENCE = 8
PACKAGES = ["vstream", "torch", "av", "pillow", "webdataset", "decord", "torchcodec"]
PACKAGES += ["megatron-energon", "opencv-python-headless", "PyNvVideoCodec"]


def run(work, data, options):
    names = GPU_CONTENDERS if options.gpu else ("vstream", *work.contenders)
    names = [name for name in names if name == names[0] or name in (options.only or names)]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        files = lay_out(work, data, Path(scratch), options.workers, options.scale)
        contenders, results, reference = {}, {}, None
        for name in names:
            try:
                contender = Contender(name, work, files, options.workers)
            except ImportError as error:
                print(f"NOT RUN: {name} ({error}). Install the bench extra.")
                continue
            contenders[name] = stack.enter_context(closing(contender))
            keys, pixels, first, memory = contender.rehearse()
            reference = reference or pixels
            difference = check(name, files, keys, pixels, reference)
            results[name] = {"peak_memory_bytes": memory, "mean_difference": difference, "runs": []}
            results[name]["first_batch_seconds"] = first
        for _ in range(options.repeats):
            for name, contender in contenders.items():
                if work.cold:
                    files.evict()
                results[name]["runs"].append(contender.time())
    for result in results.values():
        runs = result["runs"]
        result |= {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
    return {"title": work.title, "samples": len(files.loose), "contenders": results}


def check(name, files, keys, pixels, reference):
    if sorted(keys) != sorted(key for key, _, _ in files.loose):
        raise SystemExit(f"{name} did not give each sample once")
    differences = {key: float(np.abs(pixels[key] - reference[key]).mean()) for key in pixels}
    for key, path, _ in files.loose:
        if differences.get(key, 0) > MAX_MEAN_DIFFERENCE:
            raise SystemExit(f"{name} is {differences[key]:.1f} levels from vstream on {path.name}")
    return statistics.mean(differences.values()) if differences else None


def table(result):
    headings = "samples/s", "range", "CPU ms", "memory MB", "first batch s", "levels off", "ratio"
    shown = Table("", *headings, title=f"{result['title']} ({result['samples']:,} samples)")
    ours = next(iter(result["contenders"].values()))["samples_per_second"]
    for name, figures in result["contenders"].items():
        rates = [run["samples_per_second"] for run in figures["runs"]]
        shown.add_row(
            name,
            f"{figures['samples_per_second']:,.2f}",
            f"{min(rates):,.1f}-{max(rates):,.1f}",
            f"{1000 * figures['cpu_seconds_per_sample']:.4g}",
            f"{figures['peak_memory_bytes'] / 1e6:.0f}",
            f"{figures['first_batch_seconds']:.2f}",
            "" if figures["mean_difference"] is None else f"{figures['mean_difference']:.1f}",
            f"{ours / figures['samples_per_second']:.2f}",
        )
    shown.caption = (
        "CPU time is for one sample. Levels off is the mean difference from the first row's "
        "samples, of 255. The ratio is the first row's rate over this row's."
    )
    return shown


def chart(results, path):
    from matplotlib.figure import Figure

    rows = -(-len(results) // 2)
    figure = Figure(figsize=(10, 0.3 + 2.1 * rows), layout="constrained")
    figure.suptitle("Samples a second")
    for number, result in enumerate(results.values(), 1):
        axes = figure.add_subplot(rows, 2, number)
        rates = {name: c["samples_per_second"] for name, c in result["contenders"].items()}
        rates.pop("floor", None)  # a bound on CPU time, not a loader
        colours = ["#2a6fdb" if name.startswith("vstream") else "#b4b9c2" for name in rates]
        bars = axes.barh(list(rates), list(rates.values()), color=colours)
        axes.bar_label(bars, [f"{r:,.{int(r < 100)}f}" for r in rates.values()], padding=3)
        axes.set_title(result["title"], fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.2 * max(rates.values())), frame_on=False)
        axes.invert_yaxis()
    figure.savefig(path, dpi=90)


def setting(options):
    found = {"python": platform.python_version(), "processor": platform.processor()}
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        found["processor"] = next(x for x in lines if "model name" in x).partition(":")[2].strip()
    if options.gpu:
        import torch

        found["gpu"] = torch.cuda.get_device_name()
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    data = "real files" if options.data else "drawn files"
    return found | {"cores": os.cpu_count(), "workers": options.workers, "data": data}


def parse_options():
    """A run takes minutes, so all that could be wrong is refused before it."""
    peers = list(dict.fromkeys(name for work in WORKLOADS.values() for name in work.contenders))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, help="a folder with clips/ and photos/")
    add("--workloads", nargs="+", choices=WORKLOADS, help="by default, all")
    add("--only", nargs="+", choices=peers, help="the contenders to run beside vstream")
    add("--gpu", action="store_true", help="NVDEC on 4 cores beside our CPU path, for video")
    add("--workers", type=int, default=os.cpu_count())
    add("--repeats", type=int, default=3)
    add("--scale", type=float, default=1, help="multiplies the samples in an epoch")
    add("--out", type=Path, default=Path("throughput"), help="writes OUT.json and OUT.png")
    options = parser.parse_args()

    options.workloads = options.workloads or (["short", "long"] if options.gpu else list(WORKLOADS))
    for name in ("workers", "repeats", "scale"):
        if getattr(options, name) <= 0:
            parser.error(f"--{name} must be above 0; got {getattr(options, name)}")
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")
    if options.out.is_dir():
        options.out /= "throughput"
    if not os.access(options.out.parent, os.W_OK):
        parser.error(f"--out {options.out}: cannot write in the folder {options.out.parent}")
    if options.gpu:
        import torch

        if not torch.cuda.is_available():
            parser.error(f"--gpu needs an NVIDIA GPU, and PyTorch {torch.__version__} finds none")
        if options.only:
            parser.error("--gpu runs its own two contenders, so leave --only out")
    return options


def main():
    options = parse_options()
    console, results = Console(width=120), {}
    with tempfile.TemporaryDirectory() as scratch:
        if options.data is None:
            print("No --data: using drawn clips and photos, which decode unlike real ones.")
        data = options.data or draw_corpus(Path(scratch))
        for name in options.workloads:
            results[name] = run(WORKLOADS[name], data, options)
            console.print(table(results[name]))
    if {"short", "prepared"} <= results.keys() and "usual" in results["short"]["contenders"]:
        prepared = results["prepared"]["contenders"]["vstream"]["samples_per_second"]
        ratio = prepared / results["short"]["contenders"]["usual"]["samples_per_second"]
        print(f"vstream on prepared shards is {ratio:.1f} times the usual loader on the originals.")
    document = {"setting": setting(options), "workloads": results}
    print(document["setting"])
    Path(f"{options.out}.json").write_text(json.dumps(document, indent=1) + "\n")
    chart(results, f"{options.out}.png")


if __name__ == "__main__":
    main()
