"""DINOv2 on nearvote's kernels, against transformers."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features
from PIL import Image

from nearvote.contract import InvalidInputError, UnsupportedError
from nearvote.datasets import load
from nearvote.features import DEFAULT_ENCODER, create_extractor, restore_extractor
from nearvote.features.encoders.efforts import Method
from tests.features.models import IMAGES, as_released, dinov2, normalized, saved, torch, transformers, unit

# Widths that leave part of a tile over, heads that need padding, and more tokens than pass through a layer at once.
DEEP = {"hidden_size": 80, "num_attention_heads": 4, "num_hidden_layers": 6, "mlp_ratio": 2}
LARGE = np.random.default_rng(1).integers(0, 256, (5, 48, 52, 3), np.uint8)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    return folder, saved(folder, dinov2(**DEEP), (48, 52))


def with_method(folder, **method):
    return replace(create_extractor(folder, effort="plain"), method=Method(**method), probe=None)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({}, (16, 16)),
        (DEEP, (48, 52)),
        ({"hidden_size": 128, "num_attention_heads": 1, "num_hidden_layers": 2, "image_size": 40}, (18, 23)),
        ({"qkv_bias": False, "layer_norm_eps": 0.1, "patch_size": 3, "image_size": 15}, (3, 3)),
    ],
)
@pytest.mark.parametrize("shape", [(7, 9), (16, 16), (101, 20), (130, 77)])
def test_the_plain_effort_is_the_models_own_class_token(tmp_path, monkeypatch, config, size, shape):
    model = saved(tmp_path, dinov2(**config), size)
    images = np.random.default_rng(2).integers(0, 256, (3, *shape, 3), np.uint8)
    expected = unit(model(normalized(images, size)).pooler_output)
    encoder = create_extractor(tmp_path, effort="plain")
    np.testing.assert_allclose(encoder(images, 2), expected, atol=1e-4)
    monkeypatch.setitem(sys.modules, "transformers", None)
    np.testing.assert_array_equal(restore_extractor(as_released(encoder))(images, 1), encoder(images, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_classifier_in_shards_of_16_bits(tmp_path, dtype):
    model = saved(tmp_path, dinov2(transformers.Dinov2ForImageClassification).to(dtype))
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size=3000)
    expected = unit(model.float().dinov2(normalized(IMAGES)).pooler_output)
    np.testing.assert_allclose(create_extractor(tmp_path, effort="plain")(IMAGES, 1), expected, atol=1e-4)
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(InvalidInputError, match="lacks the part model-00002"):
        create_extractor(tmp_path)


def test_int8_stays_near_float32(deep):
    exact, rounded = (with_method(deep[0], int8=int8)(LARGE, 2) for int8 in (False, True))
    assert 0.998 < (exact * rounded).sum(axis=1).min() < 1 - 1e-6


def test_the_mean_patch_token_is_that_before_the_last_block(deep):
    output = deep[1](normalized(LARGE), output_hidden_states=True)
    mean = deep[1].layernorm(output.hidden_states[-2][:, 1:]).mean(dim=1)
    expected = unit(np.hstack([unit(output.pooler_output), 0.5 * unit(mean)]))
    np.testing.assert_allclose(with_method(deep[0], patches=0.5)(LARGE, 2), expected, atol=1e-4)


@pytest.mark.parametrize("effort", ["fast", "balanced", "best", "plain"])
def test_batches_threads_and_layouts_change_no_bit(deep, effort):
    encoder, grey = create_extractor(deep[0], effort=effort), LARGE[..., 0]
    together = encoder(grey, 2)
    for threads in (1, 2, 5, 64):
        np.testing.assert_array_equal(np.concatenate([encoder(image[None], threads) for image in grey]), together)
    np.testing.assert_array_equal(encoder(np.stack([grey] * 3, axis=3).astype(float)[::-1], 3)[::-1], together)
    assert encoder(grey[:0], 2).shape == (0, together.shape[1])
    assert np.isfinite(encoder(np.zeros((1, 1, 1), np.uint8), 1)).all()


def run(script, *arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, text=True, timeout=300)


AVX2 = "avx avx2 fma"
PROCESSORS = {"haswell": AVX2, "skylake-avx512": f"{AVX2} avx512f avx512bw avx512vl avx512dq", "generic": "sse2"}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_other_processors_give_the_same_embeddings(deep, tmp_path, processor):
    features = PROCESSORS[processor].split()
    if not all(map(get_host_cpu_features().get, features)):
        pytest.skip(f"this processor can't run code for {processor}")
    encoder, file = create_extractor(deep[0]), tmp_path / "images.npy"
    np.save(file, LARGE)
    run(
        "import json, sys, numpy as np; from nearvote.features import restore_extractor\n"
        "np.save(sys.argv[2], restore_extractor(json.loads(sys.argv[1]))(np.load(sys.argv[2]), 2))",
        json.dumps(encoder.settings()),
        file,
        NUMBA_CPU_NAME=processor,
        NUMBA_CPU_FEATURES=",".join(f"+{feature}" for feature in features),
        NUMBA_CACHE_DIR=tmp_path,
    )
    if "fma" in features:
        np.testing.assert_array_equal(np.load(file), encoder(LARGE, 1))
    else:
        assert (np.load(file) * encoder(LARGE, 1)).sum(axis=1).min() > 0.99


def test_it_needs_no_torch_starts_no_openmp_and_survives_a_fork(deep):
    script = """if True:
        import json, os, sys, numpy as np, threadpoolctl
        sys.modules.update(torch=None, transformers=None)
        from nearvote.features import create_extractor, restore_extractor
        old = restore_extractor(json.loads(sys.argv[2]))
        assert "numba" not in sys.modules
        image, encoder = np.ones((1, 9, 9)), create_extractor(sys.argv[1])
        assert old(image, 2).shape == (1, 80)
        expected = encoder(image, 2)
        if not os.fork():
            os._exit(int(not np.array_equal(encoder(image, 2), expected)))
        print(os.wait()[1], [pool["user_api"] for pool in threadpoolctl.threadpool_info()].count("openmp"))
    """
    assert run(script, deep[0], json.dumps(as_released(create_extractor(deep[0], effort="plain")))).split() == [
        "0",
        "0",
    ]


def test_colour_is_a_histogram_that_weighs_the_middle_most(deep):
    def histogram(middle, edge):
        image = np.full((1, 40, 40, 3), edge, np.uint8)
        image[0, 10:30, 10:30] = middle
        counts = create_extractor(deep[0])(image, 1)[0, 160:].reshape(32, 4, 2) ** 2
        return counts / counts.sum()

    red, cyan = (255, 0, 0), (0, 255, 255)
    shares = histogram(red, cyan)
    assert shares[0, 3, 1] == pytest.approx(0.737, abs=0.005)  # a quarter of the area, under (1 - x²)³ (1 - y²)³
    assert shares[0, 3, 1] + shares[16, 3, 1] == pytest.approx(1)
    hues = histogram((20, 60, 20), (20, 60, 20)).sum(axis=(1, 2))  # green lies at 32 / 3
    np.testing.assert_allclose(hues[10:12], [1 / 3, 2 / 3], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"num_hidden_layers": 2}, "lacks some of its weights"), ({"mlp_ratio": 8}, "does not fit config.json")],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, change, complaint):
    saved(tmp_path, dinov2())
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(UnsupportedError, match=complaint):
        create_extractor(tmp_path)


@pytest.mark.parametrize("effort", ["balanced", "plain"])
@pytest.mark.parametrize("layer", ["embeddings.cls_token", "encoder.layer.0.mlp.fc1.weight"])
def test_weights_that_are_not_finite_are_refused(tmp_path, effort, layer):
    model = dinov2()
    model.get_parameter(layer).data.view(-1)[0] = np.nan
    saved(tmp_path, model)
    with pytest.raises(UnsupportedError, match="not finite"):
        create_extractor(tmp_path, effort=effort)


def test_the_real_model_agrees_with_the_reference_embeddings(data_dir, monkeypatch):
    encoder = restore_extractor(create_extractor(DEFAULT_ENCODER, effort="plain").settings())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a pinned commit loads from the cache
    images = load(data_dir / "cifar-10-batches-py", "test", limit=6).images
    with np.load(data_dir / "cifar10-dinov2.npz") as reference:
        expected = reference["x_test"][:6]  # computed in bfloat16
    assert (encoder(images, 2) * expected).sum(axis=1).min() > 0.98
    assert (unit(create_extractor(DEFAULT_ENCODER)(images, 2)[:, :384]) * expected).sum(axis=1).min() > 0.85


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_the_real_model_tells_fruit_apart(data_dir, effort):
    encoder = create_extractor(DEFAULT_ENCODER, effort=effort)

    def embed(split):
        fruit = [data_dir / "grocery" / split / "Fruit" / name for name in ("Banana", "Kiwi", "Lime", "Pineapple")]
        files = [file for folder in fruit for file in sorted(folder.iterdir())[:4]]
        assert len(files) == 16
        return encoder(np.stack([Image.open(file).resize((224, 224)) for file in files]), 2)

    nearest = (embed("val") @ embed("train").T).argmax(axis=1)
    assert (nearest // 4 == np.arange(16) // 4).sum() >= 14
