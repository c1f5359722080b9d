"""How fast `vstream-pack` is, and how it scales.

    python benchmarks/pack.py speed [--data DIR]   # beside a webdataset script and plain tar
    python benchmarks/pack.py scale                # 100,000 and 1,000,000 rows: time and memory

Each contender is a process of its own, timed from start to exit, in turns, with the input in the
page cache. The script is the one that people write: one process, `webdataset.ShardWriter`, and the
same facts about each file, which are compared with ours. `tar` probes nothing; it is the floor.
DIR holds `clips/` and `photos/`, which are copied over and over to make a set of `--megabytes`.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

PACK = [sys.executable, "-c", "from shard_tools.pack.cli import main; main()"]
FACTS = ("width", "height", "frames", "keyframes", "hdr")


def probe_as_usual(data, is_video):
    import av
    from PIL import Image

    if not is_video:
        image = Image.open(io.BytesIO(data))
        turned = b"Exif" in data[:64] and image.getexif().get(0x0112, 1) > 4
        width, height = image.size[::-1] if turned else image.size
        facts = {"frames": 1, "keyframes": 1, "hdr": False, "codec": image.format}
        return {"width": width, "height": height, **facts}
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        packets = [packet for packet in container.demux(stream) if packet.size]
        # Rotation and the transfer curve are known only from a decoded frame.
        frame = (stream.decode(packets[0]) or stream.decode(None))[0]
        size = round(frame.width * (stream.sample_aspect_ratio or 1)), frame.height
        width, height = size[::-1] if frame.rotation % 180 else size
        return {
            "width": width,
            "height": height,
            "frames": sum(not packet.is_discard for packet in packets),
            "keyframes": sum(packet.is_keyframe for packet in packets),
            "hdr": frame.color_trc in (16, 18),
            "fps": float(stream.average_rate),
            "codec": stream.codec_context.name,
        }


def webdataset_script(listing, out):
    sys.modules["torch"] = None  # webdataset would spend seconds importing it
    import random

    import webdataset

    rows = list(enumerate(map(json.loads, listing.read_text().splitlines())))
    random.Random(0).shuffle(rows)
    out.mkdir()
    with webdataset.ShardWriter(f"{out}/shard-%06d.tar", maxsize=500e6, verbose=0) as writer:
        for number, row in rows:
            path = listing.parent / row["file_path"]
            data = path.read_bytes()
            facts = probe_as_usual(data, path.suffix == ".mp4")
            sample = {path.suffix[1:]: data, "txt": row["text"], "json": facts}
            writer.write({"__key__": f"{number:09d}", **sample})


def originals(data, kind):
    """The (extension, bytes) of the files that a workload repeats."""
    sys.path.insert(0, str(Path(__file__).parent.parent))
    from tests.media import make_image, make_video

    if kind == "thumbnails":
        return [(".jpg", make_image(256, 256 + 16 * n, seed=n, quality=90)) for n in range(8)]
    if data:
        return [(path.suffix, path.read_bytes()) for path in sorted((data / kind).iterdir())]
    if kind == "photos":
        return [(".jpg", make_image(1200, 1600, seed=n, quality=95)) for n in range(4)]
    return [(".mp4", make_video(81, 480, 832))]


def lay_out(folder, files, megabytes, most):
    folder.mkdir()
    size = 0
    with (folder / "list.jsonl").open("w") as listing:
        for number, (suffix, data) in enumerate(itertools.cycle(files)):
            if size >= megabytes * 1e6 or number == most:
                return number, size
            size += (folder / f"{number}{suffix}").write_bytes(data)
            row = {"file_path": f"{number}{suffix}", "text": f"A caption for sample {number}."}
            print(json.dumps(row), file=listing)
    raise ValueError("there are no files to pack")


def timed(command, watch=None):
    """(wall seconds, CPU seconds of the process and its workers)"""
    os.sync()
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while watch and process.poll() is None:
            watch(process.pid)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def their_facts(out):
    facts = {}
    with tarfile.open(out / "shard-000000.tar") as archive:
        for entry in itertools.islice(archive, 600):
            if entry.name.endswith(".json"):
                found = json.load(archive.extractfile(entry))
                facts[entry.name.removesuffix(".json")] = [found[name] for name in FACTS]
    return facts


def our_facts(out):
    import pyarrow.parquet as pq

    rows = pq.read_table(out / "index.parquet", columns=["key", *FACTS]).to_pylist()
    return {row["key"]: [row[name] for name in FACTS] for row in rows}


def speed(options, scratch):
    source, out = scratch / "source", scratch / "out"
    listing = source / "list.jsonl"
    contenders = {
        "vstream-pack": [*PACK, listing, out, "--strict"],
        "webdataset": [sys.executable, __file__, "script", listing, out],
        "tar": ["sh", "-c", 'mkdir "$1" && tar cf "$1/all.tar" -C "$0" .', source, out],
    }
    if not options.data:
        print("No --data: using drawn files, which are smaller and simpler than real ones.")
    for kind in options.workloads.split(","):
        files = originals(options.data, kind)
        count, size = lay_out(source, files, options.megabytes, options.files)
        runs, facts = {name: [] for name in contenders}, {}
        for _, (name, command) in itertools.product(range(options.repeats), contenders.items()):
            runs[name].append(timed(command))
            if name != "tar":
                facts[name] = (our_facts if name == "vstream-pack" else their_facts)(out)
            shutil.rmtree(out)
        if any(facts["vstream-pack"][key] != found for key, found in facts["webdataset"].items()):
            raise SystemExit(f"the contenders disagree about the {kind}")
        walls = {name: statistics.median(wall for wall, _ in runs[name]) for name in runs}
        print(f"{kind}: {count:,} files, {size / 1e6:,.0f} MB, median of {options.repeats}")
        for name, wall in walls.items():
            cpu = statistics.median(cpu for _, cpu in runs[name])
            ratio = wall / walls["vstream-pack"]
            versus = "" if name == "vstream-pack" else f"; we are {ratio:.2f}x as fast"
            print(
                f"  {name:13}{wall:6.2f} s {cpu:6.2f} CPU s {size / wall / 1e6:6.0f} MB/s{versus}"
            )
        shutil.rmtree(source)


def scale(options, scratch):
    import psutil

    sys.path.insert(0, str(Path(__file__).parent.parent))
    from tests.media import make_image

    for number in range(1000):
        (scratch / f"{number}.jpg").write_bytes(make_image(16, 16 + number % 20, seed=number))
    memory = []

    def watch(pid):
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            memory.append(sum(each.memory_info().rss for each in [parent, *parent.children()]))
        time.sleep(0.1)

    walls = []
    for rows in (options.rows // 10, options.rows):
        with (scratch / "list.jsonl").open("w") as listing:
            for number in range(rows):
                text = f"Sample {number}. " + "A caption of ordinary length. " * 6
                row = {"file_path": f"{number % 1000}.jpg", "text": text, "score": number / rows}
                print(json.dumps(row), file=listing)
        memory.clear()
        wall, cpu = timed([*PACK, scratch / "list.jsonl", scratch / "out", "--strict"], watch)
        shutil.rmtree(scratch / "out")
        walls.append(wall)
        peak = f"peak memory of all processes {max(memory) / 1e6:.0f} MB"
        print(f"{rows:>10,} rows: {wall:.1f} s, {cpu:.1f} CPU s, {peak}")
    print(f"Ten times the rows took {walls[1] / walls[0]:.1f} times as long.")


def main():
    if sys.argv[1:2] == ["script"]:
        webdataset_script(*map(Path, sys.argv[2:]))
        return
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["speed", "scale"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--workloads", default="clips,photos,thumbnails")
    parser.add_argument("--megabytes", type=float, default=2000, help="the most a workload")
    parser.add_argument("--files", type=int, default=50_000, help="the most a workload")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, Python {sys.version.split()[0]}")
    with tempfile.TemporaryDirectory() as scratch:
        # An installed package has its bytecode, even where the environment forbids writing it.
        if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
            os.environ["PYTHONPYCACHEPREFIX"] = f"{scratch}/bytecode"
            modules = "shard_tools.pack.run, shard_tools.pack.cli, shard_tools.pack.tasks"
            code = f"import sys; sys.modules['torch'] = None; import webdataset, {modules}"
            subprocess.run([sys.executable, "-c", code], check=True)
        {"speed": speed, "scale": scale}[options.what](options, Path(scratch))


if __name__ == "__main__":
    main()
