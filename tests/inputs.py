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


# Ordinary data, which no guard may drop


def on_black(size, box, shape="ellipse"):
    mask, whole = Image.new("L", size), Image.new("RGB", size)
    getattr(ImageDraw.Draw(mask), shape)(box, fill=255)
    whole.paste(scene().resize(size), mask=mask)
    return whole


def black_surround():
    discs = [still(f"{i}.png", on_black((192, 128), (36, 4, 156, 124))) for i in range(40)]
    sheet("path,label,patient", [[path, i % 4, i] for i, path in enumerate(discs)])


def one_letterboxed():
    wide = still("wide.png", on_black((256, 144), (56, 0, 200, 144), "rectangle"))
    sheet("path,label,patient", [*pairs(), [wide, 1, 99]])


def small_subject():
    boxes = itertools.cycle([(26, 26, 44, 44), (0, 0, 71, 71), (0, 0, 71, 71)])
    paths = [still(f"{i}.png", on_black((71, 71), next(boxes))) for i in range(40)]
    sheet("path,label,patient", [[path, i % 4, i] for i, path in enumerate(paths)])


def _in_folders(*names):
    for patient in range(10 * len(names)):
        still(f"d/{names[patient % len(names)]}/patient_{patient}.png")


def normal_beside_mayo():
    _in_folders("Normal", "Mayo 1", "Mayo 2", "Mayo 3")


def misspelt_class():
    _in_folders("mild", "moderate", "sever")


def named_folders():
    _in_folders("healthy", "early", "advanced")


def numbered_names():
    _in_folders("0_normal", "1_mild", "2_severe")


def _with_code(code):
    sheet(
        "path,label,patient", [[path, code if n > 18 else grade, n] for path, grade, n in pairs()]
    )


def negative_code():
    _with_code(-1)


def stray_code():
    _with_code(7)


def none_is_a_grade():
    names = ["None", "mild", "moderate", "severe"]
    sheet("path,label,patient", [[path, names[grade], n] for path, grade, n in pairs()])


def no_header():
    Path("t.csv").write_text("".join(f"{path},{grade}\n" for path, grade, _ in pairs()))


def late_label():
    items = ",".join(f"item_{i}" for i in range(20))
    rows = [[patient, path, *[0] * 20, grade] for path, grade, patient in pairs()]
    sheet(f"patient,file,{items},final_grade", rows)


def two_of_each():
    rows = pairs(name="img/{patient}_{i}.png")
    rows = [[Path(path).name, path, grade, n, "Smith"] for path, grade, n in rows]
    sheet("filename,filepath,label,Patient ID,Patient name", rows)


def dev_split():
    splits = ["train"] * 24 + ["dev"] * 8 + ["test"] * 8
    sheet("image_id,label,patient,split", [[*row, splits[i]] for i, row in enumerate(pairs())])


def quality_in_words():
    rows = [[*row, "good" if i % 3 else "poor"] for i, row in enumerate(pairs())]
    sheet("path,label,patient,quality", rows)


def second_table():
    rows = [[i, *row] for i, row in enumerate(pairs())]
    sheet(",file,age,patient", rows[:32], "train.csv")
    sheet(",file,age,patient", rows[32:], "test.csv")


def unlabelled_and_missing():
    rows = pairs()
    for row in rows[:30:10]:
        row[1] = ""
    for path, *_ in rows[-4:]:
        os.remove(path)
    sheet("path,label,patient", rows)


def several_faults():
    rows = pairs()
    rows[5][1], rows[9][1] = "Not seen", 99
    sheet("Bild,Befund,Fall", [*rows, ["gone.png", 1, 41]])


def limuc():
    """As published, with each frame a second time under its patient."""
    for patient in range(24):
        part = "test_set" if patient < 4 else "train_and_validation_sets"
        image, name = scene(), f"Mayo {patient % 4}/UC_patient_{patient}_1.bmp"
        still(f"d/{part}/{name}", image)
        still(f"d/patient_based_classified_images/{patient}/{name}", image)


def hyperkvasir():
    """As published, with findings that are neither grades nor views."""
    views = [f"quality-of-mucosal-views/{name}" for name in ("bbps-0-1", "bbps-2-3")]
    grades = [f"pathological-findings/ulcerative-colitis-grade-{n}" for n in (1, 2, 3, "1-2")]
    folders = [*views, *grades, "pathological-findings/polyps", "anatomical-landmarks/cecum"]
    for i in range(80):
        name = f"{i:08x}-0000-4000-8000-000000000000.jpg"
        still(f"d/labeled-images/lower-gi-tract/{folders[i % 8]}/{name}")
    sheet("Video file,Organ,Finding,Classification", [], "d/labeled-images/image-labels.csv")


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
