"""Attention, regions, fine-tuned CNNs, ensembles and sampling, through `Captioner` and commands."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from gridlstm.captioning import Captioner, UserError
from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.regions import Region, RegionSource, RegionSpec
from gridlstm.captioning.data.vocabulary import Vocabulary
from gridlstm.captioning.runs.run import BEST
from gridlstm.captioning.runs.weights import read_tensors, write_tensors
from gridlstm.models import PackedCaptions
from gridlstm.models.config import TextConfig
from gridlstm.models.decoding import NotANumberError
from gridlstm.models.tokens import START
from support.tiny_models import repeats, unpacked
from support.untrained import untrained_run

WITH_REGIONS = "bigrid-full"


@pytest.fixture
def files(data):
    prepared = Data(data)
    return [prepared.path(row) for row in prepared.split("test")]


@pytest.fixture
def evaluated(cli, tmp_path, monkeypatch):
    """The captions that `evaluate` scores."""
    monkeypatch.setattr("gridlstm.captioning.metrics.measure", lambda *_, **__: ({}, []))

    def run(*arguments):
        results = ("--results", tmp_path / "results.json", "--overwrite")
        cli("evaluate", *arguments, *results, "--json").json()
        return [r["caption"] for r in json.loads((tmp_path / "results.json").read_text())]

    return run


def column(result, key):
    return [record[key] for record in result.json()]


def scores(captioner, files):
    return [found.log_probability for found in captioner.describe(files)]


def test_each_word_has_the_attention_that_predicted_it(cli, data, files, tmp_path):
    captioner = Captioner.load(untrained_run(tmp_path, data))
    features = Data(data).features(Data(data).split("test"))
    for at, record in enumerate(cli("caption", tmp_path, *files, "--json").json()):
        state = captioner.model.start(features[at : at + 1])
        before = [START, *captioner.run.vocabulary.encode(record["caption"])][:-1]
        for previous, word in zip(before, record["words"], strict=True):
            _, alpha, state = captioner.model.step_with_attention(state, torch.tensor([[previous]]))
            *cells, beta = alpha.flatten().tolist()
            assert word["grounding"] == pytest.approx(1 - beta, abs=1e-5)
            expected = np.reshape(cells, (4, 4)) / (1 - beta)
            np.testing.assert_allclose(word["attention"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("preset", "keys"), [("spatial", ["word", "attention"]), ("cnn-lstm", ["word"])]
)
def test_a_word_has_only_what_its_model_gives(cli, data, files, tmp_path, preset, keys):
    (words,) = column(
        cli("caption", untrained_run(tmp_path, data, preset), files[0], "--json"), "words"
    )
    assert {tuple(word) for word in words} == {tuple(keys)}
    assert Captioner.load(tmp_path).explain(files[0])[0].words[0].grounding is None


def test_an_ensemble_averages_its_runs_probabilities(cli, evaluated, data, files, tmp_path):
    runs = [untrained_run(tmp_path / p, data, p) for p in ("cnn-lstm", "adaptive", "bigrid")]
    flags = ("--ensemble", runs[1], "--ensemble", runs[2])
    printed = cli("caption", runs[0], *files, *flags, "--json")
    captions, members = column(printed, "caption"), list(map(Captioner.load, runs))
    assert captions == Captioner.load(runs).caption(files) == evaluated(runs[0], *flags)
    assert captions != members[0].caption(files)
    assert "grounding" in column(printed, "words")[0][0]

    ids = [[members[0].run.vocabulary.encode(caption)] for caption in captions]
    packed, features = PackedCaptions.pack(ids), Data(data).features(Data(data).split("test"))
    mean = torch.stack([m.model(features, packed).softmax(1) for m in members]).mean(0)
    steps = unpacked(packed, mean.log().gather(1, packed.targets[:, None]))
    for own, printed_score in zip(steps, column(printed, "log_probability"), strict=True):
        cut_short = [own[:-1].sum().item()] if len(own) == 7 else []  # it may lack its END
        assert pytest.approx(printed_score, abs=1e-3) in [own.sum().item(), *cut_short]


def test_an_ensemble_needs_one_vocabulary(cli, run, data, files, tmp_path):
    other = untrained_run(
        tmp_path, data, vocabulary=Vocabulary.build(["other words"], TextConfig(min_count=1))
    )
    cli("caption", run, *files, "--ensemble", other).assert_refused("different vocabularies")
    with pytest.raises(UserError, match="at least one run"):
        Captioner.load([])


def test_sampling_follows_its_seed(cli, evaluated, run, files):
    def said(*flags):
        return column(cli("caption", run, *files, *flags, "--json"), "caption")

    before = torch.get_rng_state()
    assert said("--sample") == said("--temperature", 1, "--seed", 0) == evaluated(run, "--sample")
    assert said("--sample") != said("--sample", "--seed", -1)
    assert said("--temperature", 0) == said("--beam", 1)
    captioner = Captioner.load(run, temperature=1.0)
    assert captioner.caption(files) == said("--sample") != captioner.caption(files)
    assert torch.equal(torch.get_rng_state(), before)
    cli("caption", run, *files, "--sample", "--beam", 2).assert_refused("replaces beam search")
    cli("caption", run, *files, "--temperature", "nan").assert_refused("temperature")


def test_top_k_and_top_p_imply_sampling(cli, evaluated, run, files):
    def said(*flags):
        return column(cli("caption", run, *files, *flags, "--json"), "caption")

    assert said("--top-k", 1) == said("--top-p", 1e-6) == said("--beam", 1)
    assert said("--top-p", 1) == said("--sample")
    assert evaluated(run, "--top-k", 3, "--top-p", 0.9) == said("--top-k", 3, "--top-p", 0.9)
    settings = Captioner.load(run, top_k=3, seed=5).decoding()
    assert settings.items() >= {"temperature": 1.0, "top_k": 3, "seed": 5}.items()
    assert not settings.keys() & {"top_p", "beam"}
    cli("caption", run, *files, "--top-k", 0).assert_refused("top_k must be at least 1")
    cli("caption", run, *files, "--top-p", 90).assert_refused("top_p must be above 0")
    cli("caption", run, *files, "--top-k", 3, "--beam", 2).assert_refused("replaces beam search")


def test_repeats_can_be_blocked(cli, evaluated, data, files, tmp_path):
    run = untrained_run(tmp_path / "run", data)
    free, blocked = (
        column(cli("caption", run, *files, "--no-repeat-ngram", size, "--json"), "caption")
        for size in (0, 1)
    )
    assert free == Captioner.load(run).caption(files)
    assert any(repeats(caption.split(), 1) for caption in free)
    assert not any(repeats(caption.split(), 1) for caption in blocked)
    assert evaluated(run, "--no-repeat-ngram", 1) == blocked
    cli("caption", run, *files, "--no-repeat-ngram", -1).assert_refused("no_repeat_ngram")


def test_a_length_penalty_lengthens_captions(cli, evaluated, run, files):
    flags = ("--beam", 8, "--length-penalty")
    short, long = (
        column(cli("caption", run, *files, *flags, p, "--json"), "caption") for p in (0, 8)
    )
    assert len(" ".join(long).split()) > len(" ".join(short).split())
    assert evaluated(run, *flags, 8) == long
    cli("caption", run, *files, *flags, -1).assert_refused("length_penalty")


def test_a_caption_that_is_cut_says_so(cli, run, files):
    whole, short = Captioner.load(run).explain(files, 1), Captioner.load(run, max_words=2)
    longer = [len(said.words) > 2 for said in whole]
    assert any(longer)
    assert not any(said.cut for said in whole)
    for found in (short.describe(files, 1), short.explain(files, 1)):
        assert [said.cut for said in found] == longer
    start = ("caption", run, *files, "--beam=1", "--max-words=2")
    assert column(cli(*start, "--json"), "cut") == longer
    marks = [line.split("\t")[2:] for line in cli(*start).out.splitlines()]
    assert marks == [["[cut]"] * cut for cut in longer]


def test_weights_that_give_nan_get_a_clear_error(cli, data, files, tmp_path):
    run = Captioner.load(untrained_run(tmp_path, data)).run
    write_tensors(run, BEST, {k: v * torch.nan for k, v in read_tensors(run, BEST)[0].items()}, [])
    cli("caption", tmp_path, *files).assert_refused("NaN")
    with pytest.raises(NotANumberError):
        Captioner.load(tmp_path).caption(files)


def test_regions_from_a_file(cli, evaluated, run, scenes, files, tmp_path):
    box = {"x": 0, "y": 0, "width": 60, "height": 40}
    listed = [{"id": f.stem, "regions": [box | {"phrase": "red ring"}]} for f in files[:4]]
    regions, data = tmp_path / "regions.json", tmp_path / "data"
    bare = [{"id": stem, "regions": []} for stem in (files[4].stem, "train-0000", "val-0000")]
    regions.write_text(json.dumps(listed + bare))
    sources = ("--captions", scenes, "--images", files[0].parent, "--regions", regions)
    assert cli("prepare", *sources, "--out", data, "--backbone", "pixels").status == 0
    needy = untrained_run(tmp_path / "run", data, WITH_REGIONS)

    printed = cli("caption", needy, *files, "--regions", regions, "--json")
    assert printed.err.count("does not list") == 1
    assert files[5].name in printed.err
    assert column(printed, "caption") == evaluated(needy)
    captioner, prepared = Captioner.load(needy, regions=regions), Data(data)
    rows = prepared.split("test")
    cached = [said.log_probability for said in captioner.explain_rows(prepared, rows)]
    assert column(printed, "log_probability") == pytest.approx(cached, abs=1e-4)
    bare = captioner.decode(prepared.features(rows), regions=[[]] * 6)
    same = [abs(a.log_probability - b) < 1e-4 for a, b in zip(bare, cached, strict=True)]
    assert same == [False] * 4 + [True] * 2
    with Image.open(files[0]) as opened:
        assert scores(captioner, [opened, opened.copy()]) == pytest.approx(
            [cached[0], bare[0].log_probability], abs=1e-4
        )

    cli("caption", needy, *files).assert_refused("needs regions", "--regions")
    cli("evaluate", needy, "--data", Captioner.load(run).run.data_folder).assert_refused(
        "no regions"
    )
    with pytest.raises(UserError, match="needs regions"):
        captioner.decode(prepared.features(rows))
    assert "ignored" in cli("caption", run, *files, "--regions", regions).err


def test_the_runs_own_detector_is_the_default(data, files, tmp_path, monkeypatch):
    loaded, found = [], [Region("red ring", (0.0, 0.0, 0.5, 0.5), 0.9)]

    class Detector(RegionSource):
        def __init__(self, spec, threshold, device, size):
            loaded.append((spec.name, threshold, size))

        def find(self, image, file):
            return found

    monkeypatch.setattr("gridlstm.captioning.data.regions.Detector", Detector)
    run = untrained_run(
        tmp_path, data, WITH_REGIONS, region_spec=RegionSpec("detect", "own", 0.6, 160)
    )
    captioner = Captioner.load([run, run])
    expected = captioner.decode(Data(data).features(Data(data).split("test")), regions=[found] * 6)
    assert loaded == []
    assert scores(captioner, files) == pytest.approx(
        [e.log_probability for e in expected], abs=1e-4
    )
    assert loaded == [("own", 0.6, 160)]


def test_a_finetuned_cnn_replaces_the_cache(cli, evaluated, data, scenes, tmp_path, monkeypatch):
    create = timm.create_model

    def seeded(name, pretrained):
        torch.manual_seed(1)
        return create(name)

    monkeypatch.setattr(timm, "create_model", seeded)
    images, cache = (
        shutil.copytree(scenes.parent / "images", tmp_path / "images"),
        tmp_path / "data",
    )
    sources = ("--captions", scenes, "--images", images, "--limit", 12, "--size", 64)
    assert cli("prepare", *sources, "--out", cache, "--backbone", "test_resnet").status == 0
    prepared = Data(cache)
    rows, live = prepared.split("train"), Backbone(prepared.backbone, torch.device("cpu"))
    for weight in live.module.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    vocabulary = Captioner.load(untrained_run(tmp_path / "pixels", data)).run.vocabulary
    frozen = untrained_run(tmp_path / "frozen", cache, vocabulary=vocabulary)
    tuned = untrained_run(
        tmp_path / "tuned", cache, tuned=live.module.state_dict(), vocabulary=vocabulary
    )

    plain, files = Captioner.load(frozen), [prepared.path(row) for row in rows]
    expected = [said.caption for said in plain.decode(live([prepared.pixels(r) for r in rows]))]
    assert expected != plain.decode_rows(prepared, rows)
    assert expected == plain.decode_rows(prepared, rows, backbone=live)
    assert expected == column(cli("caption", tuned, *files, "--json"), "caption")
    assert expected == evaluated(tuned, "--split", "train")

    mixed = Captioner.load([frozen, tuned, tmp_path / "pixels"])
    from_rows = [said.log_probability for said in mixed.explain_rows(prepared, rows)]
    assert from_rows == pytest.approx(scores(mixed, files), abs=1e-2)
    assert scores(Captioner.load([frozen, tuned]), files) != pytest.approx(scores(plain, files))

    moved = images.rename(tmp_path / "moved")
    cli("evaluate", tuned).assert_refused("photographs are needed", "--images")
    assert expected == evaluated(tuned, "--split", "train", "--images", moved)
