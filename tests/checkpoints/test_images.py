import numpy as np
import pytest
from PIL import Image

import jaxmodels as jm
from tests.common import assert_close
from tests.magma_reference import clip_pixels, photo

PHOTO = photo()
GREY = PHOTO.convert("L")
LEVEL = 1 / 255 / 0.26  # one step of eight bits, once normalized


def assert_shows(source, image, atol=1e-5):
    assert_close(jm.load_images(source, 64), clip_pixels(image.convert("RGB"))[None], atol)


@pytest.mark.parametrize("size", [(64, 64), (65, 64), (67, 64), (333, 500), (3, 2), (1000, 70)])
def test_the_short_side_is_scaled_and_the_centre_cropped(size):
    assert_shows(photo(*size), photo(*size))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("1", "png"), ("P", "gif"), ("CMYK", "tif"), ("RGBA", "webp")],
)
def test_a_file_in_any_mode_shows_its_colours(tmp_path, mode, suffix):
    PHOTO.convert(mode).save(file := tmp_path / f"a.{suffix}", lossless=True)
    assert_shows(file, PHOTO.convert(mode))


@pytest.mark.parametrize(("orientation", "turn"), [(3, 2), (6, 1), (8, -1)])
def test_exif_rotation_is_applied(tmp_path, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(PHOTO, turn)).save(tmp_path / "a.png", exif=exif)
    assert_shows(str(tmp_path / "a.png"), PHOTO)
    assert_shows(Image.open(tmp_path / "a.png"), PHOTO)


def test_transparency_shows_white(tmp_path):
    pixels = np.array(PHOTO.convert("RGBA"))
    pixels[:30, :, 3] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    shown = Image.fromarray(np.where(pixels[..., 3:], pixels[..., :3], np.uint8(255)))
    assert_shows(tmp_path / "a.png", shown)
    assert_shows(pixels, shown)
    Image.fromarray(np.full((4, 4), 300, np.uint16)).save(tmp_path / "a.png", transparency=300)
    assert_shows(tmp_path / "a.png", Image.new("RGB", (9, 9), "white"))
    Image.new("P", (9, 9), 0).save(tmp_path / "a.gif", transparency=0)
    assert_shows(tmp_path / "a.gif", Image.new("RGB", (9, 9), "white"))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, suffix):
    Image.fromarray(np.uint16(GREY) * 257).save(file := tmp_path / f"a.{suffix}")
    assert_shows(file, GREY)
    Image.fromarray(np.full((4, 4), 200, np.uint16)).save(file)
    assert_shows(file, Image.new("L", (4, 4), 1))


def test_a_broken_exif_block_costs_only_the_rotation(tmp_path):
    PHOTO.save(tmp_path / "a.png", exif=b"Exif\0\0garbagegarbage")
    assert_shows(tmp_path / "a.png", PHOTO)


def test_arrays_come_in_many_forms():
    pixels = np.asarray(PHOTO)
    for form in (
        pixels / 255,
        np.int64(pixels),
        (np.uint16(pixels) * 257).astype(">u2"),
        pixels.transpose(2, 0, 1),
    ):
        assert_shows(form, PHOTO)
    assert_shows(np.asarray(GREY)[..., None], GREY)
    assert jm.load_images(np.stack([pixels] * 5), 32).shape == (5, 3, 32, 32)


def test_a_thin_strip_is_not_scaled_whole():
    assert_shows(photo(4001, 40), photo(4001, 40), atol=2 * LEVEL)
    strip = Image.new("RGB", (2_000_000, 1), "red")  # scaled whole, it would take 25 GB
    strip.paste("blue", (999_990, 0, 1_000_010, 1))
    assert_shows(strip, Image.new("RGB", (9, 9), "blue"))
    assert_shows(strip.transpose(Image.Transpose.ROTATE_90), Image.new("RGB", (9, 9), "blue"))


def test_what_is_not_an_image_is_named(tmp_path):
    PHOTO.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    (tmp_path / "text.png").write_text("hello")
    for source, message in [
        (tmp_path / "cut.jpg", "cut.jpg can't be read as an image: .*truncated"),
        (tmp_path / "text.png", "isn't an image that Pillow reads"),
        (tmp_path, "Is a directory"),
        ("https://example.com/a.png", "Download the image first"),
        ([PHOTO, 3], "Image 2 must be a path"),
        (clip_pixels(PHOTO), "haven't been normalized"),
        (np.full((4, 4), np.nan), "from 0 to 1"),
        (np.zeros((5, 5, 2)), r"shape \(5, 5, 2\)"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            jm.load_images(source, 64)
