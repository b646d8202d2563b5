"""Other people's weights."""

import argparse
import os
import re
import shutil
import urllib.error
from pathlib import Path

import huggingface_hub
import inputs
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from support import QUICK, checkpoint, cli, from_hub, notes, refusal

import models
import train
from harness.networks import backbones, checkpoints, weights

DINO = "timm:vit_small_patch14_dinov2"


def test_a_vit_takes_weights_of_another_size_and_trains_only_its_last_blocks():
    source = torchvision.models.vit_b_16(image_size=64)
    with torch.no_grad():  # the class token is 9, and each patch holds its row number
        source.encoder.pos_embedding[0] = torch.tensor([9, *np.arange(16) // 4])[:, None]
    model = models.build("vit_b_16", 4, image_size=32)
    weights.load_backbone(model, source.state_dict(), "source")
    assert model.encoder.pos_embedding[0, :, 0].tolist() == [9, 0, 0, 3, 3]

    models.freeze_early_blocks(model, 2)
    before = models.snapshot(model)
    optimizer = models.make_optimizer(model, "adamw", 1e-2)
    for _ in range(2):  # the head starts at zero, and passes no gradient in the first step
        model(torch.randn(2, 3, 32, 32))[:, 0].sum().backward()
        optimizer.step()
    moved = {name for name, value in model.state_dict().items() if not value.equal(before[name])}
    final = ("encoder.layers.encoder_layer_10", "encoder.layers.encoder_layer_11")
    assert moved == {name for name in before if name.startswith((*final, "encoder.ln", "heads"))}


@pytest.fixture(scope="module")
def resnet():
    return torchvision.models.resnet18().state_dict()


@pytest.mark.parametrize(
    "prefix, decoy",
    [
        ("", None),  # timm
        ("backbone.", "target_net.module.0."),  # MMPretrain's BYOL
        ("backbone.", "encoder_k.module.0."),  # MMPretrain's MoCo
        ("module.encoder_q.", "module.encoder_k."),  # MoCo
        ("module.encoder.", "module.predictor."),  # SimSiam
        ("module.base_encoder.", "module.momentum_encoder."),  # MoCo v3
        ("model.", "model_ema."),  # Lightning
        ("net.trunk.", None),
        ("_orig_mod.module.", None),
        ("module._orig_mod.backbone.", None),
    ],
)
def test_weight_layouts_give_the_online_encoder(prefix, decoy, resnet):
    state = {decoy + name: value + 1 for name, value in resnet.items()} if decoy else {}
    state |= {prefix + name: value for name, value in resnet.items()}
    torch.save({"state_dict": state, "args": argparse.Namespace(lr=1)}, "weights.pth")
    model, about = weights.pretrained("resnet18", 4, weights="weights.pth")
    assert "100 tensors" in about["source"] and model.fc.out_features == 4
    loaded = model.state_dict()
    assert all(loaded[name].equal(resnet[name]) for name in resnet if not name.startswith("fc."))


def test_the_backbone_is_found_in_any_container_but_never_in_a_momentum_copy(resnet):
    def under(prefix, shift):
        return {prefix + name: value + shift for name, value in resnet.items()}

    model = models.build("resnet18", 4)
    dino = {"student": under("module.backbone.", 1), "teacher": under("backbone.", 0)}
    with pytest.warns(match="'teacher.backbone.' is used"):
        weights.load_backbone(model, dino, "dino.pth")
    assert model.conv1.weight.equal(resnet["conv1.weight"])
    with pytest.raises(ValueError, match="only as a moving average"):
        weights.load_backbone(model, {"state_dict": under("encoder_k.", 0)}, "moco.pth")


def test_weights_that_do_not_fit_are_refused(resnet):
    renamed = {name.replace("layer4.1.conv2", "other"): value for name, value in resnet.items()}
    torch.save(renamed, "renamed.pth")
    with pytest.raises(ValueError, match=r"layer4.1.conv2.weight.*other.weight"):
        weights.pretrained("resnet18", 4, weights="renamed.pth")
    torch.save(torchvision.models.resnet34().state_dict(), "deeper.pth")
    with pytest.raises(ValueError, match="does not fit"):
        weights.pretrained("resnet18", 4, weights="deeper.pth")


def test_a_pickled_object_is_never_run():
    class Payload:
        def __reduce__(self):
            return shutil.copy, ("weights.pth", "ran")

    torch.save({"state_dict": {}, "extra": Payload()}, "weights.pth")
    with pytest.raises(ValueError, match="extract its state dict"):
        checkpoints.read_tensors(Path("weights.pth"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("backbone", ["mobilenet_v2", "densenet121"])
def test_imagenet_weights_come_from_torchs_cache_or_fail_plainly(backbone, monkeypatch):
    def offline(*args, **kwargs):
        raise urllib.error.URLError("no network")

    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(
        OSError, match=r"(?s)no network.*--backbone timm:.*--weights FILE.*hf:.*--weights none"
    ):
        weights.pretrained(backbone, 4)

    default = torchvision.models.get_model_weights(backbone).DEFAULT
    state = torchvision.models.get_model(backbone).state_dict()
    old_names = {name.replace("1.norm1.", "1.norm.1."): state[name] for name in state}  # DenseNet's
    old_names = {name: value for name, value in old_names.items() if "num_batches" not in name}
    torch.save(old_names, Path(torch.hub.get_dir(), "checkpoints", Path(default.url).name))
    model, about = weights.pretrained(backbone, 4)
    assert str(default) in about["source"]
    loaded = model.state_dict()
    assert all(loaded[name].equal(state[name]) for name in state if "classifier" not in name)


def features(backbone, size, source, images, **options):
    model, _ = weights.pretrained(backbone, 2, size, source, **options)
    return model.eval().forward_features(images)[:, 0]


@torch.no_grad()
def test_dinov2_from_the_hub_or_from_a_file_gives_the_features_of_transformers():
    transformers = pytest.importorskip("transformers")
    from_hub("facebook/dinov2-small")
    file = from_hub("timm/vit_small_patch14_dinov2.lvd142m")
    images = torch.randn(2, 3, 112, 112, generator=torch.Generator().manual_seed(0))
    want = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")(images).pooler_output
    for source in ("hf:facebook/dinov2-small", file):
        torch.testing.assert_close(features(DINO, 112, source, images), want, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="multiple of 14"):
        weights.pretrained(DINO, 2, 32, "hf:facebook/dinov2-small")
    with pytest.warns(match="--image-size 32 is no multiple"):
        weights.pretrained(DINO, 2, 32, file)


@torch.no_grad()
def test_dinov2_with_registers_gives_the_features_of_transformers_and_keeps_its_registers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
    theirs = transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**sizes))
    theirs.embeddings.position_embeddings.normal_(), theirs.embeddings.register_tokens.normal_()
    images, state = torch.randn(2, 3, 112, 112), theirs.eval().state_dict()
    model = backbones.build("timm:vit_small_patch14_reg4_dinov2", 2, 112).eval()
    weights.load_backbone(model, state, "file")
    want = theirs(images).pooler_output
    torch.testing.assert_close(model.forward_features(images)[:, 0], want, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="has register tokens"):
        weights.load_backbone(backbones.build(DINO, 2, 28), state, "file")


def test_hub_weights_never_take_a_guessed_normalisation(tiny, monkeypatch, capsys):
    safetensors.torch.save_file(models.build("any", 3).state_dict(), "model.safetensors")

    def offline(repo, name):
        if name == "config.json":
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    assert "--mean and --std" in refusal(f"{QUICK} --weights hf:some/model", capsys)
    cli(
        f"{QUICK} --weights hf:some/model --mean 0.5 0.5 0.5 --std 1 1 1 --train-blocks 1 --out run"
    )
    assert "--train-blocks has no effect" in notes("run")
    assert "more than once" in refusal("--stage eval --checkpoint a.pt --checkpoint=b.pt", capsys)


@pytest.mark.parametrize("backbone", ["seresnet50", "resnet50"])
def test_a_resnet_with_timms_weights_gives_timms_outputs(backbone):
    torch.manual_seed(0)
    # timm starts each block's last norm at zero, which would hide the block from this test.
    theirs = timm.create_model(backbone, num_classes=4, zero_init_last=False).eval()
    safetensors.torch.save_file(theirs.state_dict(), "weights.safetensors")
    ours, _ = weights.pretrained(backbone, 4, weights="weights.safetensors")
    ours.fc = theirs.fc
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(ours.eval()(images), theirs(images), rtol=1e-4, atol=1e-4)


def test_a_timm_vit_has_its_own_normalisation_any_size_and_frozen_early_blocks():
    model, about = weights.pretrained("timm:vit_tiny_patch16_224", 4, 48, weights="none")
    assert about["mean"] == about["std"] == [0.5] * 3
    assert model(torch.zeros(1, 3, 48, 48)).shape == (1, 4)
    models.freeze_early_blocks(model, 1)
    final = ("blocks.11.", "norm.", "head.")
    assert all(p.requires_grad == name.startswith(final) for name, p in model.named_parameters())


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "deit_tiny_distilled_patch16_224"])
def test_other_vits_load_from_a_file_with_imagenets_normalisation_and_freeze(name):
    theirs = timm.create_model(name, img_size=32)
    torch.save(theirs.state_dict(), "weights.pth")
    model, about = weights.pretrained(f"timm:{name}", 4, 32, weights="weights.pth")
    assert model.blocks[3].mlp.fc1.weight.equal(theirs.blocks[3].mlp.fc1.weight)
    assert (about["mean"], about["std"]) == (models.IMAGENET_MEAN, models.IMAGENET_STD)
    models.freeze_early_blocks(model, 1)
    final = ("blocks.11.", "norm.", "fc_norm.", "head")
    assert all(p.requires_grad == name.startswith(final) for name, p in model.named_parameters())


@pytest.mark.parametrize(
    "backbone", ["efficientnet_b4", "timm:efficientnet_b0", "timm:mobilenetv3_small_100"]
)
def test_a_new_head_starts_near_chance(backbone):
    torch.manual_seed(0)
    logits = backbones.build(backbone, 4, 64)(torch.randn(8, 3, 64, 64))
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(8) % 4)
    assert loss.item() == pytest.approx(np.log(4), abs=0.15)


def test_the_hubs_own_reason_is_kept(monkeypatch):
    def gated(*_):
        raise OSError("401 Client Error.\n\nAccess to this model is restricted. Please log in.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", gated)
    with pytest.raises(OSError, match="Please log in"):
        weights.pretrained("resnet18", 4, weights="hf:some/model")


def test_a_hub_backbone_loads_from_its_local_configuration(monkeypatch):
    Path("config.json").write_text('{"architecture": "resnet10t", "pretrained_cfg": {}}')
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: "./config.json")
    checkpoint("model.pt", "timm:resnet10t")
    torch.save(torch.load("model.pt") | {"backbone": "timm:hf-hub:some/model"}, "model.pt")
    assert checkpoints.load_model("model.pt")[0](torch.zeros(1, 3, 32, 32)).shape == (1, 4)


@pytest.mark.parametrize(
    "name, backbone, size, expected",
    [
        ("whole_model", "resnet18", 32, "saved.state_dict()"),
        ("mean_pooled_vit", "timm:vit_tiny_patch16_224", 224, "fc_norm"),
        ("inception", "inception_v3", 96, "timm:inception_v3"),
    ],
)
def test_weights_that_do_not_fit_are_refused_for_the_right_reason(name, backbone, size, expected):
    getattr(inputs, name)()
    (file,) = Path().glob("w.pt*")
    with pytest.raises(train.INPUT_ERRORS, match=re.escape(expected)):
        weights.pretrained(backbone, 4, size, str(file))
    if name == "inception":
        weights.pretrained(expected, 4, size, str(file), normalised=True)
    file.unlink()


@pytest.mark.parametrize(
    "name, backbone",
    [
        ("dinov3_from_meta", "vit_small_patch16_dinov3"),
        ("swin_at_another_size", "swin_tiny_patch4_window7_224"),
    ],
)
def test_a_file_loads_as_timm_loads_it(name, backbone):
    getattr(inputs, name)()
    model, _ = weights.pretrained(f"timm:{backbone}", 4, 64, "w.pth")
    overlay = {"file": "w.pth", "num_classes": 0}
    want = timm.create_model(
        backbone, True, pretrained_cfg_overlay=overlay, img_size=64
    ).state_dict()
    assert len(want) > 160 and all(model.state_dict()[key].equal(want[key]) for key in want)
    os.remove("w.pth")


@pytest.mark.parametrize("name", ["iformer_t", "flexivit_small", "deit3_small_patch16_224"])
def test_timms_own_files_give_the_weights_that_timm_loads(name):
    state = timm.create_model(name).state_dict()
    as_meta = {re.sub(r"ls(\d)\.gamma", r"gamma_\1", key): value for key, value in state.items()}
    torch.save(as_meta if "deit" in name else state, "w.pth")
    model, _ = weights.pretrained(f"timm:{name}", 4, 64, "w.pth", normalised=True)
    sized = {} if "iformer" in name else {"img_size": 64}
    theirs = timm.create_model(
        name, True, pretrained_cfg_overlay={"file": "w.pth", "custom_load": False}, **sized
    )
    want = models.body(theirs, theirs.state_dict())
    assert all(model.state_dict()[key].equal(value) for key, value in want.items())
    os.remove("w.pth")
