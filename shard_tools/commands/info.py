"""`vstream info`: a survey of a dataset, for the terminal or as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from shard_tools.commands.survey import SPARSE_KEYFRAMES, Survey
from shard_tools.commands.tables import show_json, show_table
from shard_tools.terminal import count, printable, say
from vstream.base.units import format_size
from vstream.format.schema import DATA_TYPES
from vstream.index.catalog import Catalog, Part
from vstream.index.sources import open_indexes
from vstream.storage.store import Store
from vstream.storage.urls import display

_MEMBERS_SHOWN = 20
_WARNINGS = {
    "hdr": "{} in HDR, which will look washed out. Pack with --transcode to tone-map them, or "
    "leave them out with .filter(~pc.field('hdr')).",
    "sparse_keyframes": f"{{}} with more than {SPARSE_KEYFRAMES} frames a keyframe, so a short "
    "clip costs a long decode. Pack with --transcode.",
    "no_caption": "{} with no caption. Put .txt files beside the media, or pack with "
    "--text-column.",
    "duplicates": "{} with the same bytes as another sample's main file. If that is not meant, "
    "remove them from the source and pack again.",
}


def run(dataset: str, storage_options: Mapping[str, Any], as_json: bool) -> None:
    indexes = open_indexes(dataset, Store(options=storage_options))
    report = describe(Catalog(tuple(map(Part, indexes))))
    if as_json:
        show_json(report)
    else:
        _show(display(dataset), report)


def describe(catalog: Catalog) -> dict[str, Any]:
    survey, manifests = Survey(catalog), [part.index.manifest for part in catalog.parts]
    if all("classes" in manifest.info for manifest in manifests):
        survey.findings.pop("no_caption", None)
    shards = [shard for manifest in manifests for shard in manifest.shards]
    return {
        "samples": survey.samples.total(),
        "shards": len(shards),
        "bytes": sum(shard.size for shard in shards),
        "types": {name: _of_type(survey, name) for name in DATA_TYPES if name in survey.samples},
        "members": {
            name: {"samples": survey.members[name], "bytes": size}
            for name, size in survey.member_sizes.most_common()
        },
        "columns": {
            name: {
                "type": column.type,
                "missing": survey.samples.total() - column.values,
                "min": column.least,
                "max": column.most,
            }
            for name, column in survey.columns.items()
        },
        "info": manifests[0].info,
        "warnings": {
            name: {"samples": finding.samples, "examples": finding.examples}
            for name in _WARNINGS
            if (finding := survey.findings[name]).samples
        },
    }


def _of_type(survey: Survey, data_type: str) -> dict[str, Any]:
    return {
        "samples": survey.samples[data_type],
        "bytes": survey.sizes[data_type],
        "codecs": dict(survey.codecs[data_type].most_common()),
        "spread": {
            measure: spread.summary()
            for (owner, measure), spread in survey.spreads.items()
            if owner == data_type and spread
        },
    }


def _show(name: str, report: dict[str, Any]) -> None:
    held = f"{count(report['samples'], 'sample')} in {count(report['shards'], 'shard')}"
    say(f"{name}: {held}, {format_size(report['bytes'])}", "bold")
    say("")
    types, members = report["types"].items(), list(report["members"].items())
    show_table(
        ("Type", "Codecs", "Samples", "Size"),
        (
            (kind, _listed(facts["codecs"]), facts["samples"], format_size(facts["bytes"]))
            for kind, facts in types
        ),
        text_columns=2,
    )
    show_table(
        ("Spread", "Least", "5%", "Median", "95%", "Most"),
        (
            (f"{kind} {measure}", *map(format_size if measure == "bytes" else _figure, at.values()))
            for kind, facts in types
            for measure, at in facts["spread"].items()
        ),
    )
    show_table(
        ("Member", "Samples", "Size"),
        ((member, m["samples"], format_size(m["bytes"])) for member, m in members[:_MEMBERS_SHOWN]),
    )
    if len(members) > _MEMBERS_SHOWN:
        say(f"These are the largest of {len(members):,} members; --json lists them all.")
    show_table(
        ("Column", "Type", "Missing", "Least", "Most"),
        (
            (column, c["type"], c["missing"], _figure(c["min"]), _figure(c["max"]))
            for column, c in report["columns"].items()
        ),
        text_columns=2,
    )
    for note in ("classes", "transcode"):
        if note in report["info"]:
            say(f"{note}: {printable(json.dumps(report['info'][note], ensure_ascii=False), 200)}")
    for flaw, found in report["warnings"].items():
        say(_WARNINGS[flaw].format(count(found["samples"], "sample")), "yellow")
        say(f"  Such as: {', '.join(printable(example, 80) for example in found['examples'])}")
    if not report["warnings"]:
        say("No HDR, sparse keyframes, missing captions or duplicates.", "green")


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({number:,})" for name, number in counts.items())


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
