"""Turns a row into a sample: reads, probes and converts its files, or finds why it cannot."""

import json
import zlib
from dataclasses import dataclass, field
from typing import Any

from shard_tools.pack import arrays
from shard_tools.pack.options import Packing
from shard_tools.pack.rows import PICKLE_EXTENSIONS, TEXT_COLUMNS, File, Row
from shard_tools.pack.text import decode_text
from vstream.decode.interface import MediaInfo
from vstream.decode.members import gunzip
from vstream.decode.probe import check, probe
from vstream.errors import SampleError
from vstream.foreign.rules import MEDIA_EXTENSIONS
from vstream.format.members import CAPTION, COLUMNS, TENSOR_EXTENSIONS
from vstream.write.columns import to_json, utf8
from vstream.write.sample import TENSORS, Facts, check_member, describe

_ARRAY_EXTENSIONS = TENSOR_EXTENSIONS | PICKLE_EXTENSIONS


@dataclass
class Sample:
    """A sample's members in shard order, as its files are added."""

    packing: Packing
    text: str | None
    columns: dict[str, Any]
    members: dict[str, bytes] = field(default_factory=dict)
    originals: dict[str, File] = field(default_factory=dict)  # members that are a file unchanged
    main: str = ""
    media: MediaInfo | None = None
    facts: Facts = field(default_factory=Facts)
    remarks: set[str] = field(default_factory=set)
    psnr: float | None = None


def examine(row: Row, packing: Packing) -> Sample:
    """Raise `SampleError` if the row cannot be packed."""
    if row.problem:
        raise SampleError(row.problem)
    sample = Sample(packing, row.text, row.columns or {})
    for position, file in enumerate(row.files):
        is_main = row.has_main and position == 0
        try:
            _add_file(sample, file, is_main)
        except SampleError as error:
            if is_main:
                raise
            raise SampleError(f"its {file.member} ({file.path}): {error}") from error
    if packing.transcode is not None and sample.media:
        _transcode(sample, packing.transcode)
    if sample.text is None:
        found = (sample.columns.get(name) for name in TEXT_COLUMNS)
        sample.text = next((text for text in found if isinstance(text, str)), "")
    own = {CAPTION: utf8(sample.text), COLUMNS: to_json(sample.columns)}
    first = {sample.main: sample.members[sample.main]} if sample.main else {}
    sample.members = first | own | sample.members
    for name, data in sample.members.items():
        check_member(name, len(data))
    sample.facts = describe(sample.members, sample.main, sample.media, "vae_latent")
    _remark(sample)
    return sample


def _add_file(sample: Sample, file: File, is_main: bool) -> None:
    try:
        stored = file.read()
    except OSError as error:
        raise SampleError(f"cannot read {file.path}: {error.strerror}") from error
    if stored is None:
        raise SampleError("the file changed while it was being packed")
    name, data = file.member, stored
    if name.endswith(".gz"):
        name, data = name.removesuffix(".gz"), _gunzip(stored)
    extension = name.rpartition(".")[2]
    if name == CAPTION and not is_main:
        sample.text = decode_text(data, sample.packing.encoding)
        return
    if name == COLUMNS and not is_main:
        sample.columns = _columns(data, sample.packing.encoding) | sample.columns
        return
    if extension in _ARRAY_EXTENSIONS or (is_main and arrays.holds_arrays(data)):
        name, data = _convert_arrays(sample, name, data, is_main)
    elif is_main or extension in MEDIA_EXTENSIONS:
        name = _probe_media(sample, name, data, is_main)
    if name in sample.members:
        raise SampleError(f"two of its files would both be stored as {name!r}")
    sample.members[name] = data
    if data is stored:
        sample.originals[name] = file
    if is_main:
        sample.main = name


def _probe_media(sample: Sample, name: str, data: bytes, is_main: bool) -> str:
    media = probe(data)
    if sample.packing.check:
        check(data)
    if is_main:
        sample.media = media
        return media.extension
    if sample.media and media.type == "video" and media.frames < sample.media.frames:
        sample.remarks.add("short extra")
    stem = name.rpartition(".")[0]
    if stem:
        return f"{stem}.{media.extension}"
    # A bare `png` beside the main image appears under "png", as it does in webdataset.
    return name if name not in sample.members else f"{name}.{media.extension}"


def _convert_arrays(sample: Sample, name: str, data: bytes, is_main: bool) -> tuple[str, bytes]:
    stem, _, extension = name.rpartition(".")
    if is_main:
        converted = arrays.convert(data, stem or "latent")
        if converted.extension != TENSORS:
            raise SampleError("the file holds no tensor")
        sample.columns = converted.values | sample.columns
        return TENSORS, converted.data
    if not stem:
        # In NeMo's layout, the pickle beside a latent is its text embedding.
        beside_latent = extension in PICKLE_EXTENSIONS and sample.main == TENSORS
        stem = "t5" if beside_latent else extension
    converted = arrays.convert(data, stem.partition(".")[0])
    sample.columns = {f"{stem}.{k}": v for k, v in converted.values.items()} | sample.columns
    is_bare = stem == converted.extension and stem not in sample.members
    return stem if is_bare else f"{stem}.{converted.extension}", converted.data


def _gunzip(data: bytes) -> bytes:
    try:
        return gunzip(data)
    except (OSError, EOFError, zlib.error) as error:
        raise SampleError(f"the gzip data is damaged ({error})") from error


def _columns(data: bytes, encoding: str) -> dict[str, Any]:
    try:
        value = json.loads(decode_text(data, encoding) or "{}")
    except (ValueError, RecursionError) as error:
        raise SampleError(f"not valid JSON ({error})") from error
    return value if isinstance(value, dict) else {COLUMNS: value}


def _transcode(sample: Sample, settings: dict[str, Any]) -> None:
    from shard_tools.transcode import Settings, transcode_sample

    result = transcode_sample(dict(sample.members), sample.main, Settings(**settings))
    sample.originals = {
        name: file
        for name, file in sample.originals.items()
        if result.members.get(name) == sample.members[name]
    }
    sample.members, sample.main, sample.psnr = dict(result.members), result.main, result.psnr
    before, sample.media = sample.media, probe(sample.members[sample.main])
    by_frame = sample.members.keys() & {f"{name}.{COLUMNS}" for name in arrays.ANNOTATIONS}
    if by_frame and before and before.frames != sample.media.frames:
        raise SampleError(f"--fps would put {min(by_frame)} out of step with the frames")


def _remark(sample: Sample) -> None:
    if not sample.text and "class_name" not in sample.columns:
        sample.remarks.add("no caption")
    if sample.facts.hdr:
        sample.remarks.add("hdr")
    stated = str(sample.columns.get("type", "")).lower()
    if sample.media and stated in ("image", "video") and stated != sample.media.type:
        sample.remarks.add("other type")
