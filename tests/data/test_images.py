"""Folders of image files. Nothing here compiles."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from jaxreg.data import load
from jaxreg.data._dataset import Expected
from jaxreg.data._sources import labelled, unlabelled
from jaxreg.runs._settings import Settings

SHADES = {"dark": 40, "light": 200}


def write(folder, count=5, size=(8, 6)):
    for label, shade in SHADES.items():
        (folder / label).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            Image.new("L", size, shade + index).save(folder / label / f"{index}.png")
    return folder


def test_every_size_and_colour_mode_gives_the_picture_that_a_viewer_shows(tmp_path):
    picture = np.full((60, 80), 255, np.uint8)
    picture[:30, :40] = 100
    grey, folder = Image.fromarray(picture), write(tmp_path, 1)
    for mode in ("RGB", "CMYK"):
        grey.convert(mode).resize((160, 200)).save(folder / f"dark/{mode}.JPG", quality=95)
    grey.convert("P").save(folder / "dark/palette.png")
    Image.fromarray(picture.astype(np.uint16) * 257).save(folder / "dark/deep.png")
    clear = np.where(picture[..., None] == 255, 0, [100, 255]).astype(np.uint8)
    Image.fromarray(clear).save(folder / "dark/clear.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was on its side.
    grey.rotate(90, expand=True).save(folder / "dark/turned.jpeg", exif=exif, quality=95)
    (folder / "dark/.DS_Store").write_text("")
    x = load(folder, image_shape=(6, 8)).train.x
    assert x.shape == (8, 6, 8, 3)
    corners = x[1:7][:, [0, 0, -1, -1], [0, -1, 0, -1]]
    np.testing.assert_allclose(corners - np.array([100, 255, 255, 255])[:, None], 0, atol=3)


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        ({"": 5}, [7, 1, 2]),
        ({"Train": 5, "valid": 2, "test": 3}, [10, 4, 6]),
        ({"train": 5, "test": 3}, [9, 1, 6]),
        ({"training_set": 5, "test_set": 3}, [9, 1, 6]),
        ({"seg_train": 5, "Val2017": 2, "TestData": 3}, [10, 4, 6]),
        ({"train": 5, "val": 2}, [9, 1, 4]),
    ],
)
def test_split_folders_are_kept_and_others_made(tmp_path, folders, sizes):
    for name, count in folders.items():
        write(tmp_path / name, count, (200, 100))
    data = load(tmp_path)
    assert data.classes == ("dark", "light") and data.input_shape == (32, 64, 1)
    for split, size in zip((data.train, data.val, data.test), sizes, strict=True):
        x, y = split.take(slice(None))
        assert len(y) == size and ((x[:, 0, 0, 0] > 100) == y).all()


def test_a_model_reads_a_test_folder_alone_or_loose_files(tmp_path):
    expected = Expected((3, 3, 3), ("other", "Light", "dark"), None, Settings().reading())
    write(tmp_path / "test", 1)
    for source in (tmp_path, tmp_path / "test"):
        assert labelled(expected, source)["test"].y.tolist() == [2, 1]
    x, _, names = unlabelled(expected, tmp_path)
    assert names == ["test/dark/0.png", "test/light/0.png"] and (x[1] == 200).all()
    assert unlabelled(expected, tmp_path / "test/dark/0.png").names == ["0.png"]


def test_bad_files_are_named(tmp_path):
    whole = (write(tmp_path) / "dark/1.png").read_bytes()
    for content in (b"<html>", whole[:-25]):
        (tmp_path / "dark/1.png").write_bytes(content)
        with pytest.raises(ValueError, match=r"dark/1\.png is not a readable"):
            load(tmp_path)
    (tmp_path / "dark/1.png").rename(tmp_path / "dark/1.webp")
    with pytest.warns(UserWarning, match=r"Left out.*1\.webp"):
        load(tmp_path)
    (tmp_path / "dark/1.webp").rename(tmp_path / "loose.png")
    with pytest.raises(ValueError, match=r"loose\.png has no class"):
        load(tmp_path)


def test_the_limit_applies_before_decoding(tmp_path, monkeypatch):
    Image.new("1", (2000, 2000)).save(write(tmp_path) / "light/large.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("It was decoded."))
    with pytest.raises(ValueError, match=r"large\.png has 2000x2000 pixels.* raise max_gb"):
        load(tmp_path, max_gb=0.05)
    with pytest.raises(ValueError, match="11 images of shape"):
        load(tmp_path, image_shape=(50_000, 50_000))


@pytest.mark.parametrize(
    "folders",
    [
        "lernen/cat lernen/dog pruefen/cat pruefen/dog",
        "entrenamiento/cat entrenamiento/dog entrenamiento/fox prueba/cat prueba/dog",
        "lernen/cat lernen/dog pruefen",
        "one_folder/train/cat one_folder/train/dog one_folder/test/cat",
        "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/seg_test/cat",
        "train/pets/cat train/farm/cow",
        "train test",
    ],
)
def test_folders_that_may_be_splits_are_never_classes(tmp_path, folders):
    for folder in folders.split():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(tmp_path / folder / "0.png")
    with pytest.raises(ValueError, match=r"(as its class|look like splits)\. Put each image in"):
        load(tmp_path)


def test_an_old_run_keeps_the_classes_that_it_found(tmp_path):
    for name in ("lernen", "pruefen"):
        write(tmp_path / name, 2)
    for rules in (2, 3):
        assert Settings(str(tmp_path), rules=rules).load_data().classes == ("lernen", "pruefen")


def old_reading(folder):
    return Settings(str(folder), rules=2).load_data()


def write_png(path, rows, width, bits, is_colour, before=(), after=()):
    """Pillow can write neither 16-bit colour nor shallow greys. The chunks go round the pixels."""
    head = struct.pack(">2I5B", width, len(rows), bits, 2 * is_colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = (b"IHDR" + head, *before, b"IDAT" + data, *after, b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_deep(path, values, before=()):
    rows = [row.astype(">u2").tobytes() for row in values]
    write_png(path, rows, values.shape[1], 16, values.shape[2] == 3, before)


@pytest.mark.parametrize("clear", [[0], [300], [0, 0, 0], [7, 300, 9]])
def test_a_transparent_pixel_of_sixteen_bits_is_white(tmp_path, clear):
    values = np.tile(clear, (6, 8, 1))
    values[3:, :, -1] += 1  # The nearest colour stays.
    chunk = b"tRNS" + np.array(clear, ">u2").tobytes()
    write_deep(write(tmp_path, 2) / "dark/0.png", values, [chunk])
    x = load(tmp_path).train.x[0]
    assert (x[:3] == 255).all()
    np.testing.assert_allclose(257 * x[3:], values[3:], rtol=1e-6)
    as_trained = Settings(str(tmp_path), rules=3).load_data().train.x[0]
    np.testing.assert_allclose(257 * as_trained, values, rtol=1e-6)


@pytest.mark.parametrize(("bits", "row"), [(2, b"\x60"), (4, b"\x12"), (8, b"\1\2")])
def test_a_transparent_grey_of_few_bits_is_white(tmp_path, bits, row):
    write_png(write(tmp_path, 2, (2, 1)) / "dark/0.png", [row], 2, bits, False, [b"tRNS\0\1"])
    assert load(tmp_path).train.x[0].ravel().tolist() == [255, 2 * 255 // (2**bits - 1)]


@pytest.mark.parametrize("start", [b"zTXtnote\0\0", b"iTXtnote\0\1\0en\0\0", b"iCCPscreen\0\0"])
def test_large_metadata_is_passed_over(tmp_path, start):
    large, exif = start + zlib.compress(b"a" * 2**21), Image.Exif()
    exif[0x0112] = 3  # Upside down.
    turn = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    path = write(tmp_path, 2, (2, 1)) / "dark/0.png"
    write_png(path, [b"\1\2"], 2, 8, False, [large, turn], [large])
    assert load(tmp_path).train.x[0].ravel().tolist() == [2, 1]


@pytest.mark.parametrize("channels", [1, 3])
def test_twelve_bits_keep_every_level_on_one_scale(tmp_path, channels):
    values = np.random.default_rng(0).integers(0, 4096, (6, 8, channels))
    write(tmp_path, 2)
    write_deep(tmp_path / "dark/0.png", values)
    write_deep(tmp_path / "dark/1.png", values // 4)
    x = load(tmp_path).train.x
    np.testing.assert_allclose(257 * x[:2], [values, values // 4], rtol=1e-6)
    assert (x[2] == 200).all()
    np.testing.assert_array_equal(old_reading(tmp_path).train.x[0], values >> 8)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_the_shape_is_that_of_the_upright_photo(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    for index in range(11):
        Image.new("L", (8, 6)).save(write(tmp_path / "x", 0) / f"dark/{index}.{suffix}", exif=exif)
    Image.new("L", (8, 6)).save(tmp_path / "x/light/0.png")
    assert load(tmp_path / "x").input_shape == (8, 6, 1)
    assert old_reading(tmp_path / "x").input_shape == (6, 8, 1)


def test_an_image_past_pillows_limit_is_called_large(tmp_path, monkeypatch):
    Image.new("L", (100, 90)).save(write(tmp_path) / "light/large.jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ValueError, match=r"large\.jpg: Image size \(9000 pixels\).* Scale it down"):
        load(tmp_path)
