import json

import pytest
from typer.testing import CliRunner

import vstream
from shard_tools.cli import app
from tests.commands.awkward import CAPTION, COLUMN, PATH
from tests.media import make_image, make_video


@pytest.fixture(scope="session")
def command():
    """Runs `vstream ARGUMENTS` in this process, where a traceback fails the test."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """A video with a control and a mask, a long video in HDR, and one image twice."""
    folder = tmp_path_factory.mktemp("awkward")
    members = {
        "mp4": make_video(20, 48, 64),
        "control.mp4": make_video(20, 48, 64, first=100),
        "mask.png": make_image(48, 64, format="PNG"),
    }
    hdr = make_video(
        70, 64, 32, gop=250, options={"x264-params": "scenecut=0"}, tags={"color_trc": 16}
    )
    with vstream.ShardWriter(folder) as writer:
        writer.write(members, text=CAPTION, source_path=PATH, meta={COLUMN: CAPTION})
        writer.write({"mp4": hdr}, text="long", source_path="long.mp4", meta={"score": -2.5})
        writer.write({"jpg": make_image(40, 40)}, source_path=PATH, meta={"score": 7})
        writer.write({"jpg": make_image(40, 40)}, text="again", source_path="copy.jpg")
    return folder
