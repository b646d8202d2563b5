"""Made-up data sets with one awkward trait each. A function writes its set into the current folder.

Tests get them through the `case` fixture, by name. A table is t.csv unless it says otherwise.
"""

import csv
import itertools
import os
from pathlib import Path

import av
import numpy as np
import timm
import torch
import torchvision
from PIL import Image, ImageDraw, ImageOps

_numbers = itertools.count()


def restart():
    global _numbers
    _numbers = itertools.count()


def scene(side=48):
    """Coloured blotches, different with every call."""
    rng = np.random.default_rng(next(_numbers))
    return Image.fromarray(rng.integers(50, 200, (6, 6, 3), np.uint8)).resize((side, side))


def still(name, image=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image or scene()).save(name)
    return name


def clip(name, frames=4, draw=scene, codec="mpeg4", options=None):
    """A video with two frames a second."""
    Path(name).parent.mkdir(exist_ok=True)
    with av.open(name, "w") as file:
        width, height = draw().size
        stream = file.add_stream(codec, 2, options, width=width, height=height, bit_rate=400_000)
        for _ in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_image(draw())))
        file.mux(stream.encode())
    return name


def sheet(header, rows, name="t.csv", encoding="utf-8", delimiter=","):
    with open(name, "w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header.split(","), *rows])


def cohort(patients=range(1, 41), each=4, name="p{patient:02}_{i}.png", grades=4):
    """Rows of [path, grade, patient]."""
    rows = []
    for patient, i in itertools.product(patients, range(each)):
        grade = (patient - 1) % grades
        rows.append([still(name.format(patient=patient, i=i, grade=grade)), grade, patient])
    return rows


def pairs(**options):
    return cohort(range(1, 21), 2, **options)


# Patients and splits


def ordinary():
    sheet("path,label,patient", cohort())


def no_patient():
    cohort(name="d/Mayo {grade}/case{patient}_frame{i}.png")


def unused_patient_column():
    sheet("path,label,study_id", cohort())


def unused_split():
    rows = [[*row, "train" if row[2] <= 28 else "test"] for row in cohort()]
    sheet("path,label,patient,cohort", rows)


def some_patients_missing():
    rows = cohort()
    sheet("path,label,patient", [row if "_0." in row[0] else [*row[:2], ""] for row in rows])


def id_spellings():
    rows = cohort()
    for row in rows[1::2]:
        row[2] = f"{row[2]:03}"
    sheet("path,label,patient", rows)


def copies():
    rows = []
    for number in range(40):
        image, grade = scene(), number % 4
        for name in (f"A{number}", f"B{number}"):
            rows.append([still(f"{name}.png", image), grade, name])
        for i, variant in enumerate([image, ImageOps.flip(image), image.rotate(5)]):
            still(f"rf/{grade}/img{number}_jpg.rf.{3 * number + i:032x}.jpg", variant)
    sheet("path,label,patient", rows)


def named_splits_overlap():
    splits = itertools.cycle(["train", "train", "val", "test"])
    sheet("path,label,patient,split", [[*row, next(splits)] for row in cohort()])


def seen_frames():
    sheet("path,label,patient", rows := cohort())
    sheet("path,label,patient", rows + cohort(range(41, 45)), "grown.csv")


def review_of_test_frames():
    rows = [
        [path, grade, f"MRN4417{patient:03}", "train" if patient <= 32 else "test"]
        for path, grade, patient in cohort(name="Quillfeather_{patient}_{i}.png")
    ]
    sheet("path,label,patient,split", rows)


def patients_as_grades():
    cohort(range(10, 18), name="patients/{patient}/{i}.png")


def missing_grade():
    sheet("path,label,patient", [row for row in cohort() if row[1] != 2])
    cohort(range(101, 110), 1, "d/{grade}/patient_{patient}.png", grades=3)


# Pictures and videos


def recorded():
    """A recorder's screen, with a name in its panel."""
    whole = Image.new("RGB", (320, 128), (12, 12, 12))
    whole.paste(scene(128), (192, 0))
    ImageDraw.Draw(whole).text((6, 6), "QUILLFEATHER\nMRN 4417002", "white")
    return whole


def screens():
    sheet("path,label,patient", [[still(f"s{i}.png", recorded()), i % 4, i] for i in range(120)])
    for number in range(4):
        clip(f"videos/{number}.mp4", 12, recorded)


def twelve_bits():
    for i in range(40):
        encoder = av.CodecContext.create("png", "w")  # Pillow writes no 16-bit colour
        encoder.width, encoder.height, encoder.pix_fmt = 48, 48, "rgb48be"
        frame = av.VideoFrame.from_ndarray(np.asarray(scene(), np.uint16) << 4, "rgb48be")
        os.makedirs(f"d/{i % 4}", exist_ok=True)
        (packet,) = encoder.encode(frame) + encoder.encode()
        Path(f"d/{i % 4}/patient_{i}.png").write_bytes(bytes(packet))


def video_labels():
    rows = [[clip(f"v{i}.mp4", 12), i % 4, 100 + i] for i in range(8)]
    sheet("path,label,patient", rows)
    sheet("path,label,patient", [*rows, [still("still.png"), 0, 200]], "mixed.csv")


def odd_colour_tag():
    clip("a.mp4")
    clip("b.mp4", codec="libx264", options={"x264-params": "colormatrix=YCgCo"})
    clip("c.mp4")


def dicom_stills():
    for i in range(40):
        Path(f"{i}.dcm").write_bytes(bytes(128) + b"DICM" + bytes([i] * 99))
    sheet("path,mayo,patient", [[f"{i}.dcm", i % 4, i] for i in range(40)])


# Hospitals' tables


def mayo_as_bbps():
    sheet("path,mayo,patient", cohort())


def segments():
    rows = [[clip(f"{i}.mp4"), i, i % 4 // 2, i % 4, 0] for i in range(16)]
    sheet("path,patient,Rectum,Sigmoid colon,Right colon", rows)


def procedure_is_a_type():
    rows = []
    for patient in range(16):
        for date, grade in {"2021-03-01": patient % 4, "2022-03-01": 0}.items():
            rows.append([clip(f"{patient}_{date}.mp4"), patient, "Colonoscopy", date, grade])
    sheet("File,MRN,Procedure,Date,MES", rows)


def missing_code():
    rows = [[*row, row[1], 99 if "_1." in row[0] else row[1]] for row in pairs()]
    sheet("path,r1,patient,r2,r3", rows)


def codes_from_one():
    sheet("path,mayo,patient", [[path, grade + 1, patient] for path, grade, patient in pairs()])


def ungradable():
    rows = pairs()
    for row, words in zip(rows[::9], ["Not seen", "1-2", "II", "UNK"], strict=False):
        row[1] = words
    sheet("path,mayo,patient", rows)


def redcap():
    names, rows = (
        ["0 - Normal", "1 - Mild (red)", "2 - Moderate (friable, eroded)", "3 - Severe"],
        [],
    )
    for path, grade, patient in pairs():
        if "_0." in path:
            rows.append([patient, "", 50, "", ""])
        rows.append([patient, "image", "", path, names[grade]])
    sheet("record_id,redcap_repeat_instrument,age,image_file,mayo", rows)


def quality_codes():
    sheet("path,rating,patient", pairs(grades=3))


def label_without_its_video():
    splits = ["train"] * 8 + ["val"] * 4 + ["test"] * 4
    rows = [[clip(f"{i}.mp4"), i % 4, i, i, split] for i, split in enumerate(splits)]
    rows.append([clip("long.mp4", 1200), 0, "L", "L", "test"])
    rows.append([clip("short.mp4", 6), 3, "L", "L", "test"])
    rows.append([clip("healthy.mp4"), 0, "M", "M", "train"])
    rows.append(["gone.mp4", 3, "M", "M", "train"])
    sheet("path,label,patient,procedure,split", rows)


def merged_cells():
    rows = [[clip(f"{i}.mp4"), i // 2 % 4, "" if i % 2 else i, f"E{i // 2}"] for i in range(8)]
    sheet("path,label,patient,procedure", rows)


def clips_named_mayo():
    cohort(range(1, 21), 3, "{grade}/video_{patient}/mayo_{i:03}/f.jpg")


def readers_hide_the_warnings():
    splits = ["Train"] * 24 + ["Validation"] * 8 + ["Test"] * 8
    rows = [[i, *row, row[1], row[1], splits[i]] for i, row in enumerate(pairs())]
    sheet(",filename,A1,num patient,A2,B1,set_type", rows)


def a_table_for_each_split():
    rows = [row[:2] for row in pairs()]
    for name, part in {"train": rows[:24], "validate": rows[24:32], "test": rows[32:]}.items():
        sheet("Filename,Class", part, f"{name}.csv")


def one_hot():
    rows = [[path, *np.eye(4, dtype=int)[grade]] for path, grade, _ in pairs()]
    sheet("image_name,M0,M1,M2,M3", rows)


def chinese_excel():
    sheet("图像,评分,患者", pairs(), encoding="gbk")


def turkish_excel():
    rows = pairs(name="sağ/{patient}_{i}.png")
    sheet("path,mayo,patient", rows, encoding="cp1254", delimiter=";")


def mean_of_readers():
    sheet("filename,mean,patient", [[path, grade + 0.3, n] for path, grade, n in pairs()])


# Files of weights


def _body(name, **options):
    return timm.create_model(name, num_classes=0, **options).state_dict()


def whole_model():
    torch.save(torchvision.models.resnet18(), "w.pth")


def mean_pooled_vit():
    torch.save({"model": _body("vit_tiny_patch16_224", global_pool="avg")}, "w.pth")


def inception():
    torch.save(torchvision.models.inception_v3(init_weights=False).state_dict(), "w.pth")


def swin_at_another_size():
    torch.save(_body("swin_tiny_patch4_window7_224"), "w.pth")


def dinov3_from_meta():
    renamed = {"reg_token": "storage_tokens", "gamma_1": "ls1.gamma", "gamma_2": "ls2.gamma"}
    tensors = {"mask_token": torch.zeros(1, 384), "rope_embed.periods": torch.ones(16)}
    for name, value in _body("vit_small_patch16_dinov3").items():
        tensors[".".join(renamed.get(part, part) for part in name.split("."))] = value
        for ending in ("bias", "bias_mask") if name.endswith("qkv.weight") else ():
            tensors[name.removesuffix("weight") + ending] = torch.zeros(len(value))
    torch.save(tensors, "w.pth")


# Who is new to a model


def hospital():
    header, first = "path,label,patient", cohort(range(1, 31), 2, "first/{patient}_{i}.png")
    others = cohort(range(101, 131), 2, "others/{patient}_{i}.png")
    sheet(header, first, "first.csv")
    sheet(header, others, "others.csv")
    sheet(header, first + others, "mixed.csv")
    sheet(header, cohort(range(1, 31), 1, "later/{patient}.png"), "later.csv")
    sheet(header, pairs(name="elsewhere/{patient}_{i}.png"), "elsewhere.csv")
    sheet(header, cohort(range(201, 231), 1, "third/{patient}.png"), "third.csv")
