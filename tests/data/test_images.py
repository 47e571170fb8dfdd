"""Folders of image files. Nothing here compiles."""

import numpy as np
import pytest
from PIL import Image, ImageFile

from jaxreg.data import load
from jaxreg.data._sources import Expected
from jaxreg.runs._settings import Settings

SHADES = {"dark": 40, "light": 200}


def write(folder, count=5, size=(8, 6)):
    for label, shade in SHADES.items():
        (folder / label).mkdir(parents=True)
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
        assert expected.labelled(source)["test"].y.tolist() == [2, 1]
    x, _, names = expected.unlabelled(tmp_path)
    assert names == ["test/dark/0.png", "test/light/0.png"] and (x[1] == 200).all()
    assert expected.unlabelled(tmp_path / "test/dark/0.png").names == ["0.png"]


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
        load(tmp_path, max_gb=0.01)
    with pytest.raises(ValueError, match="11 images of shape"):
        load(tmp_path, image_shape=(50_000, 50_000))
