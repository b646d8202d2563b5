"""The advice for backbones, weights, checkpoints and GPUs. The hub and the GPU are stand-ins."""

import shutil
import urllib.error
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import inputs
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from advice import PASTE, case, edit, follow, for_each, frames, model, scored, tiny_weights
from support import (
    ORDINARY,
    QUICK,
    TINY,
    checkpoint,
    from_hub,
    graded,
    read_json,
    rows,
    same_weights,
    tiny_model,
)

import models
from harness import devices
from harness.networks import backbones, cuda_graph, weights
from harness.settings import Settings

FEW = "--stage mes --protocol std-a --data few --epochs 1 --image-size 32"
STILL = "--optimizer adamw --lr 1e-12"  # so that training leaves the weights as they are
RANDOM = f"{FEW} {STILL} --weights none"
TUNE = "--stage mes --protocol std-a --epochs 1 --data new"
DINO = "timm:vit_small_patch14_dinov2"


@pytest.fixture
def few():
    """Twelve frames, for tests that train a real network."""
    graded("few", (6, 6))


@pytest.fixture
def hub(monkeypatch):
    """The hub's repositories are folders in hub/, and torchvision's server is out of reach."""

    def download(repo_id, filename, **_):
        if not (file := Path("hub", repo_id, filename)).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("not found")
        return str(file)

    def offline(*_, **__):
        raise urllib.error.URLError("no network")

    def publish(repo, state, config="{}"):
        Path("hub", repo).mkdir(parents=True)
        safetensors.torch.save_file(state, Path("hub", repo, "model.safetensors"))
        if config:
            Path("hub", repo, "config.json").write_text(config)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    return publish


def assert_starts_from(state):
    """The saved model's first layer is that of `state`."""
    trained = torch.load("out/model.pt")["state_dict"]
    name = next(name for name, value in trained.items() if value.ndim == 4)
    torch.testing.assert_close(trained[name], state[name], atol=1e-6, rtol=0)


# Backbones


@pytest.mark.parametrize(
    "flags, advice, backbone, size",
    [
        ("--backbone resnet", "a torchvision name such as resnet50", "resnet50", 32),
        ("--backbone resnet10t", "timm:NAME", "timm:resnet10t", 32),
        ("--backbone timm:resnet10", "Check the name", "timm:resnet10t", 32),
        ("--backbone inception_v3 --image-size 75", "timm:inception_v3", "timm:inception_v3", 75),
        ("--backbone timm:inception_v3", "--image-size", "timm:inception_v3", 75),
        ("--backbone googlenet", "another backbone", "mobilenet_v2", 32),
        ("--backbone squeezenet1_1", "Choose another", "mobilenet_v2", 32),
        ("--backbone vit_b_32 --image-size 48", "a multiple of 32", "vit_b_32", 32),
        ("--backbone alexnet", "Try 224", "alexnet", 224),
    ],
)
def test_a_backbone_that_cannot_be_built(flags, advice, backbone, size, few, capsys):
    follow(capsys, f"{RANDOM} {flags}", advice, f"+ --backbone {backbone} --image-size {size}")
    config = read_json("out/config.json")
    assert (config["backbone"], config["image_size"]) == (backbone, size)
    shutil.rmtree("out")  # some of these take a gigabyte


def test_a_head_that_cannot_train_alone(few, monkeypatch, capsys):
    def with_a_last_step(classes, pretrained):
        return torch.nn.Sequential(*tiny_model("any", classes), torch.nn.LogSoftmax(dim=1))

    monkeypatch.setitem(models.OWN_BACKBONES, "mine", with_a_last_step)
    follow(capsys, f"{FEW} --backbone mine --freeze", "leave out --freeze", "- --freeze")
    assert torch.load("out/model.pt")["backbone"] == "mine"


# Downloads


@pytest.mark.parametrize("way", ["timm", "cache", "file", "hub", "plain"])
def test_imagenet_weights_that_cannot_be_downloaded(way, few, hub, capsys):
    state = timm.create_model("mobilenetv2_100").state_dict()
    hub("timm/mobilenetv2_100.ra_in1k", state)
    if way != "timm":
        state = torchvision.models.mobilenet_v2().state_dict()
        hub("our/weights", state)
        torch.save(state, "w.pth")
    url = torchvision.models.get_model_weights("mobilenet_v2").DEFAULT.url
    cache = Path("torch", "hub", "checkpoints")
    advice, step = {
        "timm": ("--backbone timm:mobilenetv2_100.ra_in1k", PASTE),
        "cache": (f"Copy {url} into {cache}", lambda: shutil.copy("w.pth", cache / Path(url).name)),
        "file": ("--weights FILE", "+ --weights w.pth"),
        "hub": ("--weights hf:OWNER/NAME", "+ --weights hf:our/weights"),
        "plain": ("pass other --weights", "+ --weights w.pth"),
    }[way]
    layer = "--plain" if way == "plain" else ""
    follow(capsys, f"{FEW} --backbone mobilenet_v2 {STILL} {layer}", advice, step)
    assert_starts_from(state)


def test_no_name_is_offered_that_timm_lacks(few, hub, capsys):
    state = timm.create_model("mobilenetv3_small_100").state_dict()
    hub("timm/mobilenetv3_small_100.lamb_in1k", state)
    line = f"{FEW} --backbone mobilenet_v3_small {STILL}"
    follow(capsys, line, "--backbone timm:NAME", "+ --backbone timm:mobilenetv3_small_100")
    assert_starts_from(state)
    assert all(map(timm.is_model, weights._ON_THE_HUB.values()))


@pytest.mark.parametrize("flags", ["--backbone timm:resnet10t", "--backbone mobilenet_v2"])
def test_random_weights_stand_in_when_asked(flags, few, hub, capsys):
    follow(capsys, f"{FEW} {STILL} {flags}", "--weights none", PASTE)
    assert read_json("out/config.json")["weights_source"] == "none (random)"


@pytest.mark.parametrize(
    "repo, advice, flags, mean",
    [
        ("our/typo", "Check the name", "--weights hf:our/whole", 0.485),
        ("our/part", "pass --mean and --std", "--mean 0.5 0.5 0.5 --std 1 1 1", 0.5),
    ],
)
def test_a_file_that_the_hub_does_not_give(repo, advice, flags, mean, tiny, hub, capsys):
    state = tiny_model("any", 3).state_dict()
    hub("our/whole", state)
    hub("our/part", state, config=None)
    follow(capsys, f"{QUICK} {STILL} --weights hf:{repo}", advice, f"+ {flags}")
    assert_starts_from(state)
    assert torch.load("out/model.pt")["mean"][0] == mean


def test_a_damaged_normalisation_from_the_hub(tiny, hub, capsys):
    hub("our/model", tiny_model("any", 3).state_dict(), '{"pretrained_cfg": {"mean": [128, 0, 0]}}')
    restore = edit("hub/our/model/config.json", "128", "0.5")
    follow(capsys, f"{QUICK} --weights hf:our/model", "Restore the file", restore)
    assert torch.load("out/model.pt")["mean"] == [0.5, 0, 0]


def test_timms_weights_go_with_timms_backbone(few, hub, capsys):
    hub("timm/mobilenetv2_100.ra_in1k", state := timm.create_model("mobilenetv2_100").state_dict())
    given = "--weights hf:timm/mobilenetv2_100.ra_in1k"
    line = f"{FEW} {STILL} --backbone mobilenet_v2 {given}"
    follow(capsys, line, "--backbone timm:mobilenetv2_100.ra_in1k", PASTE, f"- {given}")
    assert_starts_from(state)


# Files of weights


def test_dinov2_from_reports_to_a_model(capsys):
    """The three refusals on the way to the recipe for labels of whole videos."""
    from_hub("facebook/dinov2-small")
    inputs.sheet("path,label,patient", [[inputs.clip(f"{i}.mp4", 2), i % 2, i] for i in range(6)])
    line = "--stage mes --data t.csv --epochs 1 --image-size 42"
    source = "--weights hf:facebook/dinov2-small"
    follow(capsys, f"{line} --out a", f"--freeze --backbone {DINO} {source}", PASTE)
    line += f" --freeze {source}"
    follow(capsys, f"{line} --backbone resnet18 --out b", f"--backbone {DINO}", PASTE)
    line += f" --backbone {DINO} --image-size 32 --out c"
    follow(capsys, line, "a multiple of 14", "+ --image-size 42")
    assert same_weights("a/model.pt", "b/model.pt") and same_weights("a/model.pt", "c/model.pt")


def test_weights_with_registers_go_with_such_a_backbone(few, capsys):
    with_registers = "timm:vit_small_patch14_reg4_dinov2"
    torch.save(state := backbones.build(with_registers, 2, 42).state_dict(), "w.pth")
    line = f"{FEW} --freeze --image-size 42 --backbone {DINO} --weights w.pth"
    follow(capsys, line, f"--backbone {with_registers}", PASTE)
    assert_starts_from(state)


@pytest.mark.parametrize(
    "advice, mean",
    [
        ("--mean 0.5 0.5 0.5 --std 0.5 0.5 0.5", [0.5, 0.5, 0.5]),
        ("--mean 0.485 0.456 0.406 --std 0.229 0.224 0.225", [0.485, 0.456, 0.406]),
    ],
)
def test_an_unknown_normalisation(advice, mean, few, capsys):
    backbone = "timm:vit_tiny_patch16_224"
    torch.save(backbones.build(backbone, 2, 32).state_dict(), "w.pth")
    follow(capsys, f"{FEW} --backbone {backbone} --weights w.pth", advice, PASTE)
    assert torch.load("out/model.pt")["mean"] == mean


def test_the_five_files_need_a_vits_own_size(few, monkeypatch, capsys):
    def small_vit(backbone, classes, size):
        return torchvision.models.VisionTransformer(size, 16, 1, 1, 8, 8, num_classes=classes)

    monkeypatch.setattr(models, "build", small_vit)
    torch.save(state := small_vit("any", 2, 224).state_dict(), "w.pth")
    line = f"{FEW} --plain {STILL} --weights w.pth"
    follow(capsys, line, "need 224", "+ --image-size 224")
    assert_starts_from(state)


@pytest.mark.parametrize(
    "spoil, advice",
    [
        (lambda name, value: (f"ema.{name}", value), "save its tensors without that prefix"),
        (lambda name, value: (name, value * torch.nan), "Pass another file"),
        (lambda name, value: (name, value[None]), "Pass weights of this very backbone"),
        (lambda name, value: (name, value * 0 + 3e38), "Check --weights"),
    ],
)
def test_a_file_that_cannot_be_used(spoil, advice, tiny, capsys):
    state = tiny_model("any", 3).state_dict()
    torch.save(state, "good.pth")
    torch.save(dict(spoil(*entry) for entry in state.items()), "bad.pth")
    follow(capsys, f"{TINY} --data set --freeze --weights bad.pth", advice, "+ --weights good.pth")
    assert_starts_from(state)


# Checkpoints


@pytest.mark.parametrize(
    "stage, flags, size", [("quality", "", 32), ("mes", "--image-size 48", 48)]
)
def test_a_checkpoints_backbone_takes_a_new_head(stage, flags, size, few, capsys):
    classes = ["noisy", "clean"] if stage == "quality" else [0, 1]
    checkpoint("old.pt", "mobilenet_v2", classes, stage=stage)
    line = f"--stage mes --protocol std-a --data few --epochs 1 {STILL} --checkpoint old.pt {flags}"
    advice = f"--weights old.pt --backbone mobilenet_v2 --image-size {size}"
    follow(capsys, line, advice, PASTE, "- --checkpoint old.pt")
    assert_starts_from(torch.load("old.pt")["state_dict"])
    saved = torch.load("out/model.pt")
    assert (saved["classes"], saved["image_size"]) == ([0, 1], size)


def test_a_checkpoint_as_weights_names_its_backbone(few, capsys):
    checkpoint("old.pt", "mobilenet_v2")
    line = f"{FEW} {STILL} --weights old.pt --backbone resnet18"
    follow(capsys, line, "--backbone mobilenet_v2", PASTE)
    assert_starts_from(torch.load("old.pt")["state_dict"])


def new_frames():
    graded("new", prefix="patient_9")


def plain_weights():
    new_frames()
    tiny_weights()


test_checkpoints = for_each(
    case(
        f"{TUNE} --image-size 32 --weights cv",
        str(Path("cv/fold-0/model.pt")),
        "+ --weights cv/fold-0/model.pt",
        given=new_frames,
        then=frames(60),
    ),
    case(
        f"{TUNE} --checkpoint run --backbone resnet18",
        "Leave that flag out.\n",
        "- --backbone resnet18",
        given=new_frames,
        then=model("backbone", "convnext_tiny"),
    ),
    case(
        "--stage predict --checkpoint run --data set --classes a,b,c",
        "Leave that flag out.\n",
        "- --classes a,b,c",
        then=scored(60),
    ),
    case(
        f"{TUNE} --checkpoint cv",
        str(Path("cv/fold-0/model.pt")),
        "+ --checkpoint cv/fold-0/model.pt",
        given=new_frames,
        then=frames(60),
    ),
    case(
        f"{TUNE} --image-size 32 --checkpoint start.pth",
        "go to --weights",
        "- --checkpoint start.pth",
        "+ --weights start.pth",
        given=plain_weights,
        then=frames(60),
    ),
    case(
        "--stage predict --checkpoint start.pth --data set",
        "Pass a run's model.pt",
        "+ --checkpoint run/model.pt",
        given=tiny_weights,
        then=scored(60),
    ),
)


# GPUs


@pytest.fixture
def one_gpu(tiny, monkeypatch):
    """A command for cuda gets as far as taking the GPU, which is an old one."""
    monkeypatch.setattr(models, "find_device", torch.device)
    monkeypatch.setattr(models, "best_precision", lambda device: "fp32")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GTX 1080 Ti")


def gpu_that(monkeypatch, fails):
    real = torch.ones

    def ones(*size, device=None, **options):
        if device == "cuda" and fails:
            raise RuntimeError("CUDA error: no kernel image is available for execution")
        return real(*size, **options)

    monkeypatch.setattr(torch, "ones", ones)


@pytest.mark.parametrize("processes", ["1", "2"])
def test_the_cpu_stands_in_for_unusable_gpus(processes, one_gpu, monkeypatch, capsys):
    gpu_that(monkeypatch, fails=True)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", processes)
    follow(capsys, f"{QUICK} --device cuda", "--device cpu", PASTE)
    assert read_json("out/config.json")["device"] == "cpu"


def test_the_cpu_grades_what_the_gpu_has_no_room_for(one_gpu, monkeypatch, capsys):
    def no_room(*_):
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr(devices, "_take_gpu", no_room)
    line = f"--stage predict --checkpoint {checkpoint('model.pt')} --data set --device cuda"
    follow(capsys, line, "--device cpu", PASTE)
    assert len(rows("out/predictions.csv")) == 60


def test_as_many_processes_as_gpus_are_accepted(one_gpu, monkeypatch):
    gpu_that(monkeypatch, fails=False)
    taken, args = [], Settings(device=torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="--nproc-per-node 1"):
        devices.set_up(args)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    devices.set_up(args)
    assert taken == [0]


def test_a_run_goes_on_without_the_graph_that_broke_the_gpu(finished, monkeypatch, capsys):
    def broken(model, sample):
        raise RuntimeError("operation failed due to a previous error during capture")

    def as_on_a_gpu(model, args, real=cuda_graph.accelerate):
        return real(model, replace(args, device=torch.device("cuda")))

    monkeypatch.setattr(cuda_graph, "accelerate", as_on_a_gpu)
    monkeypatch.setattr(cuda_graph, "record_graph", broken)
    monkeypatch.setattr(cuda_graph, "_is_stuck", lambda device: True)
    follow(capsys, ORDINARY, "--no-cuda-graph, and with --resume", "+ --no-cuda-graph --resume")
    assert same_weights("out/model.pt", "run/model.pt")
