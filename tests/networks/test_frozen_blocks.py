"""Training the last blocks, and the cache of what comes before them."""

import hashlib
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from tqdm import tqdm

import domainbed_ext
from domainbed_ext import algorithms
from domainbed_ext.api.cache import cache
from domainbed_ext.datasets.loader import feature_store
from domainbed_ext.networks import Featurizer, frozen
from domainbed_ext.networks.backbones import build
from domainbed_ext.training.speed import feature_cache
from domainbed_ext.utils.cache_dir import features_dir
from tests.support import hub_models, layouts
from tests.support.helpers import (
    METHODS,
    TINY,
    assert_same_weights,
    command,
    interrupted_after,
    launch,
    main_tables,
    make_algorithm,
    minibatches,
    open_run,
    records,
    short_cycle,
    sweep_flags,
    train,
    untimed,
    weights,
    write_picture,
)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DOMAINBED_EXT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def last_block(hub_model):
    return {"backbone": hub_model("dinov2"), "train_last_blocks": 1, "precision": "fp32"}


@pytest.fixture
def computed(monkeypatch):
    """Returns a function that counts the images that went through frozen blocks since its last call."""
    real, counts = feature_cache._FrozenBlocksRunner.__call__, []

    def counting(runner, pixels, draws):
        counts.append(len(pixels))
        return real(runner, pixels, draws)

    monkeypatch.setattr(feature_cache._FrozenBlocksRunner, "__call__", counting)

    def take():
        total, counts[:] = sum(counts), []
        return total

    return take


def backbone(name, hub_model, folder, side):
    if name in hub_models.FAMILIES:
        return {"backbone": hub_model(name), "image_size": side}
    network = Featurizer((3, side, side), {"backbone": name, "weights": "random"}).network
    torch.save(network.state_dict(), folder / "weights.pth")
    return {"backbone": name, "weights": str(folder / "weights.pth"), "image_size": side}


def losses(folder):
    return [record["loss"] for record in records(folder)]


@pytest.mark.parametrize(
    ("algorithm", "name", "side", "extra"),
    [
        ("ERM", "dinov2", 16, {"train_last_blocks": 0}),
        ("CORAL", "clip", 16, {"train_last_blocks": 2}),
        ("CMCL", "siglip", 16, {}),
        ("VAUE", "dinov2", 16, {"visual_alignment": True}),
        ("VAUE", "vit", 16, {"lora_rank": 2, "visual_alignment": True}),
        ("SWAD", "resnet", 32, {"freeze_bn": False, "swad_n_start": 1}),
        ("VAUE", "test_resnet", 64, {"train_last_blocks": 3}),
        ("ERM", "test_resnet", 32, {"lora_rank": 2, "freeze_bn": False, "averaging": "sma", "sma_start": 1}),
        ("CMCL", "test_vit", 32, {}),
        ("ERM", "test_efficientnet", 32, {"train_last_blocks": 2}),
        ("ERM", "test_convnext", 32, {"activation_checkpointing": True}),
        ("MixStyle", "convnet", 32, {"train_last_blocks": 2}),
    ],
)
def test_cached_and_uncached_runs_agree_and_frozen_weights_stay(
    algorithm, name, side, extra, data, hub_model, tmp_path
):
    hparams = backbone(name, hub_model, tmp_path, side) | short_cycle(algorithm) | {"train_last_blocks": 1} | extra
    hparams |= {"precision": "fp32", "lr": 1e-3, "weight_decay": 0.1}
    for cached in (True, False):
        assert train(data, tmp_path / str(cached), algorithm=algorithm, hparams=hparams | {"cache_prefix": cached}) == 0
        assert records(tmp_path / str(cached))[0]["run"]["cached_prefix"] is cached
    assert losses(tmp_path / "True") == pytest.approx(losses(tmp_path / "False"), rel=1e-3)

    new = make_algorithm(algorithm, side, domains=2, classes=3, **hparams)
    start, fixed, end = new.state_dict(), frozen.state_names(new), weights(tmp_path / "True")
    for saved in (end, weights(tmp_path / "True", "model_best.pkl")):
        assert saved.keys() == start.keys() and all(torch.equal(start[key], saved[key]) for key in fixed)
    moved = [key for key in end if key.startswith("featurizer") and not torch.equal(start[key], end[key])]
    assert len(fixed) > 4 and bool(moved) == bool(hparams["train_last_blocks"])
    assert not extra.get("lora_rank") or all("lora" in key for key in moved)


def test_what_trains_is_the_last_blocks_and_what_follows_them(hub_model):
    def trained(**hparams):
        network = Featurizer((3, 32, 32), hparams).network
        names = [name.split(".") for name, parameter in network.named_parameters() if parameter.requires_grad]
        return sorted({".".join(steps[: 2 if steps[0] == "blocks" else 1]) for steps in names})

    assert trained(backbone="test_resnet", weights="random", train_last_blocks=2) == ["layer3", "layer4"]
    assert trained(backbone=hub_model("siglip"), train_last_blocks=1) == ["blocks.2", "norm", "pool"]
    assert trained(backbone=hub_model("clip"), train_last_blocks=3) == ["blocks.0", "blocks.1", "blocks.2", "norm"]
    assert trained(backbone=hub_model("siglip"), lora_rank=1) == ["blocks.0", "blocks.1", "blocks.2"]
    assert trained(backbone=hub_model("vit"), train_last_blocks=0) == []


def test_frozen_weights_are_neither_copied_nor_checkpointed_and_the_run_resumes(data, last_block, tmp_path, said):
    model = make_algorithm("SWAD", **last_block)
    model.update(minibatches(0))
    for copy in (model.average.model, model.average.segment):
        assert list(map(id, frozen.tensors(copy))) == list(map(id, frozen.tensors(model.network))) != []
    flags = {"algorithm": "VAUE", "steps": 9, "hparams": last_block | {"cached_views": 2, "lora_rank": 2}}
    assert train(data, tmp_path / "whole", **flags) == 0
    with interrupted_after(6):
        assert train(data, tmp_path / "cut", **flags) == 1
    states = [torch.load(tmp_path / "cut/resume.pkl", weights_only=True)["algorithm"]["model"]]
    states += [weights(tmp_path / "cut", path.name) for path in (tmp_path / "cut").glob("candidate*")]
    assert len(states) > 1 and not any("embeddings" in key or "base_layer" in key for s in states for key in s)
    assert train(data, tmp_path / "cut", **flags) == 0 and "Resuming" in said()
    assert untimed(tmp_path / "cut") == untimed(tmp_path / "whole")
    for file in ("model.pkl", "model_best.pkl"):
        assert_same_weights(weights(tmp_path / "cut", file), weights(tmp_path / "whole", file))


def test_a_sweep_computes_each_image_once_and_its_table_says_how_it_trained(data, last_block, computed, tmp_path, said):
    assert launch(data, tmp_path / "sweep", algorithms=METHODS, hparams=TINY | last_block) == 0
    assert computed() == 45
    notes = main_tables(tmp_path / "sweep")[0].notes_text
    assert "Trained: the last block, with cached features and no augmentation." in notes and "off for VAUE" in notes
    for extra, count, words in (
        ({"cached_views": 2}, 60, "cached features and 2 cached views of each image"),
        ({"data_augmentation": True}, 0, "no cache and fresh augmentation"),
        ({"lora_rank": 2}, 0, "adapters of rank 2 on the last block, with cached features"),
    ):
        assert launch(data, tmp_path / words, test_envs=0, hparams=TINY | last_block | extra) == 0
        assert computed() == count and words in main_tables(tmp_path / words)[0].notes_text
    assert command("cache", "show") == 0 and "2 frozen blocks, 16 px, fp32" in said()
    assert command("cache", "clear") == 0 and not cache().features


def served(parts, env=1):
    return torch.cat([x for x, _ in parts.data.evaluation_batches(env, np.arange(parts.data.counts[env]), 8)])


def assert_serves_the_frozen_blocks_output(data, **hparams):
    parts, plain = (open_run(data, "ERM", **hparams, cache_prefix=cached) for cached in (True, False))
    featurizer = plain.algorithm.featurizer.eval()
    torch.testing.assert_close(served(parts), featurizer.cut.frozen_output(featurizer.network, served(plain)))


def test_nothing_that_changed_is_served_from_the_cache(data, last_block, computed, tmp_path):
    root, tower = shutil.copytree(data, tmp_path / "data"), hub_models.save("dinov2", tmp_path / "tower")
    hparams = last_block | {"backbone": f"hf:{tower}"}
    changes = [
        (lambda: None, 45),
        (lambda: None, 0),
        (lambda: write_picture(root / "photo/cat/0.png", "another"), 1),
        (lambda: write_picture(root / "photo/cat/00.png", "one more"), 1),
        (lambda: hub_models.save("dinov2", tower, seed=1), 46),
        (lambda: hparams.update(train_last_blocks=2), 46),
        (lambda: hparams.update(image_size=18), 46),
        (lambda: hparams.update(pixel_mean=[0.1, 0.1, 0.1]), 46),
        (lambda: hparams.update(pixel_range={"photo": [0, 4095]}), 16),
        (lambda: hparams.update(pages=[1]), 46),
        (lambda: hparams.update(alpha_band="ignore"), 46),
    ]
    for change, count in changes:
        change()
        assert_serves_the_frozen_blocks_output(root, **hparams)
        assert computed() == count
    half = served(open_run(root, "ERM", **hparams | {"precision": "bf16"}))
    assert computed() == 46
    torch.testing.assert_close(half, served(open_run(root, "ERM", **hparams)), rtol=0.1, atol=0.1)


def test_a_cpu_and_a_gpu_keep_their_own_features(data, last_block, computed, gpu):
    for device, count in (("cpu", 45), ("cuda", 45), ("cpu", 0), ("cuda", 0)):
        open_run(data, "ERM", device, **last_block | {"precision": "fp32"})
        assert computed() == count


def test_views_are_kept_apart_by_their_augmentation_and_domainbeds_keep_their_keys(data, last_block, computed):
    for settings, count in (({}, 75), ({}, 0), ({"aug_flip": True}, 30), ({"aug_preset": "domainbed"}, 30)):
        views = open_run(data, "ERM", **last_block, cached_views=1, **settings).data.needed_views([1])[3 + 1]
        assert computed() == count
    for view in (0, 1):
        salt = int.from_bytes(hashlib.sha256(f"{view} 16".encode()).digest()[:8], "little")
        assert np.array_equal(views.keys(view), views.digests ^ np.uint64(salt))


def test_scores_and_features_do_not_depend_on_what_the_cache_held(data, last_block, tmp_path):
    hparams = last_block | {"train_last_blocks": 0}
    whole = served(open_run(data, "ERM", **hparams), env=2)
    (keys,) = features_dir().glob("*/keys")
    keys.write_bytes(keys.read_bytes()[:-1])
    assert torch.equal(served(open_run(data, "ERM", **hparams), env=2), whole)

    assert train(data, tmp_path / "run", hparams=last_block | {"precision": "bf16"}) == 0
    for name in ("warm", "cold"):
        assert command("evaluate", model=tmp_path / "run", output=tmp_path / f"{name}.json") == 0
        assert command("cache", "clear") == 0
    assert (tmp_path / "warm.json").read_text() == (tmp_path / "cold.json").read_text()


def test_a_view_has_the_features_of_an_augmented_image_and_keeps_its_label(data, last_block):
    parts, plain = open_run(data, "ERM", **last_block, cached_views=2), open_run(data, "ERM", **last_block)
    pixels = open_run(data, "ERM", **last_block, data_augmentation=True).data
    wanted, every = parts.data.needed_views([1])[3 + 1], np.arange(15)
    images = torch.from_numpy(wanted.pixels.read(every))
    x = torch.cat([pixels.prepare(images, torch.from_numpy(wanted.draws(view, every))) for view in (1, 2)])
    views = parts.algorithm.featurizer.cut.frozen_output(parts.algorithm.featurizer.network, x).flatten(1)
    batches = list(parts.data.training_batches([1], 0, range(60)))
    drawn = torch.cat([parts.data.prepare(batch.inputs, batch.draws) for batch in batches]).flatten(1)
    distance, place = (drawn[:, None] - views).abs().amax(2).min(1)
    assert distance.max() < 1e-4 and set(place.tolist()) == {p + v for p in parts.data.splits[1].inner for v in (0, 15)}
    assert torch.equal(torch.cat([batch.labels for batch in batches]), place % 15 // 5)
    assert torch.equal(served(parts), served(plain))


def test_a_cache_cut_off_anywhere_is_completed(data, last_block, computed):
    whole, random = served(open_run(data, "ERM", **last_block)), np.random.default_rng(0)
    computed()
    for name in ("rows", "keys") * 3:
        (path,) = features_dir().glob(f"*/{name}")
        size = path.stat().st_size
        kept = random.integers(size)
        path.write_bytes(path.read_bytes()[:kept])
        torch.testing.assert_close(served(open_run(data, "ERM", **last_block)), whole)
        assert computed() == 45 - kept // (size // 45)


def test_jobs_that_start_together_share_the_work(data, last_block, computed, monkeypatch):
    monkeypatch.setattr(feature_store, "_CHUNK_LENGTH", 4)
    parts = open_run(data, "ERM", **last_block, cache_prefix=False)
    wanted = parts.data.needed_views([1, 2])
    described = [feature_cache._frozen_blocks(parts.algorithm, parts.data, "dinov2", "fp32") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda blocks: feature_store.FeatureStore(blocks).fill(wanted), described))
    assert_serves_the_frozen_blocks_output(data, **last_block)
    assert computed() == 45


def test_the_progress_bar_counts_what_other_jobs_have_cached(data, last_block, monkeypatch):
    parts = open_run(data, "ERM", **last_block, cache_prefix=False)
    ours, theirs = parts.data.needed_views([1, 2])[:2]
    blocks = replace(feature_cache._frozen_blocks(parts.algorithm, parts.data, "dinov2", "fp32"), batch_size=15)
    bars, shown = [], []

    def progress(*_, total):
        bars.append(tqdm(total=total, file=io.StringIO()))
        return bars[-1]

    def compute_beside_another_job(pixels, draws):
        shown.append(bars[0].n)
        feature_store.FeatureStore(blocks).time_one_batch(theirs)  # adds one batch, which is all 15
        return blocks.compute(pixels, draws)

    monkeypatch.setattr(feature_store, "progress", progress)
    feature_store.FeatureStore(replace(blocks, batch_size=5, compute=compute_beside_another_job)).fill([ours, theirs])
    assert shown == [0, 20, 25] and bars[0].n == bars[0].total == 30


def test_sweep_check_tells_the_cost_of_the_features_without_computing_them(
    data, last_block, tmp_path, said, monkeypatch
):
    monkeypatch.setattr(feature_cache, "_batch_size", lambda *_: 4)
    flags = sweep_flags(data, tmp_path / "sweep", hparams=TINY | last_block | {"cached_views": 1})
    assert command("sweep", "check", **flags) == 0 and "images to compute once" in said()
    (missing,) = domainbed_ext.sweep(command="check", **flags).cost.missing_features.values()
    ((_, before),) = cache().features
    assert len(missing.keys) > 80 and command("sweep", "launch", **flags) == 0
    assert cache().features[0][1] - before == len(missing.keys) * (missing.bytes_each + 16)
    assert_serves_the_frozen_blocks_output(data, **last_block)


def test_what_may_need_the_pixels_gets_them(data, last_block, tmp_path, said, own_registries):
    @algorithms.register_algorithm
    class Flipping(algorithms.ERM):
        def step(self, stage, x, y, sizes):
            assert x.shape[1:] == (3, 16, 16)
            return super().step(stage, x.flip(3), y, sizes)

    assert train(data, tmp_path / "plugin", algorithm="Flipping", hparams=last_block) == 0
    assert train(data, tmp_path / "fourier", hparams=last_block | {"fourier_mix": 1.0}) == 0
    assert said().count("may need the pixels") == 2 and not cache().features


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"train_last_blocks": 4}, "has 3 blocks or stages"),
        ({"train_last_blocks": 0, "lora_rank": 2}, '"train_last_blocks" is 0'),
        ({"train_last_blocks": None, "cached_views": 2}, "leaves no block frozen"),
        ({"cached_views": 2, "cache_prefix": False}, '"cached_views" needs the feature cache'),
        ({"cached_views": 101}, "at most 100"),
        ({"weights": "own.pth"}, "brings its own weights"),
    ],
)
def test_settings_that_cannot_hold_stop_the_launch(extra, message, data, last_block, tmp_path, said):
    assert launch(data, tmp_path / "sweep", hparams=TINY | last_block | extra) == 2
    assert message in said() and not (tmp_path / "sweep").exists()


@pytest.mark.parametrize("placement", ["stream", "device"])
@pytest.mark.parametrize("name", METHODS)
def test_on_a_pretended_gpu(name, placement, data, last_block, tmp_path, request):
    hparams = last_block | short_cycle(name) | {"cached_views": 1, "data_placement": placement, "batch_size": 3}
    assert train(data, tmp_path / "cpu", algorithm=name, hparams=hparams) == 0
    shutil.rmtree(features_dir())
    request.getfixturevalue("gpu")
    assert train(data, tmp_path / "gpu", algorithm=name, hparams=hparams | {"cuda_graphs": True}) == 0
    assert "CUDA graphs" in (tmp_path / "gpu/out.txt").read_text() and "failed" not in json.dumps(
        records(tmp_path / "gpu")
    )
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=1e-3)


@pytest.mark.parametrize(
    ("recipe", "family", "labels"),
    [
        ("pacs_dinov2", "dinov2", ["ERM with averaging", "CORAL", "CMCL", "VAUE"]),
        (
            "pacs_siglip",
            "siglip",
            ["ERM matched to CMCL and VAUE", "CMCL", "VAUE", "ZeroShot", "ERM from text", "VAUE from text"],
        ),
    ],
)
def test_a_recipe_fills_its_table_from_one_set_of_features(recipe, family, labels, hub_model, tmp_path):
    root, sweep = layouts.build(tmp_path / "data", "PACS", "domainbed"), tmp_path / "sweep"
    hparams = TINY | {"backbone": hub_model(family), "precision": "fp32"}
    flags = {"steps": 2, "n_trials": 1, "hparams": hparams, "command_launcher": "in_process"}
    flags |= {"recipe": recipe, "keep_models": "none", "skip_confirmation": True}
    assert command("sweep", "launch", data_dir=root, output_dir=sweep, **flags) == 0
    (table,) = main_tables(sweep)
    assert [row.label for row in table.rows if all(row.cells)] == labels
    assert len(cache().features) == 1 and "with cached features" in table.notes_text


@pytest.mark.parametrize("blocks", [0, 1])
def test_a_workers_second_job_neither_builds_nor_hashes_the_frozen_tower(blocks, data, tmp_path, monkeypatch):
    tower = hub_models.save("siglip", tmp_path / "tower")
    hparams = {"backbone": f"hf:{tower}", "train_last_blocks": blocks, "precision": "fp32"}
    assert train(data, tmp_path / "first", algorithm="VAUE", hparams=hparams) == 0
    for module, name in ((build, "build"), (build.hashlib, "file_digest"), (frozen, "_hash")):
        monkeypatch.setattr(module, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
    assert train(data, tmp_path / "second", algorithm="VAUE", hparams=hparams) == 0
    assert train(data, tmp_path / "third", algorithm="CMCL", hparams=hparams) == 0
    assert untimed(tmp_path / "second") == untimed(tmp_path / "first")


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor.add_(1),
        lambda tensor: tensor.data.zero_(),
        lambda tensor: tensor.view(-1)[:1].fill_(9),
        lambda tensor: tensor.detach().numpy().fill(9),
    ],
)
def test_writing_to_one_models_frozen_weights_reaches_no_other_model(write, last_block):
    earlier, changed = (Featurizer((3, 16, 16), last_block) for _ in range(2))
    expected = {key: value.clone() for key, value in earlier.state_dict().items()}
    digest = frozen.digest_of(changed)
    with torch.no_grad():
        for tensor in changed.parameters():
            write(tensor)
    assert frozen.digest_of(changed) != digest
    for other in (earlier, Featurizer((3, 16, 16), last_block)):
        assert_same_weights(other.state_dict(), expected)
        assert frozen.digest_of(other) == digest


def test_a_frozen_tower_stays_in_evaluation_mode_and_the_dropout_after_it_does_not(hub_model):
    algorithm = make_algorithm("ERM", backbone=hub_model("vit"), train_last_blocks=0, ema_rate=0.1)
    featurizer = algorithm.featurizer
    assert frozen.is_wholly_frozen(featurizer.network)
    for mode in (True, False, True):
        algorithm.train(mode)
        assert featurizer.training == featurizer.dropout.training == mode
        assert not any(module.training for module in featurizer.network.modules())
        featurizer.network.train(not mode)


def test_the_domains_share_one_short_batch(data, last_block, monkeypatch):
    real, sizes = feature_cache._FrozenBlocksRunner.__call__, []
    monkeypatch.setattr(feature_cache, "_batch_size", lambda *_: 4)
    monkeypatch.setattr(feature_cache._FrozenBlocksRunner, "__call__", lambda *a: sizes.append(len(a[1])) or real(*a))
    open_run(data, "ERM", **last_block)
    assert sizes == [4] * 11 + [1]
