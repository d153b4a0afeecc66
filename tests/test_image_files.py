"""Images as researchers have them: formats, depths, layouts and patients."""

import gzip

import numpy as np
import pandas as pd
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom.pixels import apply_modality_lut, apply_voi_lut

import helpers
from fedlens.errors import FedlensError
from fedlens.federation.site import DemoShare
from fedlens.images.patients import alike_share, owners, refuse_repeats
from fedlens.images.pictures import ImageSource
from fedlens.images.reading import as_images, read_images
from fedlens.images.site_images import ImagePlan, ImageSettings, agree_on_images
from fedlens.simulation.demo import demo_images
from fedlens.simulation.splitting import Cut, split_images

X, Y = demo_images(DemoShare(0, 1))


def folder_of(root, names, images=X):
    for name, image in zip(names, images, strict=False):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / name)
    return root


def classes(images):
    return [images.labels.names[code] if code >= 0 else None for code in images.labels.codes]


def write_dicom(path, stored, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID, file.Modality = pydicom.uid.CTImageStorage, "CT"
    if stored is None:
        file.file_meta = pydicom.dataset.FileMetaDataset()
        file.file_meta.TransferSyntaxUID, file.SOPInstanceUID = pydicom.uid.ExplicitVRLittleEndian, "1.2.3"
        file.SOPClassUID = pydicom.uid.BasicTextSRStorage
    else:
        file.set_pixel_data(stored, tags.pop("kind", "MONOCHROME2"), 16)
    file.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def test_dicom_is_rescaled_and_windowed_as_pydicom_does(tmp_path):
    units = np.random.default_rng(0).integers(-1000, 1000, (12, 12))
    window = dict(WindowCenter=[40, 600], WindowWidth=[400, 2000], RescaleSlope=1)
    first = write_dicom(tmp_path / "a.dcm", (units + 1024).astype(np.uint16), RescaleIntercept=-1024, **window)
    second = write_dicom(tmp_path / "IM0001", units.astype(np.int16), RescaleIntercept=0, **window)
    inverse = write_dicom(tmp_path / "c.dcm", units.astype(np.int16), kind="MONOCHROME1", RescaleIntercept=0, **window)
    file = pydicom.dcmread(first)
    theirs = apply_voi_lut(apply_modality_lut(file.pixel_array, file), file)
    expected = 255 * (theirs - theirs.min()) / np.ptp(theirs)
    for path in (first, second):
        np.testing.assert_allclose(read_images(path).pixels[0][..., 0], expected, atol=0.51)
    np.testing.assert_allclose(read_images(inverse).pixels[0][..., 0], 255 - expected, atol=0.51)
    wide = read_images(first, ImageSource(window=(0.5, 2001))).pixels[0][..., 0]
    np.testing.assert_allclose(wide, (units + 1000) * 255 / 2000, atol=0.51)
    bare = [
        write_dicom(
            tmp_path / f"{shift}.dcm", (units + shift).astype(np.int16), RescaleIntercept=-shift, RescaleSlope=1
        )
        for shift in (0, 1024)
    ]
    for path in bare:
        np.testing.assert_array_equal(read_images(path, ImageSource(bits=12)).pixels[0][..., 0], (units + 1024) >> 4)


@pytest.mark.parametrize("bits", [10, 12, 13, 16])
def test_deep_files_read_as_their_eight_bits(tmp_path, bits):
    grey, colour = X[0], np.stack(X[:3], axis=2)
    deep = {name: (image.astype(np.uint16) << (bits - 8)) + 1 for name, image in (("grey", grey), ("colour", colour))}
    Image.fromarray(deep["grey"]).save(tmp_path / "grey.png")
    tifffile.imwrite(tmp_path / "grey.tif", deep["grey"], byteorder=">")
    tifffile.imwrite(tmp_path / "colour.tif", deep["colour"])
    tifffile.imwrite(tmp_path / "colour big.tif", deep["colour"], byteorder=">")
    tifffile.imwrite(tmp_path / "colour zipped.tiff", deep["colour"], compression="zlib")
    images = read_images(tmp_path)
    assert images.bits.tolist() == [bits] * 5
    for name, pixels in zip(images.names, images.pixels, strict=True):
        np.testing.assert_array_equal(np.squeeze(pixels), colour if "colour" in name else grey, name)


def test_sites_share_one_scale_so_that_a_dark_image_stays_dark(tmp_path):
    def plan_for(*shifts, **settings):
        folder = tmp_path / f"{shifts}{settings}"
        folder.mkdir()
        for number, shift in enumerate(shifts):
            np.savez(folder / f"{number}.npz", x=X[number::2][:200].astype(np.uint16) << shift, y=Y[number::2][:200])
        federation = helpers.federation_of(folder, sorted(folder.glob("*.npz")))
        return agree_on_images(federation, settings=ImageSettings(**settings)).plan, folder

    plan, folder = plan_for(4, 3)
    assert plan.source.bits == 12
    np.testing.assert_array_equal(read_images(folder / "1.npz", plan.source).pixels[..., 0], X[1::2][:200] >> 1)
    with pytest.raises(FedlensError, match="use 12 bits and others 16"):
        plan_for(4, 8)
    assert plan_for(4, 8, bits=16)[0].source.bits == 16


@pytest.mark.parametrize(
    ("folders", "expected", "tested"),
    [
        (["fold_0/a", "fold_0/b", "fold_1/a"], "aba", "000"),
        (["train/a", "val/b", "test/a"], "aba", "001"),
        (["chest/Training/a", "chest/Training/b", "chest/Testing/b"], "abb", "001"),
        (["seg_test/seg_test/a", "seg_train/seg_train/b"], "ab", "10"),
        (["a/test", "a/train", "b/train"], "aab", "100"),
        (["train/a", "train/b", "test"], ["a", "b", None], "001"),
        (["fold_0/test/a", "fold_1/train/b"], "ab", "00"),
        (["test_no", "test_yes"], ["test_no", "test_yes"], "00"),
        (["valid", "invalid"], ["valid", "invalid"], "00"),
        (["train", "car"], ["train", "car"], "00"),
        (["a/front", "a/side", "b/front"], "aab", "000"),
    ],
)
def test_split_folders_are_no_classes(tmp_path, folders, expected, tested):
    names = [f"{folder}/x.png" for folder in folders]
    images = read_images(folder_of(tmp_path, names))
    found = dict(zip(images.names, zip(classes(images), images.tested, strict=True), strict=True))
    assert [found[name] for name in names] == list(zip(expected, map(int, tested), strict=True))


def test_a_test_set_that_comes_with_the_files_is_the_test_part_with_its_patients_other_images(tmp_path):
    names = [f"{'test' if n < 6 else 'train'}/{n % 2}/patient{n // 4}_{n}.png" for n in range(80)]
    source = ImageSource(group=r"patient\d+")
    images = read_images(folder_of(tmp_path, names), source)
    plan = ImagePlan(shape=(8, 8, 1), classes=("0", "1"), seed=0, validation=0.1, test=0.4, source=source)
    held_out = np.array(images.names)[plan.parts(images, plan.persons(images)) == 2]
    assert sorted(held_out) == sorted(names[:8])
    assert sorted(plan.read_labelled(tmp_path)[0].names) == sorted(names[:6])


def test_medmnist_and_kaggles_mnist(tmp_path):
    parts = {"train": slice(0, 20), "val": slice(20, 25), "test": slice(25, 30)}
    arrays = {f"{part}_images": X[rows] for part, rows in parts.items()}
    np.savez(tmp_path / "med.npz", **arrays, **{f"{part}_labels": Y[rows, None] for part, rows in parts.items()})
    for part, rows in (("train", slice(0, 30)), ("t10k", slice(25, 30))):
        for name, array in ((f"{part}-images-idx3-ubyte", X[rows]), (f"{part}-labels-idx1-ubyte", Y[rows])):
            (tmp_path / "kaggle" / name).mkdir(parents=True)
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / "kaggle" / name / name).write_bytes(header + array.astype(np.uint8).tobytes())
    table = pd.DataFrame(X[:30].reshape(30, -1)).add_prefix("pixel").assign(label=Y[:30])
    table.to_csv(tmp_path / "train.csv", index=False)
    for name in ("med.npz", "kaggle", "train.csv"):
        images = read_images(tmp_path / name)
        np.testing.assert_array_equal(images.pixels[..., 0], X[:30])
        assert classes(images) == list(map(str, Y[:30]))
    for name in ("med.npz", "kaggle"):
        np.testing.assert_array_equal(read_images(tmp_path / name, testing=True).pixels[..., 0], X[25:30])
    np.savez(tmp_path / "other.npz", scans=X[:3])
    with pytest.raises(FedlensError, match="it has the arrays 'scans'"):
        read_images(tmp_path / "other.npz")


def test_no_file_is_skipped_without_a_count(tmp_path):
    folder = folder_of(tmp_path / "in", [f"{Y[n] % 2}/{n}.bmp" for n in range(40)])
    (folder / "0/notes.txt").write_text("no image")
    write_dicom(folder / "1/report.dcm", None)
    (folder / "2").symlink_to(folder_of(tmp_path / "elsewhere", ["linked.webp"], X[50:]))
    assert (len(images := read_images(folder)), images.skipped) == (41, ["0/notes.txt", "1/report.dcm"])
    shares = split_images(Cut(folder, ["a", "b"], "iid", tmp_path, 0), ImageSource())
    assert sorted(name for path in shares.values() for name in read_images(path).names) == sorted(images.names)
    federation = helpers.federation_of(tmp_path, list(shares.values()))
    agree_on_images(federation, settings=ImageSettings(validation=0, test=0))
    assert any("Not read: 2 files" in note for note in federation.progress.notes)
    (folder / "0/scan.nii.gz").write_bytes(gzip.compress(b"volume"))
    with pytest.raises(FedlensError, match=r"scan\.nii\.gz is of a format that is not read"):
        read_images(folder)
    whole = write_dicom(tmp_path / "torn.dcm", X[0].astype(np.uint16)).read_bytes()
    for length in range(140, len(whole) - 1, 13):
        (tmp_path / "torn.dcm").write_bytes(whole[:length])
        with pytest.raises(FedlensError, match=r"torn\.dcm is unreadable"):
            read_images(tmp_path / "torn.dcm")
    tifffile.imwrite(tmp_path / "stack.tif", X[:5], photometric="minisblack")
    with pytest.raises(FedlensError, match="it has 5 frames"):
        read_images(tmp_path / "stack.tif")


PEOPLE = np.arange(90) // 3
LAYOUTS = {
    "named": (lambda n, p: f"{p % 2}/patient{p:05}_slice{n % 3}.png", r"patient\d+"),
    "named last": (lambda n, p: f"{n % 2}/{n}-subj_{p}.png", r"subj_(\d+)"),
    "numbered": (lambda n, p: f"{p % 2}/CNV-{1000 + p}-{n % 3}.png", r"^\D*\d+"),
    "class/patient": (lambda n, p: f"{p % 2}/{p}/{n % 3}.png", "folder"),
    "class/scanner/patient": (lambda n, p: f"{p % 2}/scanner{p % 3}/{p}/{n % 3}.png", "folder"),
    "surname/class": (lambda n, p: f"{chr(65 + p // 6)}{chr(97 + p % 6)}x/{n % 2}/{n % 3}.png", "folder"),
    "patient/class": (lambda n, p: f"{100 + p}/{n % 2}/{n % 3}.png", "folder"),
}


def assert_stops_and_groups(path, group, person_of):
    with pytest.raises(FedlensError, match="people have several images") as stop:
        refuse_repeats(images := read_images(path))
    assert len(images.labels.names) == 2
    for value in (group, str(stop.value).split("data.group='")[1].split("' to keep")[0]):
        found = owners(read_images(path, ImageSource(group=value)), value)
        assert len(set(found)) == len(set(zip(found, person_of(images), strict=True))) == 30


@pytest.mark.parametrize("layout", LAYOUTS)
def test_patients_in_names_and_folders(tmp_path, layout):
    name, group = LAYOUTS[layout]
    people = {name(n, p): p for n, p in enumerate(PEOPLE)}
    assert_stops_and_groups(folder_of(tmp_path, people), group, lambda images: map(people.get, images.names))
    with pytest.raises(FedlensError, match="finds no patient for 90 images"):
        owners(read_images(tmp_path), "mrn")


def test_patients_in_a_table_an_array_and_dicom(tmp_path):
    folder_of(tmp_path / "listed", [f"images/{n:03}.png" for n in range(91)])
    for written in ("images/{:03}.png", "images\\{:03}.png", "{:03}"):
        table = pd.DataFrame({"Path": map(written.format, range(90)), "label": PEOPLE % 2, "Patient ID": PEOPLE})
        table.to_csv(tmp_path / "listed/labels.csv", index=False)
        for path in ("listed", "listed/labels.csv"):
            assert_stops_and_groups(tmp_path / path, "patient id", lambda _images: PEOPLE)
            assert read_images(tmp_path / path).skipped == ["images/090.png"]
    (tmp_path / "listed/labels.csv").write_text("path,label\nimages/000.png,sick\nimages/001.png,well\n")
    assert classes(read_images(tmp_path / "listed/labels.csv")) == ["sick", "well"]
    np.savez(tmp_path / "pickled.npz", x=X[:90], patient_id=PEOPLE.astype(object))
    with pytest.raises(FedlensError, match="is a pickle"):
        read_images(tmp_path / "pickled.npz")
    with pytest.raises(FedlensError, match="people have several images"):
        refuse_repeats(read_images(folder_of(tmp_path / "one", [f"a/patient{max(n, 1)}_{n}.png" for n in range(200)])))
    np.savez(tmp_path / "a.npz", x=X[:90], y=PEOPLE % 2, patient=PEOPLE, notes=np.array([{}], object))
    assert_stops_and_groups(tmp_path / "a.npz", "patient", lambda _images: PEOPLE)
    for n, person in enumerate(PEOPLE):
        write_dicom(tmp_path / f"scans/{n // 45}/IM{n:03}", X[n].astype(np.uint16), PatientID=f"A{person}")
    assert_stops_and_groups(tmp_path / "scans", "PatientID", lambda _images: PEOPLE)


@pytest.mark.parametrize(
    "name",
    [
        lambda n: f"{n % 3}/{n // 3}.png",
        lambda n: f"{n % 3}/{n // 3}_small.png",
        lambda n: f"{n % 3}/{n % 3}_{n}.png",
        lambda n: f"{n % 3}/ISIC_{n:07}.png",
        lambda n: f"{n % 3}/patient{n}_front.png",
        lambda n: f"{n % 3}/scanner{n % 2}/{n}.png",
    ],
)
def test_ordinary_names_are_no_sign_of_repeats(tmp_path, name):
    assert refuse_repeats(read_images(folder_of(tmp_path, map(name, range(90))))) is None


def test_jittered_copies_are_found_and_one_shape_in_many_places_is_not():
    rng = np.random.default_rng(0)
    large = np.stack([np.asarray(Image.fromarray(image).resize((32, 32))) for image in X[:400]])
    copies = np.stack([np.roll(image, rng.integers(-1, 2, 2), (0, 1)) for image in large[:100].repeat(4, 0)])
    with pytest.raises(FedlensError, match="nearly identical"):
        refuse_repeats(as_images((copies + rng.normal(0, 8, copies.shape)).clip(0, 255).astype(np.uint8)))
    squares = rng.integers(40, size=(600, 32, 32), dtype=np.uint8)
    for image, (top, left) in zip(squares, rng.integers(24, size=(600, 2)), strict=True):
        image[top : top + 8, left : left + 8] += 180
    assert max(alike_share(as_images(images)) for images in (large, large.repeat(3, 0), X, squares)) < 0.1
