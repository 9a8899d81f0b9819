"""Models other than DINOv2, which transformers runs."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from nearvote.contract import InvalidInputError, UnsupportedError
from nearvote.features import create_extractor, restore_extractor
from tests.features.models import (
    IMAGES,
    TINY,
    TINY_VISION,
    as_released,
    dinov2,
    normalized,
    saved,
    torch,
    transformers,
    unit,
)

CHOOSE_DEVICE = "nearvote.features.encoders.torch_network.choose_device"


@pytest.fixture(autouse=True)
def single_precision(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(CHOOSE_DEVICE, lambda: (torch.device("cpu"), torch.float32))


def vit():
    return transformers.ViTModel(transformers.ViTConfig(**TINY_VISION))


def clip():
    return transformers.CLIPModel(
        transformers.CLIPConfig(text_config=TINY, vision_config=TINY_VISION, projection_dim=12)
    )


def clip_embedding(model, pixels):
    return model.visual_projection(model.vision_model(pixels).pooler_output)


FAMILIES = {
    "a DINOv2 that the kernels lack": (
        lambda: dinov2(use_swiglu_ffn=True),
        lambda model, pixels: model(pixels).pooler_output,
    ),
    # Its files hold no pooler, so the pooled output of a bare ViTModel would be random.
    "vit classifier": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**TINY_VISION)),
        lambda model, pixels: model.vit(pixels).last_hidden_state[:, 0],
    ),
    "resnet classifier": (
        lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ),
        lambda model, pixels: model.resnet(pixels).last_hidden_state.mean(dim=(2, 3)),
    ),
    "clip": (clip, clip_embedding),
    "no class token": (
        lambda: transformers.IJepaModel(transformers.IJepaConfig(**TINY_VISION)),
        lambda model, pixels: model(pixels).last_hidden_state.mean(dim=1),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_are_the_models_own_at_unit_length(tmp_path, family):
    create, embed = FAMILIES[family]
    model = saved(tmp_path, create(), image_processor_type="ViTImageProcessor")
    expected = unit(embed(model, normalized(IMAGES)))
    np.testing.assert_allclose(create_extractor(tmp_path, effort="plain")(IMAGES, 2), expected, atol=1e-5)
    with_colour = create_extractor(tmp_path)(IMAGES, 2)
    np.testing.assert_allclose(unit(with_colour[:, :-256]), expected, atol=1e-5)


@pytest.mark.parametrize(
    "processor",
    [
        {"image_processor_type": "EfficientNetImageProcessor", "include_top": True},
        {"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": True, "rescale_factor": 1 / 127.5},
        {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True},
    ],
)
def test_a_model_gets_the_pixels_that_its_own_processor_gives(tmp_path, processor):
    model = saved(tmp_path, vit(), **processor)
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path)(list(IMAGES), return_tensors="pt").pixel_values
    assert not torch.allclose(pixels, normalized(IMAGES), atol=0.1)
    encoder = create_extractor(tmp_path, effort="plain")
    np.testing.assert_allclose(encoder(IMAGES, 1), unit(model(pixels).pooler_output), atol=1e-4)


def test_an_index_of_the_first_release_keeps_its_pixels_and_its_pooling(tmp_path):
    model = saved(tmp_path, FAMILIES["no class token"][0](), image_processor_type="EfficientNetImageProcessor")
    found = restore_extractor(as_released(create_extractor(tmp_path)))(IMAGES, 1)
    np.testing.assert_allclose(found, unit(model(normalized(IMAGES)).last_hidden_state[:, 0]), atol=1e-5)


def test_a_dinov2_index_of_the_first_release_keeps_the_rounding_of_torch(tmp_path, monkeypatch):
    monkeypatch.setattr(CHOOSE_DEVICE, lambda: (torch.device("cpu"), torch.bfloat16))
    model = saved(tmp_path, dinov2()).to(torch.bfloat16)
    found = restore_extractor(as_released(create_extractor(tmp_path)))(IMAGES, 1)
    np.testing.assert_allclose(found, unit(model(normalized(IMAGES).bfloat16()).pooler_output.float()), atol=1e-5)


def test_a_clip_with_only_a_processor_config(tmp_path):
    model, file = (
        saved(tmp_path, clip(), image_processor_type="CLIPImageProcessor"),
        tmp_path / "preprocessor_config.json",
    )
    settings = {"processor_class": "CLIPProcessor", "image_processor": json.loads(file.read_text())}
    file.rename(tmp_path / "processor_config.json").write_text(json.dumps(settings))
    expected = unit(clip_embedding(model, normalized(IMAGES)))
    np.testing.assert_allclose(create_extractor(tmp_path, effort="plain")(IMAGES, 1), expected, atol=1e-5)


def test_a_model_of_one_channel(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(**TINY_VISION, num_channels=1))
    saved(tmp_path, model, image_mean=[0.5], image_std=[0.25])
    expected = unit(model(torch.tensor(IMAGES[:, None, :, :, 0] / 255 * 4 - 2).float()).pooler_output)
    np.testing.assert_allclose(create_extractor(tmp_path, effort="plain")(IMAGES[..., 0], 1), expected, atol=1e-5)


def test_half_precision_passes_the_probe_of_single(tmp_path, monkeypatch):
    saved(tmp_path / "model", vit())
    encoder = create_extractor(tmp_path / "model", effort="plain")
    single = encoder(IMAGES, 1)
    monkeypatch.setattr(CHOOSE_DEVICE, lambda: (torch.device("cpu"), torch.bfloat16))
    copy = shutil.copytree(tmp_path / "model", tmp_path / "copy")
    half = restore_extractor(encoder.settings() | {"folder": str(copy)})(IMAGES, 1)
    assert half.dtype == np.float32
    assert not np.array_equal(half, single)
    assert (half * single).sum(axis=1).min() > 0.999
    np.testing.assert_allclose(unit(create_extractor(copy)(IMAGES, 1)[:, :-256]), single, atol=1e-5)  # only if plain


def test_plain_dinov2_goes_to_torch_where_there_is_a_gpu(tmp_path, monkeypatch):
    saved(tmp_path / "model", dinov2())
    encoder = create_extractor(tmp_path / "model", effort="plain")
    by_kernels = encoder(IMAGES, 1)
    monkeypatch.setattr("nearvote.features.encoders.networks._has_cuda", lambda: True)
    copy = shutil.copytree(tmp_path / "model", tmp_path / "copy")
    by_torch = restore_extractor(encoder.settings() | {"folder": str(copy)})(IMAGES, 1)
    assert 0 < abs(by_torch - by_kernels).max() < 1e-4


def test_batches_threads_and_layouts_change_nothing(tmp_path):
    saved(tmp_path, vit())
    encoder, before = create_extractor(tmp_path), torch.get_num_threads()
    grey = np.random.default_rng(1).integers(0, 256, (5, 23, 9), np.uint8)
    together = encoder(grey, 2)
    np.testing.assert_allclose(np.concatenate([encoder(image[None], 2) for image in grey]), together, atol=1e-5)
    np.testing.assert_allclose(encoder(np.stack([grey] * 3, axis=3).astype(float), 3), together, atol=1e-5)
    assert torch.get_num_threads() == before


def test_a_forked_child_answers(tmp_path):
    saved(tmp_path, transformers.ViTModel(transformers.ViTConfig(**TINY | {"image_size": 256})), (256, 256))
    script = """if True:
        import os, signal, sys, numpy as np
        from nearvote.features import create_extractor
        encoder, image = create_extractor(sys.argv[1]), np.ones((1, 9, 9))
        encoder(image, 2)
        if not os.fork():
            signal.alarm(60)
            os._exit(len(encoder(image, 2)) - 1)
        print(os.wait()[1])
    """
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "0\n"


def test_a_models_own_code_is_never_run(tmp_path):
    saved(tmp_path, vit())
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model", "AutoImageProcessor": "custom.Processor"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    with pytest.raises(UnsupportedError, match="own code"):
        create_extractor(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_not_made_up(tmp_path):
    saved(tmp_path, vit()).config.__class__(**TINY_VISION | {"num_hidden_layers": 2}).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match=r"lacks \d+ of its weights"):
        create_extractor(tmp_path)


@pytest.mark.parametrize(
    ("create", "complaint"),
    [
        (
            lambda: transformers.ViTMAEModel(transformers.ViTMAEConfig(**TINY_VISION, initializer_range=0.5)),
            "each time",
        ),
        (
            lambda: transformers.BertModel(transformers.BertConfig(**TINY, vocab_size=10)),
            "not work as an image encoder",
        ),
    ],
)
def test_a_model_that_is_random_or_reads_text_is_refused(tmp_path, create, complaint):
    saved(tmp_path, create())
    with pytest.raises(UnsupportedError, match=complaint):
        create_extractor(tmp_path)


def test_only_dinov2_has_a_fast_effort(tmp_path):
    saved(tmp_path, vit())
    with pytest.raises(InvalidInputError, match="is for DINOv2"):
        create_extractor(tmp_path, effort="fast")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    saved(tmp_path, vit())
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UnsupportedError, match=r"install .\.\[encoders\]"):
        create_extractor(tmp_path)
    (tmp_path / "config.json").write_text('{"pretrained_cfg": {}}')
    with pytest.raises(UnsupportedError, match=r"install .\.\[timm\]"):
        create_extractor(tmp_path)


def test_a_timm_model():
    timm = pytest.importorskip("timm")
    name, images = "timm/resnet18.a1_in1k", np.random.default_rng(0).integers(0, 256, (2, 224, 224, 3), np.uint8)
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    pixels = (images / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    expected = unit(model(torch.tensor(pixels).permute(0, 3, 1, 2).float()))
    np.testing.assert_allclose(create_extractor(name, effort="plain")(images, 2), expected, atol=1e-4)
