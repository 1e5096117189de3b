import json
import logging
import os
from typing import NamedTuple

import pytest

from gridlstm.captioning.cli import main
from gridlstm.captioning.cli.scenes import write_scenes
from gridlstm.captioning.data.readers.listing import ReadOptions
from support.listings import read_captions
from support.mock_hub import mock_hub, point_at
from support.scores import skip_java
from support.training import generated_data

TINY = {
    "input_size": 16,
    "grid_hidden_size": 8,
    "decoder_size": 16,
    "min_count": 1,
    "warmup_steps": 0,
    "min_updates": 0,
    "precision": "float32",
}


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, *words):
        """A user's mistake: status 2, and one last line that names the cause."""
        assert (self.status, self.out) == (2, ""), self.err
        assert self.err.count("gridlstm: error: ") == 1, self.err
        for word in ("gridlstm: error: ", *words):
            assert str(word) in self.err.splitlines()[-1], self.err


def status_of(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([os.fspath(a) if isinstance(a, os.PathLike) else str(a) for a in arguments])
    return stopped.value.code


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        return Result(status_of(*arguments), *capsys.readouterr())

    return run


@pytest.fixture
def no_java(monkeypatch):
    skip_java(monkeypatch)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock of the hub with no models, and an empty cache."""
    with mock_hub(tmp_path / "hub") as server:
        point_at(server, tmp_path / "hub", monkeypatch)
        yield server


@pytest.fixture
def read(tmp_path):
    """Saves a caption file, and gives its images."""

    def read(content, name="captions.dat", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_captions(tmp_path / name, ReadOptions(**options))

    return read


@pytest.fixture
def messages(caplog):
    """Gives what was logged outside the command line, since it was last called."""
    caplog.set_level(logging.INFO, "gridlstm.captioning")

    def read():
        text = "\n".join(caplog.messages)
        caplog.clear()
        return text

    return read


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The caption file of 40 + 6 + 6 drawn scenes, whose pictures are in images/ beside it."""
    return write_scenes(tmp_path_factory.mktemp("scenes"), (40, 6, 6))


@pytest.fixture(scope="session")
def data(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared") / "data"
    sources = ("--captions", scenes, "--images", scenes.parent / "images")
    assert status_of("prepare", *sources, "--out", folder, "--backbone", "pixels") == 0
    return folder


@pytest.fixture(scope="session")
def train(data, tmp_path_factory):
    """The start of a command that trains a tiny model."""
    config = tmp_path_factory.mktemp("config") / "tiny.json"
    config.write_text(json.dumps(TINY | {"learning_rate": 0.02}))
    return ("train", "--data", data, "--config", config, "--device", "cpu")


@pytest.fixture(scope="session")
def run(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    assert status_of(*train, "--model", "bigrid", "--out", folder, "--epochs", 8) == 0
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Three steps an epoch, at four images each."""
    return generated_data(tmp_path_factory.mktemp("generated") / "data")
