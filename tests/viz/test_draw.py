"""Drawing of boxes and labels on images."""

import numpy as np
import pytest
from fontTools.ttLib import TTFont

import darknet_py as dn
from darknet_py import zoo
from darknet_py.evaluation.pictures import save_pictures
from darknet_py.ops.image_io import read_image
from darknet_py.viz import draw, fonts
from darknet_py.viz.draw import get_class_color


def draw_single_box(size, box, name="dog", **options):
    detections = dn.Detections(np.float32([box]), np.float32([0.9]), np.array([0]), [name], size)
    blank = np.zeros((*size[::-1], 3), np.uint8)
    result = dn.draw_detections(blank, detections, **options)
    assert not blank.any()
    return result


def test_outline_matches_the_box_and_leaves_the_interior_unchanged():
    image = draw_single_box((400, 300), (100, 120, 300, 250))
    for x, y in (100, 200), (300, 200), (200, 250):
        assert tuple(image[y, x]) == get_class_color(0)
    assert not image[130:240, 110:290].any()


@pytest.mark.parametrize("image_size", [100, 1000, 4000])
def test_labels_stay_readable_at_any_size(image_size):
    top = image_size // 2
    label_height = (
        draw_single_box((image_size, image_size), (0, top, image_size, image_size))[: top - image_size // 200]
        .any((1, 2))
        .sum()
    )
    assert max(11, image_size / 50) <= label_height <= max(16, image_size / 20)


def test_labels_of_overlapping_boxes_do_not_overlap():
    boxes, names = np.float32([[100, 120, 300, 250], [104, 122, 304, 252]]), ["truck", "car"]
    detections = dn.Detections(boxes, np.float32([0.9, 0.8]), np.array([0, 1]), names, (400, 300))
    blank = np.full((300, 400, 3), 128, np.uint8)
    images = [dn.draw_detections(blank, subset) for subset in (detections[0], detections[1], detections)]
    text_pixel_counts = [
        ((image.max(2) < 64) | (image.min(2) > 192)).sum() for image in images
    ]  # black or white glyphs
    assert min(text_pixel_counts) > 0 and text_pixel_counts[2] == text_pixel_counts[0] + text_pixel_counts[1]


def test_non_latin_names_get_distinct_glyphs():
    images = [draw_single_box((400, 300), (50, 50, 300, 250), name).tobytes() for name in ("кот", "ток", "γάτ", "???")]
    assert len(set(images)) == 4


@pytest.mark.parametrize("box", [(-1e9, -50, 1e30, 20), (500, 500, 600, 600), (0, 0, 0, 0)])
@pytest.mark.parametrize("size", [(3, 2), (64, 48)])
def test_boxes_outside_and_long_names_are_still_shown(size, box):
    assert draw_single_box(size, box, "long\n" * 10_000).any()


def test_an_invalid_font_is_named(demo_image):
    with pytest.raises(dn.DarknetError, match=r"demo\.jpg: cannot be read as a font"):
        draw_single_box((64, 48), (0, 0, 9, 9), font=demo_image)


@pytest.fixture
def install_fonts(monkeypatch):
    def install(*paths):
        monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: list(map(str, paths)))
        for cached in fonts.find_font, fonts._list_installed_fonts, draw._render_text_mask, draw._warn_missing_font:
            cached.cache_clear()

    yield install
    install()


def test_chinese_names_use_an_installed_font_or_the_class_id(install_fonts, tmp_path, caplog):
    def draw_name(name):
        return draw_single_box((400, 300), (50, 50, 300, 250), name)

    font = TTFont(fonts.get_default_font())  # a copy in which two Chinese characters look like A and B
    for table in font["cmap"].tables:
        if table.isUnicode():
            table.cmap |= {ord("汽"): "A", ord("车"): "B"}
    font.save(tmp_path / "han.ttf")
    (tmp_path / "broken.ttf").write_text("not a font")
    install_fonts(tmp_path / "broken.ttf", tmp_path / "han.ttf")
    assert np.array_equal(draw_name("汽车"), draw_name("AB")) and not caplog.text
    install_fonts()
    assert np.array_equal(draw_name("汽车"), draw_name("class 0")) and "--font" in caplog.text


def test_a_notebook_shows_the_drawing_and_numpy_treats_it_as_any_array():
    empty_detections = dn.Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), [], (8, 8))
    image = dn.draw_detections(np.full((8, 8, 3), (200, 100, 0), np.uint8), empty_detections)
    assert read_image(image._repr_jpeg_())[4, 4].tolist() == pytest.approx([200, 100, 0], abs=2)
    assert image[0]._repr_jpeg_() is None
    assert (type(image.max()), type(image / 255)) == (np.uint8, np.ndarray)


def test_a_tracked_object_shows_its_id_and_keeps_its_color_across_classes():
    def draw_tracked_box(class_id, tracker_id):
        fields = np.float32([[100, 120, 300, 250]]), np.float32([0.9]), np.array([class_id]), ["a", "a"]
        detections = dn.Detections(*fields, (400, 300), np.array([tracker_id]))
        return dn.draw_detections(np.zeros((300, 400, 3), np.uint8), detections)

    assert np.array_equal(draw_tracked_box(0, 7), draw_tracked_box(1, 7))
    assert np.array_equal(draw_tracked_box(0, 0), draw_single_box((400, 300), (100, 120, 300, 250), "#0 a"))
    assert np.array_equal(draw_tracked_box(0, -1), draw_single_box((400, 300), (100, 120, 300, 250), "a"))


@pytest.mark.slow
def test_check_and_evaluation_images_use_class_ids_for_missing_glyphs(install_fonts, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install_fonts()
    cli("scenes", "set", "--count", "5")
    cfg, images = zoo.find_cfg("demo"), []
    for names in "圆方角星", [f"class {n}" for n in range(4)]:
        (tmp_path / "set/scenes.names").write_text("\n".join(names), "utf-8")
        dn.check_data("set/scenes.data", cfg, "sheet.png")
        worst_images_path = save_pictures(dn.evaluate(dn.load("demo"), "set/scenes.data", thresh=1), "report")[2]
        images.append([(tmp_path / "sheet.png").read_bytes(), worst_images_path.read_bytes()])
    assert images[0] == images[1]
