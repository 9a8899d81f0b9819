import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from nearvote.contract import ConflictError, InvalidInputError, NotFoundError, UnsupportedError
from nearvote.datasets import load
from nearvote.features import create_extractor, restore_extractor
from nearvote.index import Index

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IMAGES = np.random.default_rng(0).integers(0, 256, (9, 16, 16, 3), np.uint8)
MEAN, DEVIATION = np.array([0.5, 0.4, 0.3]), np.array([0.2, 0.3, 0.25])
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TINY_VISION = {**TINY, "image_size": 16, "patch_size": 4}


@pytest.fixture(autouse=True)
def single_precision(monkeypatch):
    monkeypatch.setattr("nearvote.features.network.choose_device", lambda: (torch.device("cpu"), torch.float32))


def saved(folder, architecture, config):
    """Write a randomly initialised model as the Hub's are laid out."""
    torch.manual_seed(0)
    model = architecture(config).eval()
    model.save_pretrained(folder)
    recipe = {"size": {"height": 16, "width": 16}, "image_mean": MEAN.tolist(), "image_std": DEVIATION.tolist()}
    (folder / "preprocessor_config.json").write_text(json.dumps(recipe))
    return model


@pytest.fixture
def folder(tmp_path):
    saved(tmp_path / "tiny", transformers.Dinov2Model, transformers.Dinov2Config(**TINY_VISION))
    return tmp_path / "tiny"


FAMILIES = {
    "dinov2": lambda: (
        transformers.Dinov2Model,
        transformers.Dinov2Config(**TINY_VISION),
        lambda model, pixels: model(pixels).last_hidden_state[:, 0],
    ),
    # Its files hold no pooler, so the pooled output of a bare ViTModel would be random.
    "vit classifier": lambda: (
        transformers.ViTForImageClassification,
        transformers.ViTConfig(**TINY_VISION),
        lambda model, pixels: model.vit(pixels).last_hidden_state[:, 0],
    ),
    "resnet classifier": lambda: (
        transformers.ResNetForImageClassification,
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        lambda model, pixels: model.resnet(pixels).last_hidden_state.mean(dim=(2, 3)),
    ),
    "clip": lambda: (
        transformers.CLIPModel,
        transformers.CLIPConfig(text_config=TINY, vision_config=TINY_VISION, projection_dim=12),
        lambda model, pixels: model.visual_projection(model.vision_model(pixels).pooler_output),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_are_the_models_own_at_unit_length(tmp_path, family):
    architecture, config, embed = FAMILIES[family]()
    model = saved(tmp_path, architecture, config)
    with torch.no_grad():
        expected = embed(model, torch.tensor((IMAGES / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2).float()).numpy()
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(create_extractor(tmp_path)(IMAGES, 2), expected, atol=1e-5)


def test_half_precision_agrees_with_single(folder, tmp_path, monkeypatch):
    single = create_extractor(folder)(IMAGES, 1)
    monkeypatch.setattr("nearvote.features.network.choose_device", lambda: (torch.device("cpu"), torch.bfloat16))
    half = create_extractor(shutil.copytree(folder, tmp_path / "copy"))(IMAGES, 1)
    assert half.dtype == np.float32
    assert not np.array_equal(half, single)
    assert (half * single).sum(axis=1).min() > 0.999


def test_batches_threads_and_layouts_change_nothing(folder):
    encoder, before = create_extractor(folder), torch.get_num_threads()
    grey = np.random.default_rng(1).integers(0, 256, (5, 23, 9), np.uint8)
    together = encoder(grey, 2)
    np.testing.assert_allclose(np.concatenate([encoder(image[None], 1) for image in grey]), together, atol=1e-5)
    np.testing.assert_allclose(encoder(np.stack([grey] * 3, axis=3).astype(float), 3), together, atol=1e-5)
    assert encoder(grey[:0], 2).shape == (0, 16)
    assert torch.get_num_threads() == before


def test_an_index_takes_the_encoders_defaults_and_hides_its_path(folder, tmp_path):
    images = np.random.default_rng(2).integers(0, 256, (30, 16, 16, 3), np.uint8)
    Index.build(images, np.arange(30) % 3, features=str(folder)).save(tmp_path / "index")
    index = Index.open(tmp_path / "index")
    info = index.info()
    assert (info.features, info.metric, info.weights, info.k) == ("local/tiny", "cosine", "softmax", 20)
    found = index.search(images[7], k=1)
    assert found.ids.item() == 7
    assert found.distances.item() < 1e-6


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "preprocessor_config.json"])
def test_changed_files_are_refused(folder, file):
    settings = json.loads(json.dumps(create_extractor(folder).settings()))
    (folder / file).write_bytes((folder / file).read_bytes() + b" ")
    with pytest.raises(ConflictError, match="changed since the index was built"):
        restore_extractor(settings)(IMAGES, 1)


def test_a_moved_folder_is_named(folder):
    settings = create_extractor(folder).settings()
    folder.rename(folder.with_name("elsewhere"))
    with pytest.raises(NotFoundError, match="tiny"):
        restore_extractor(settings)(IMAGES, 1)


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InvalidInputError, match="safetensors"):
        create_extractor(folder)


def test_a_models_own_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    with pytest.raises(UnsupportedError, match="own code"):
        create_extractor(folder)(IMAGES, 1)
    assert not (folder / "ran").exists()


def test_missing_weights_are_not_made_up(folder):
    config = json.loads((folder / "config.json").read_text())
    deeper = {key: value for key, value in config.items() if not key.startswith(("out_", "stage_"))}
    (folder / "config.json").write_text(json.dumps({**deeper, "num_hidden_layers": 2}))
    with pytest.raises(UnsupportedError, match=r"lacks \d+ of its weights"):
        create_extractor(folder)(IMAGES, 1)


def test_cut_weights_are_refused(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(UnsupportedError, match="can't load"):
        create_extractor(folder)(IMAGES, 1)


def test_a_model_that_masks_at_random_is_refused(tmp_path):
    saved(tmp_path, transformers.ViTMAEModel, transformers.ViTMAEConfig(**TINY_VISION, initializer_range=0.5))
    with pytest.raises(UnsupportedError, match="differently each time"):
        create_extractor(tmp_path)(IMAGES, 1)


def test_a_text_model_is_refused(tmp_path):
    saved(tmp_path, transformers.BertModel, transformers.BertConfig(**TINY, vocab_size=10))
    with pytest.raises(UnsupportedError, match="does not work as an image encoder"):
        create_extractor(tmp_path)(IMAGES, 1)


def test_four_channels_are_refused(folder):
    with pytest.raises(InvalidInputError, match="3 channels, not 4"):
        create_extractor(folder)(np.zeros((1, 8, 8, 4), np.uint8), 1)


def test_a_misspelt_name_lists_the_choices():
    with pytest.raises(InvalidInputError, match="'pixels', 'gradients'"):
        create_extractor("gradient")


def test_a_model_that_cannot_be_fetched_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(NotFoundError, match="'models/absent': it is no folder here"):
        create_extractor("models/absent")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UnsupportedError, match=r"install .\.\[encoders\]"):
        create_extractor("facebook/dinov2-small")


def test_restoring_an_encoder_does_not_load_torch(folder):
    script = (
        "import sys; from nearvote.features import restore_extractor; "
        f"print(restore_extractor({create_extractor(folder).settings()!r}).preferred_size, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["16", "False"]


def test_dinov2_agrees_with_the_reference_embeddings(data_dir, monkeypatch):
    encoder = restore_extractor(create_extractor("facebook/dinov2-small").settings())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a pinned commit loads from the cache
    assert (encoder.preferred_size, len(encoder.settings()["revision"])) == (224, 40)
    embeddings = encoder(load(data_dir / "cifar-10-batches-py", "test", limit=6).images, 2)
    with np.load(data_dir / "cifar10-dinov2.npz") as reference:
        # The reference was computed in bfloat16.
        assert (embeddings * reference["x_test"][:6]).sum(axis=1).min() > 0.98
