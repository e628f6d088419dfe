"""Pictures as people have them, the limits on them, and URLs, on servers that the tests start."""

import asyncio
import base64
import contextlib
import io
import json
import struct
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote_from_bytes

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.budgets import Budgets
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.images import reader
from sluice.services.gateway.images.reader import PictureBudget, PictureReader
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.vision_models import (
    VISION_MODELS,
    data_url,
    draw_picture,
    file_of,
    vision_golden,
    write_vision_model,
)

PICTURE = draw_picture(32, 48)  # the tiny Qwen takes this size as it is
SMOOTH = np.stack(np.broadcast_arrays(*np.ogrid[40:168:4, 30:222:4], 128), -1).astype(np.uint8)
PNG = file_of(PICTURE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model("qwen3_vl", tmp_path_factory.mktemp("qwen"))


def reader_of(folder, **settings):
    return PictureReader(folder, Settings(model=str(folder), **settings), lambda text: [])


def read(pictures, *sources, salt="", **budget):
    urls = [data_url(source) if isinstance(source, bytes) else source for source in sources]
    budget = PictureBudget("", salt, budget.pop("claim", Budgets().claim("")), "messages", **budget)
    return asyncio.run(pictures.read(urls, budget))


def pixels_of(pictures, source):
    [[tile]] = (picture.tiles for picture in read(pictures, source))
    return np.frombuffer(tile.data, np.uint8).reshape(8 * tile.grid[0], -1, 3).astype(int)


def refusal(pictures, *sources, **budget):
    with pytest.raises(ApiError) as raised:
        read(pictures, *sources, **budget)
    assert (raised.value.status, raised.value.param) == (400, "messages")
    return str(raised.value)


def claiming(width, height):
    """A small PNG whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_every_format_and_mode_reads_like_the_plain_picture(folder):
    pictures, image = reader_of(folder), Image.fromarray(SMOOTH)
    grey, second = np.asarray(image.convert("L")), Image.fromarray(PICTURE)
    for data, expected, error in [
        (file_of(image, "WEBP", lossless=True), SMOOTH, 0),
        (file_of(image, "WEBP", lossless=True, save_all=True, append_images=[second]), SMOOTH, 0),
        (file_of(image, "PNG", save_all=True, append_images=[second]), SMOOTH, 0),
        (file_of(image.convert("RGBA")), SMOOTH, 0),
        (file_of(image, "JPEG", quality=95, progressive=True), SMOOTH, 2),
        (file_of(image, "MPO", quality=95, save_all=True, append_images=[second]), SMOOTH, 2),
        (file_of(image.convert("CMYK"), "JPEG", quality=95), SMOOTH, 2),
        (file_of(image, "GIF", save_all=True, append_images=[second]), SMOOTH, 4),
        (file_of(grey), grey[..., None], 0),
        (file_of(grey.astype(np.uint16) * 257), grey[..., None], 0),
        (file_of(grey > 100), 255 * (grey > 100)[..., None], 0),
    ]:
        assert np.abs(pixels_of(pictures, data) - expected).mean() <= error


def test_what_is_transparent_is_white(folder):
    pictures, clear = reader_of(folder), np.arange(48) < 20
    expected = np.where(clear[:, None], 255, np.zeros((32, 48, 3)))
    alpha = np.broadcast_to(255 * ~clear, (32, 48)).astype(np.uint8)
    indexed = Image.fromarray(alpha // 255).convert("P")
    indexed.putpalette([9, 200, 9, 0, 0, 0])
    for data in [
        file_of(np.stack([0 * alpha] * 3 + [alpha], -1)),
        file_of(np.stack([0 * alpha] * 3 + [alpha], -1), "WEBP", lossless=True),
        file_of(np.stack([0 * alpha, alpha], -1)),
        file_of(indexed, transparency=0),
        file_of(indexed, "GIF", transparency=0, optimize=False),
        file_of((alpha == 0).astype(np.uint16) * 900, transparency=900),
    ]:
        assert np.array_equal(pixels_of(pictures, data), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_a_picture_upright(folder, kind):
    pictures, exif = reader_of(folder), Image.Exif()
    for orientation in range(10):  # 0 and 9 mean nothing
        exif[0x0112] = orientation
        data = file_of(PICTURE, kind, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert upright.size == ((32, 48) if 5 <= orientation <= 8 else (48, 32))
        assert np.array_equal(pixels_of(pictures, data), upright)
    damaged = file_of(PICTURE, kind, exif=b"Exif\0\0nonsense")
    assert pixels_of(pictures, damaged).shape == PICTURE.shape


def test_a_pngs_notes_may_be_of_any_size_and_only_its_exif_counts(folder):
    pictures, notes, exif = reader_of(folder), PngImagePlugin.PngInfo(), Image.Exif()
    exif[0x0112] = 3
    notes.add_itxt("XML:com.adobe.xmp", "ancestor " * 2**18, zip=True)
    notes.add_text("workflow", "node " * 2**18, zip=True)
    notes.add_text("Raw profile type exif", f"\nexif\n 32\n{exif.tobytes().hex()}", zip=True)
    data = file_of(PICTURE, pnginfo=notes, icc_profile=bytes(2**21))
    assert np.array_equal(pixels_of(pictures, data), PICTURE[::-1, ::-1])
    assert "chunks" in refusal(pictures, PNG[:33] + b"\0\0\0\0tEXt1234" * limits.MAX_PNG_CHUNKS)


def test_a_data_url_may_be_written_in_any_common_way(folder):
    pictures, text = reader_of(folder), base64.b64encode(PNG).decode()
    for url in [
        f"data:image/jpeg;base64,{text}",
        f"DATA:;charset=utf-8;BASE64,{text.rstrip('=')}",
        f"data:image/png;base64,{base64.encodebytes(PNG).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(PNG).decode()}",
        f"data:image/png;base64,{quote_from_bytes(text.encode(), '')}",
        f"data:image/png,{quote_from_bytes(PNG)}",
    ]:
        assert np.array_equal(pixels_of(pictures, url), PICTURE)


def test_a_broken_picture_is_refused_by_its_number(folder):
    pictures = reader_of(folder)
    for source, words in [
        (b"", "not a PNG, JPEG"),
        (b"<svg></svg>", "not a PNG, JPEG"),
        (file_of(PICTURE, "TIFF"), "not a PNG, JPEG"),
        (PNG[:900], "cut short"),
        (file_of(PICTURE, "JPEG")[:900], "cut short"),
        ("data:image/png;base64,abcde", "not valid base64"),
        (file_of(draw_picture(1, 201)), "200 times as long"),
    ]:
        problem = refusal(pictures, PNG, source)
        assert problem.startswith("Image 2 ") and words in problem


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_are_checked_before_anything_is_decoded(folder, monkeypatch):
    pictures = reader_of(folder, limit_mm_per_prompt={"image": {"count": 2}, "video": 0})
    scans = file_of(PICTURE, "JPEG") + b"\xff\xda" * limits.MAX_JPEG_SCANS
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    for size in [(8193, 8192), (10_000, 10_000), (2**20, 2**20), (2**16, 400)]:
        assert f"The most is {limits.MAX_IMAGE_PIXELS}" in refusal(pictures, claiming(*size))
    assert "scans" in refusal(pictures, scans)
    assert "allows 2" in refusal(pictures, PNG, PNG, PNG)
    assert "context" in refusal(pictures, PNG, context=24)
    for limit, words in [
        ("MAX_RESIZED_BYTES", "once they are resized"),
        ("MAX_REQUEST_PIXELS", "over 1000 pixels"),
        ("MAX_IMAGE_BYTES", "limit of 1000 bytes"),
    ]:
        monkeypatch.setattr(limits, limit, 1000)
        assert words in refusal(pictures, PNG)


def test_a_picture_is_decoded_once_within_a_salt_and_always_charged(folder, monkeypatch):
    pictures, claim = reader_of(folder), Budgets().claim("")
    [first], again = read(pictures, PNG), read(pictures, *[PNG] * 6, claim=claim)
    assert all(one is first for one in again) and claim.bytes == PICTURE.size
    [salted] = read(pictures, PNG, salt="another")
    assert salted is not first and salted == first
    monkeypatch.setattr(reader, "REMEMBERED_BYTES", PICTURE.size)
    read(pictures, file_of(SMOOTH))
    assert read(pictures, PNG)[0] is not first


@contextlib.contextmanager
def picture_host():
    """Serve /picture, and /to/URL as a redirect. Yield the host with its port, and what it saw."""
    seen, done = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(path := self.path)
            if path == "/slow":
                done.wait()
                return
            target = "/loop" if path == "/loop" else path.partition("/to/")[2]
            self.send_response(302 if target else 200 if path == "/picture" else 404)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(PNG * (path == "/picture"))  # with no length

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", seen
        finally:
            done.set()
            server.shutdown()


def test_only_allowed_hosts_are_asked_and_no_file_is_read(folder, tmp_path, monkeypatch):
    (file := tmp_path / "picture.png").write_bytes(PNG)
    with picture_host() as (ours, seen), picture_host() as (other, other_saw):
        assert "--allowed-media-domains" in refusal(reader_of(folder), f"http://{ours}/picture")
        assert not seen
        pictures = reader_of(folder, allowed_media_domains=[ours])
        for path in ("/picture", "/to//picture", f"/to/http://{ours}/picture"):
            assert np.array_equal(pixels_of(pictures, f"http://{ours}{path}"), PICTURE)
        monkeypatch.setattr(limits, "IMAGE_FETCH_SECONDS", 0.2)
        assert "did not arrive" in refusal(pictures, f"http://{ours}/slow")
        monkeypatch.undo()
        for url, words in [
            (f"http://{other}/picture", "--allowed-media-domains"),
            (f"http://{ours}@{other}/picture", "--allowed-media-domains"),
            (f"http://{ours}/to/http://{other}/picture", "--allowed-media-domains"),
            (f"http://{ours}/to/{file.as_uri()}", "No local file"),
            (file.as_uri(), "No local file"),
            (str(file), "No local file"),
            (f"http://{ours}/missing", "answered 404"),
            (f"http://{ours}/loop", "redirected more than 5"),
            (f"https://{ours}/picture", "could not be fetched"),
            ("http://[", "valid http"),
        ]:
            assert words in refusal(pictures, url), url
        assert not other_saw
        any_port = reader_of(folder, allowed_media_domains="127.0.0.1")
        assert read(any_port, f"http://{ours}/to/http://{other}/picture") and other_saw
        monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 1000)
        assert "limit of 1000 bytes" in refusal(pictures, f"http://{ours}/picture")


def changed(name, folder, processor=None, **config):
    """Write only the two configs."""
    folder.mkdir(exist_ok=True)
    for file, keys in [
        ("config", VISION_MODELS[name][0] | config),
        ("preprocessor_config", processor),
    ]:
        if keys:
            (folder / f"{file}.json").write_text(json.dumps(keys))
    return folder


def test_the_published_processors_give_transformers_sizes(tmp_path):
    smol = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    qwen = {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
    visions = [
        reader_of(changed(name, tmp_path / name, processor, vision_config=tower)).vision
        for name, processor, tower in [
            ("smolvlm", smol, {"image_size": 512, "patch_size": 16}),
            ("qwen3_5", qwen, {"out_hidden_size": 64}),
            ("gemma4", {"max_soft_tokens": 280}, {}),
        ]
    ]
    for size, *expected in vision_golden("layouts")["sizes"]:
        layouts = [vision.layout(*size) for vision in visions]
        assert [list(own) for layout in layouts for own in layout.sizes] == expected
        for vision, layout in zip(visions, layouts, strict=True):
            assert np.prod(layout.tiles[0]) <= vision.most_tokens * vision.token_side**2


def test_processor_kwargs_set_the_size_and_a_typo_stops_the_start(folder):
    for keys in ({"max_pixels": 600}, {"size": {"longest_edge": 600}}):
        assert pixels_of(reader_of(folder, mm_processor_kwargs=keys), PNG).shape == (16, 24, 3)
    for keys, words in [({"max_pixel": 600}, "max_pixel. For"), ({"max_pixels": 9}, "is over")]:
        with pytest.raises(SluiceError, match=words):
            reader_of(folder, mm_processor_kwargs=keys)


def test_a_server_that_takes_no_images_says_why(folder, tmp_path, monkeypatch):
    relu = {"hidden_activation": "relu"}
    for pictures, words in [
        (reader_of(folder, language_model_only=True), "--language-model-only"),
        (reader_of(folder, limit_mm_per_prompt={"image": 0}), "--limit-mm-per-prompt"),
        (reader_of(changed("qwen3_vl", tmp_path / "a")), "no preprocessor_config.json"),
        (reader_of(changed("smolvlm", tmp_path / "b", vision_config=None)), "reads only text"),
        (reader_of(changed("gemma4", tmp_path / "c", model_type="gemma3")), "text of gemma3"),
        (reader_of(changed("gemma4", tmp_path / "d", {"a": 1}, vision_config=relu)), "'relu'"),
    ]:
        assert words in refusal(pictures, PNG)
        assert read(pictures) == []
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.delitem(sys.modules, "sluice.services.gateway.images.decoding")
    assert "sluice-llm[vision]" in refusal(reader_of(folder), PNG)
