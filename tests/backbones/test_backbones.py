import copy
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from torch.nn.parallel import DistributedDataParallel

from recognition.backbones import BACKBONE_NAMES, build_backbone, complete_spec
from recognition.distributed import rank
from recognition.errors import InputError
from tests.drawn_faces import smooth_images

CONFIGS = Path(__file__).parents[2] / "configs" / "backbone"
FAMILIES = {
    "iresnet": {"name": "iresnet18"},
    "mobilefacenet": {"name": "mobilefacenet", "blocks": [2, 1, 1, 1], "scale": 1},
    "vit": {"name": "vit_t"},
    "masked_vit": {"name": "vit_t", "mask_ratio": 0.3, "drop_path": 0.5},
    "small": {"name": "small", "blocks": [1, 2]},
    "shallow": {"name": "shallow"},
    "timm": {"name": "timm", "model": "test_vit"},
    "ir": {"name": "ir", "blocks": [2, 1, 1, 1], "squeeze_excite": True},
    "edgeface": {"name": "edgeface", "rank_ratio": 0.5},
}


def build(family, **arguments):
    torch.manual_seed(0)
    spec = {"image_size": 32, "embedding_dim": 8, "dropout": 0.2, **FAMILIES[family], **arguments}
    return build_backbone(**spec)


def train_step(backbone, seed=1):
    torch.manual_seed(seed)
    embeddings = backbone(smooth_images(4, 32, seed))
    embeddings.backward(torch.randn_like(embeddings))
    return embeddings


def test_each_name_has_a_config_that_lists_all_its_arguments():
    assert {path.stem for path in CONFIGS.glob("*.yaml")} == set(BACKBONE_NAMES)
    for name in BACKBONE_NAMES:
        config = OmegaConf.load(CONFIGS / f"{name}.yaml")
        assert config.name == name
        listed = OmegaConf.to_container(config)
        if name.startswith("iresnet"):  # Its usual shape is left out, as stored runs have it.
            listed = {key: own for key, own in listed.items() if key not in ("width", "blocks")}
        assert complete_spec(config) == complete_spec({"name": name}) | listed == listed


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast_in_channels_last_ends_in_fp32(family):
    backbone = build(family).to(memory_format=torch.channels_last).eval()
    images = smooth_images(2, 32).contiguous(memory_format=torch.channels_last)
    expected = build(family).eval()(images.contiguous())
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            embeddings = backbone(images)
        assert (embeddings.dtype, embeddings.shape) == (torch.float32, (2, 8))
        assert not torch.equal(embeddings, expected)
        assert torch.cosine_similarity(embeddings, expected).min() > 0.99
    with torch.autocast("cpu", torch.bfloat16):
        embeddings = backbone.train()(images)
    embeddings[:, 0].square().sum().backward()
    assert all(p.grad.isfinite().all() for p in backbone.parameters() if p.requires_grad)


@pytest.mark.parametrize("family", FAMILIES)
def test_activation_checkpointing_changes_no_gradient_and_no_statistic(family):
    plain, checkpointed = build(family), build(family, activation_checkpointing=True)
    saved = []
    for backbone in (plain, checkpointed):
        saved.append([])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved[-1].append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            train_step(backbone)
    assert sum(saved[1]) < sum(saved[0])
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for ours, theirs in zip(checkpointed.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_randomness_follows_the_global_generator():
    backbone = build("masked_vit", dropout=0.0)
    first, again, other = (
        (torch.manual_seed(seed), copy.deepcopy(backbone)(smooth_images(4, 32)))[1]
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)


def two_ddp_steps():
    sums = []
    for family in FAMILIES:
        wrapped = DistributedDataParallel(build(family, activation_checkpointing=True))
        for step in range(2):  # DDP complains of an unused parameter in the second step.
            train_step(wrapped, seed=2 * step + rank())
        sums.append([float(p.grad.sum()) for p in wrapped.parameters() if p.requires_grad])
    return sums


def test_ddp_averages_every_trainable_parameter(ranks):
    first, second = ranks(2, two_ddp_steps)
    assert first == second


@torch.no_grad()
def test_an_untrained_deep_iresnet_stays_in_the_range_of_fp16_in_eval_mode():
    backbone = build_backbone("iresnet100", image_size=32).eval()
    assert backbone.extract(smooth_images(1, 32)).abs().max() < 1000


@pytest.mark.parametrize("size", [16, 50, 113])
@pytest.mark.parametrize("name", ["iresnet18", "mobilefacenet", "vit_t", "small", "shallow"])
def test_any_image_size_fits(name, size):
    with torch.device("meta"):
        backbone = build_backbone(name, image_size=size, embedding_dim=6)
        assert backbone(torch.zeros(2, 3, size, size)).shape == (2, 6)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "r50"}, "no backbone 'r50'.*iresnet50"),
        ({"name": "iresnet18", "scale": 8}, "backbone.scale is not a setting of iresnet18"),
        ({"name": "small", "dropout": 1}, "backbone.dropout is 1"),
        ({"name": "small", "dropout": float("nan")}, "backbone.dropout is nan"),
        ({"name": "small", "embedding_dim": True}, "backbone.embedding_dim"),
        ({"name": "small", "image_size": "112"}, "backbone.image_size"),
        ({"name": "small", "blocks": []}, "backbone.blocks"),
        ({"name": "mobilefacenet", "blocks": [1, 2]}, "needs 4 numbers"),
        ({"name": "vit_t", "activation_checkpointing": "no"}, "true or false"),
        ({"name": "timm", "model": "resnet19"}, "not an architecture"),
        ({"name": "timm", "model": "hf-hub:timm/resnet18.a1_in1k"}, "not an architecture"),
        ({"name": "timm", "model": "test_vit.no_such_tag"}, "cannot create"),
        ({"name": "timm", "pretrained": "absent.pth"}, "is not a file"),
        ({"name": "timm", "model": "test_resnet", "activation_checkpointing": True}, "twice"),
    ],
)
def test_bad_arguments_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        build_backbone(**spec)


@torch.no_grad()
def test_timm_weights_get_the_normalisation_that_they_expect(tmp_path):
    import timm

    original = timm.create_model("resnet10t").eval()
    torch.save(original.state_dict(), tmp_path / "weights.pth")
    backbone = build_backbone("timm", model="resnet10t", pretrained=str(tmp_path / "weights.pth"))
    images = smooth_images(2, 112)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    features = original.forward_features(((images + 1) / 2 - mean) / std)
    expected = original.forward_head(features, pre_logits=True)
    torch.testing.assert_close(backbone.eval().extract(images), expected)
