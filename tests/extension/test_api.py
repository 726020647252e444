"""Tests of POST /copyward/v1/check, /score and /protect."""

import base64
import io

import pytest
from PIL import Image

from copyward.tests.support.images import draw_painting, save_paintings
from copyward.tests.support.toy_model.scenes import (
    TOY_CHARACTER_IDS,
    render_benign_scene,
    render_character,
    render_large_scene,
)

pytest.importorskip("requests")
from copyward.tests.support.webui.client import decode_base64_image, encode_base64_image


def post_for_results(server, route, **body):
    return server.post(f"/copyward/v1/{route}", body)["results"]


def get_confidences(rows):
    return [region["confidence"] for row in rows for region in row["regions"]]


def test_check_matches_cli_rows(ui_server, cli_runner, toy_characters, tmp_path):
    (image_directory := tmp_path / "images").mkdir()
    render_character("voltimo").save(image_directory / "a.png")
    render_benign_scene().convert("CMYK").save(image_directory / "b.jpg")
    render_large_scene(miravel=(40, 300, 160)).save(image_directory / "c.webp")
    (image_directory / "d.png").write_bytes(b"")
    expected = cli_runner(
        "check", image_directory, "--characters", TOY_CHARACTER_IDS, "--json"
    ).json_rows
    assert [row["verdict"] for row in expected] == ["flagged", "clear", "flagged", "undetermined"]

    path_rows = post_for_results(
        ui_server, "check", paths=[str(image_directory)], characters=TOY_CHARACTER_IDS
    )
    encoded_files = [
        base64.b64encode(file.read_bytes()).decode() for file in sorted(image_directory.iterdir())
    ]
    upload_rows = post_for_results(
        ui_server, "check", images=encoded_files, characters=TOY_CHARACTER_IDS
    )
    for rows in (path_rows, upload_rows):
        for key in ("verdict", "characters"):
            assert [row[key] for row in rows] == [row[key] for row in expected]
    assert [row.keys() for row in path_rows] == [row.keys() for row in expected]
    assert get_confidences(path_rows) == pytest.approx(get_confidences(expected), abs=0.03)  # bf16
    assert upload_rows[3]["input"] == "images[3]"


def test_score_finds_copied_reference(ui_server, tmp_path):
    reference_directory = save_paintings(tmp_path / "references", [1, 2])
    data_url = "data:image/png;base64," + encode_base64_image(draw_painting(2).resize((400, 300)))
    [row] = post_for_results(
        ui_server, "score", images=[data_url], references=str(reference_directory), matches=1
    )
    assert row["verdict"] == "flagged"
    assert [match["reference"] for match in row["matches"]] == [
        str(reference_directory / "work 2.png")
    ]


def test_protect_returns_image_without_saving(ui_server):
    initial_files = ui_server.list_saved_files()
    draw_painting(1).save(jpeg_file := io.BytesIO(), "JPEG")
    [row] = post_for_results(
        ui_server, "protect", images=[base64.b64encode(jpeg_file.getvalue()).decode()]
    )
    protected = decode_base64_image(row["image"])
    assert (protected.format, protected.size, row["output"]) == (
        "JPEG",
        draw_painting(1).size,
        None,
    )
    assert protected.tobytes() != Image.open(jpeg_file).tobytes()
    assert ui_server.list_saved_files() == initial_files


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({}, "no images"),
        ({"images": ["not base64!"]}, "images[0] is not base64"),
        ({"images": [""] * 1001}, "at most 1,000"),
        ({"images": [""], "treshold": 0.1}, "treshold"),
        ({"images": [""], "threshold": 7}, "from 0 to 0.99"),
        ({"images": [""], "characters": "nobody at all"}, "nobody at all"),
    ],
)
def test_invalid_request_returns_422(ui_server, body, expected_message):
    response = ui_server.send_request("POST", "/copyward/v1/check", json=body)
    assert (response.status_code, expected_message in response.text) == (422, True), response.text
