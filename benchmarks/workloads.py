"""The work that every contender of throughput.py does, and the files that it does it on."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

VIDEO_PEERS = ("usual", "wds+decord", "wds+torchcodec", "energon")
LATENT_PEERS = ("safetensors", "plain read", "read+verify")


@dataclass(frozen=True)
class Workload:
    title: str
    corpus: str
    contenders: tuple
    batch: int
    copies: int  # of the corpus, for each worker
    shape: tuple = (0, 0)
    frames: int = 1
    stride: int = 1
    cold: bool = False  # the files leave the page cache before each timed epoch

    def indices(self, frames):
        """The central window, which costs what a random one does on average."""
        first = (frames - 1 - (self.frames - 1) * self.stride) // 2
        return [first + n * self.stride for n in range(self.frames)]


SHORT = {"batch": 2, "shape": (256, 256), "frames": 16, "stride": 4}
WORKLOADS = {
    "short": Workload(
        "Video, 16 frames, stride 4, 256x256", "clips", (*VIDEO_PEERS, "floor"), copies=2, **SHORT
    ),
    "long": Workload(
        "Video, 81 frames, 480x832", "clips", (*VIDEO_PEERS, "floor"), 1, 1, (480, 832), 81
    ),
    "prepared": Workload(
        "Prepared video, 16 frames, stride 4, 256x256", "prepared", VIDEO_PEERS, copies=16, **SHORT
    ),
    "photos": Workload(
        "JPEG photos to 256x256", "photos", ("wds+pillow", "energon"), 32, 48, (256, 256)
    ),
    "small": Workload("10 KB samples, no decoding", "small", ("wds", "wds, no workers"), 256, 4),
    "latents": Workload("Latents of 4 MB", "latents", LATENT_PEERS, 4, 8),
    "cold-latents": Workload(
        "Latents of 4 MB, from the disk", "latents", LATENT_PEERS, 4, 8, cold=True
    ),
}


@dataclass(frozen=True)
class Files:
    """The same samples twice: as loose files, and in equal shards, so no worker ends early."""

    shards: Path
    loose: list  # of (key, path, facts)

    @property
    def tars(self):
        return sorted(map(str, self.shards.glob("*.tar")))

    def evict(self):
        for path in [*self.tars, *(path for _, path, _ in self.loose)]:
            with Path(path).open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def lay_out(workload, data, scratch, workers, scale):
    import vstream

    corpus = _corpus(workload, data, scratch)
    folder, loose = scratch / "shards", []
    for rank in range(workers):
        with vstream.ShardWriter(folder, rank=rank, world_size=workers, shard_size="99GB") as out:
            for copy in range(max(1, round(workload.copies * scale))):
                for number, (path, facts) in enumerate(corpus):
                    key = f"{rank}-{copy}-{number}"
                    if workload.corpus == "latents":  # a file each, as the shards hold a copy each
                        data, path = path.read_bytes(), scratch / f"{key}{path.suffix}"
                        path.write_bytes(data)
                    out.write({path.suffix[1:]: path.read_bytes()}, key=key, meta=facts)
                    loose.append((key, path, facts))
    return Files(folder, loose)


def _corpus(workload, data, scratch):
    from safetensors.numpy import save

    from vstream.decode.probe import probe

    random = np.random.default_rng(0)
    if workload.corpus == "small":
        (scratch / "sample.bin").write_bytes(random.bytes(10_000))
        return [(scratch / "sample.bin", {})] * 5000
    if workload.corpus == "latents":
        latent = random.standard_normal((16, 21, 60, 104), np.float32).astype(np.float16)
        (scratch / "sample.safetensors").write_bytes(save({"latent": latent}))
        return [(scratch / "sample.safetensors", {})] * 32
    if workload.corpus == "photos":
        paths = sorted(data.glob("photos/*.jpg"))
    else:
        paths = sorted(data.glob("clips/*.mp4"))
    if workload.corpus == "prepared":
        paths = _prepare(paths, min(workload.shape), scratch)
    needed = (workload.frames - 1) * workload.stride + 1
    infos = [(path, probe(path.read_bytes())) for path in paths]
    corpus = [
        (path, {"frames": info.frames, "height": info.height, "width": info.width})
        for path, info in infos
        if info.frames >= needed
    ]
    if not corpus:
        raise SystemExit(f"{data} has no clips/*.mp4 or photos/*.jpg that suit: {workload.title}")
    return corpus


def _prepare(paths, short_side, scratch):
    import vstream

    listing, packed = scratch / "clips.json", scratch / "prepared"
    listing.write_text(json.dumps([{"file_path": str(p.resolve()), "text": ""} for p in paths]))
    command = [sys.executable, "-m", "shard_tools", "pack", listing, packed, "--strict"]
    subprocess.run([*command, "--transcode", f"--short-side={short_side}"], check=True)
    samples = sorted(vstream.Dataset(packed), key=lambda sample: sample["__key__"])
    found = [scratch / f"{sample['__key__']}.mp4" for sample in samples]
    for path, sample in zip(found, samples, strict=True):
        path.write_bytes(sample["mp4"])
    return found


def draw_corpus(folder):
    """Stand-ins for real files: drifting texture, as H.264 with B-frames and as JPEG."""
    import av
    from PIL import Image

    def texture(seed, height, width):
        random, total = np.random.default_rng(seed), 0
        for cells, weight in ((6, 0.6), (60, 0.3), (400, 0.1)):
            coarse = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
            total += weight * np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
        return total.astype(np.uint8)

    for kind in ("clips", "photos"):
        (folder / kind).mkdir(parents=True)
    for seed in range(4):
        Image.fromarray(texture(seed, 1500, 2000)).save(folder / f"photos/{seed}.jpg", quality=90)
        wide = texture(seed, 720, 1280 + 200)
        with av.open(str(folder / f"clips/{seed}.mp4"), "w") as container:
            stream = container.add_stream("libx264", 24, {"preset": "veryfast"})
            stream.height, stream.width, stream.pix_fmt = 720, 1280, "yuv420p"
            for shift in range(0, 200, 2):
                picture = np.ascontiguousarray(wide[:, shift : shift + 1280])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            container.mux(stream.encode(None))
    return folder
