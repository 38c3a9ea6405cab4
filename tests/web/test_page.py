"""Each job of the studio, in a browser."""

import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from dalle2_train import DALLE2
from dalle2_train.pipeline.writer import read_settings

from ..pipeline.command import run
from ..pipeline.models import tiny_decoder
from ..release.store import STORED
from .server import serving

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)

HOSTILE = "-a red <img src=x onerror=alert(1)> {{7}} ${1+1} zebra"


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studio")
    shutil.copytree(STORED / "0.2" / "run", folder / "run")
    with serving(folder, "run") as (address, _):
        yield SimpleNamespace(address=address, folder=folder, out=folder / "studio" / "run")


@pytest.fixture
def visit(browser):
    """Opens an address. No page may ask for anything elsewhere."""
    context, outside = browser.new_context(viewport={"width": 1280, "height": 1400}), []
    context.set_default_timeout(60_000)

    def open_page(address):
        page = context.new_page()
        page.route(
            lambda url: not url.startswith(address), lambda x: (outside.append(x.request.url), x.abort())
        )
        page.goto(address)
        expect(page.locator("h1")).to_be_visible()
        return page

    yield open_page
    context.close()
    assert not outside


@pytest.fixture
def page(visit, studio):
    return visit(studio.address)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def field(page, label):
    return page.get_by_label(label, exact=True)


def finished(page, command):
    """The words of the chosen image's command, once it is of this kind."""
    expect(page.locator("#details pre")).to_contain_text(f"dalle2-train {command} ")
    return shlex.split(page.locator("#details pre").text_content())


def draw(page, prompt="a red circle"):
    field(page, "Prompt").fill(prompt)
    page.keyboard.press("Enter")
    return finished(page, "generate")


def check_repeats(words, studio, capsys, monkeypatch):
    """The command that the page shows writes the studio's newest files, byte for byte."""
    monkeypatch.chdir(studio.folder)
    status, out, error = run(capsys, *words[1:])
    assert status == 0, error
    again = [Path(file).read_bytes() for file in out.splitlines()]
    assert again == [file.read_bytes() for file in sorted(studio.out.glob("*.png"))[-len(again) :]]
    return [Path(file) for file in out.splitlines()]


@pytest.fixture
def repeats(studio, capsys, monkeypatch):
    return lambda words: check_repeats(words, studio, capsys, monkeypatch)


def test_drawing_gives_the_commands_files_and_keeps_text_as_text(page, repeats):
    field(page, "Seed").fill("7")
    field(page, "Negative prompt").fill("a blue square")
    page.get_by_text("More options").click()
    field(page, "Guidance").fill("2.5")
    files = repeats(draw(page, HOSTILE))
    expected = {"prompt": HOSTILE, "seed": 10, "cond_scale": 2.5, "negative_text": "a blue square"}
    assert len(files) == 4 and expected.items() <= read_settings(files[3]).items()
    expect(page.locator("#details dd").first).to_have_text(HOSTILE)
    expect(page.locator("#status")).to_contain_text("never saw")
    page.locator("#results button.thumbnail-item").nth(2).click()
    expect(page.locator("#details")).to_contain_text("It is image 3")
    with page.expect_download() as download:
        page.get_by_text("Download", exact=True).click()
    assert Path(download.value.path()).read_bytes() == files[2].read_bytes()


def test_a_mistake_and_a_stop_keep_what_was_typed(page, studio):
    page.locator("#examples button").first.click()
    expect(field(page, "Prompt")).not_to_have_value("")
    typed, before = field(page, "Prompt").input_value(), sorted(studio.out.glob("*.png"))
    assert typed in {file.read_text().strip() for file in studio.folder.glob("run/data/*.txt")}
    page.get_by_text("More options").click()
    field(page, "Steps").fill("many")
    press(page, "Draw")
    expect(page.get_by_role("alert")).to_contain_text("Invalid value for '--steps'")
    field(page, "Steps").fill("1000")
    press(page, "Draw")
    expect(page.locator(".previews img")).to_have_count(4)
    press(page, "Stop")
    expect(page.locator("#status")).to_have_text("Stopped.")
    expect(field(page, "Prompt")).to_have_value(typed)
    field(page, "Steps").fill("")
    draw(page)
    assert len(list(studio.out.glob("*.png"))) == len(before) + 4


def test_a_job_that_waits_keeps_the_image_that_was_chosen_for_it(page, studio):
    draw(page)
    chosen = sorted(studio.out.glob("*.png"))[-4]
    page.get_by_text("More options").click()
    field(page, "Steps").fill("400")
    press(page, "Draw")
    expect(page.locator("progress")).to_be_visible()
    field(page, "Steps").fill("")
    press(page, "Variations")
    assert Path(finished(page, "variations")[3]).name == chosen.name


def test_variations_edits_and_interpolation_go_on_from_an_image(page, repeats):
    draw(page)
    press(page, "Start from this image")
    press(page, "Variations")
    repeats(finished(page, "variations"))
    press(page, "Interpolate to this image")
    assert len(repeats(finished(page, "interpolate"))) == 8
    page.get_by_role("tab", name="Edit by text").click()
    field(page, "It shows").fill("a red circle")
    field(page, "It should show").fill("a blue square")
    press(page, "Edit the image")
    repeats(finished(page, "edit"))


def upload(page, file):
    with page.expect_file_chooser() as chooser:
        press(page, "Go on from an image of your own")
    chooser.value.set_files(file)


def test_an_upload_is_upscaled_and_another_is_inpainted_whole(page, repeats, tmp_path):
    (tmp_path / "notes.png").write_text("words")
    upload(page, tmp_path / "notes.png")
    expect(page.get_by_role("alert")).to_contain_text("notes.png is not a JPEG")
    Image.new("RGB", (8, 8), "red").save(tmp_path / "small.jpg")
    upload(page, tmp_path / "small.jpg")
    press(page, "Upscale")
    assert Image.open(repeats(finished(page, "upscale"))[0]).size == (16, 16)

    Image.new("RGB", (300, 150), (0, 200, 0)).save(tmp_path / "wide.png")
    upload(page, tmp_path / "wide.png")
    expect(page.locator("#details")).to_contain_text("300 by 150")
    page.get_by_role("tab", name="Inpaint").click()
    canvas = page.locator("#canvas canvas").last
    wait_for_green(page, canvas, tmp_path / "canvas.png")
    box = canvas.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x + 40, y)
    page.mouse.down()
    page.mouse.move(x + 100, y, steps=5)
    page.mouse.up()
    press(page, "Fill the painted part")
    changed = (np.asarray(Image.open(repeats(finished(page, "inpaint"))[0])) != (0, 200, 0)).any(2)
    assert changed.shape == (150, 300) and changed[:, 150:].any() and not changed[:, :140].any()


def wait_for_green(page, canvas, file):
    for _ in range(60):
        canvas.screenshot(path=file)
        if (np.asarray(Image.open(file).convert("RGB")) == (0, 200, 0)).all(2).mean() > 0.1:
            return
        page.wait_for_timeout(500)
    pytest.fail("The brush's canvas does not show the image.")


def test_a_run_in_training_is_followed_and_loaded_and_the_history_is_still_there(visit, studio, tmp_path):
    draw(visit(studio.address), "a green circle")
    run = shutil.copytree(
        studio.folder / "run",
        tmp_path / "run",
        ignore=shutil.ignore_patterns("decoder", "unet*", "pipeline.json"),
    )
    with serving(tmp_path, "run", "--out", studio.out) as (address, _):
        page = visit(address)
        page.locator("#history button.thumbnail-item").first.click()
        assert "a green circle" in finished(page, "generate")
        press(page, "Variations")
        expect(page.get_by_role("alert")).to_contain_text("No model is loaded yet")

        page.get_by_role("tab", name="The run").click()
        with (run / "metrics.jsonl").open("a") as log:
            log.write('{"format_version": 1, "stage": "unet1", "step": 9, "loss": 1, "progress": 0.5}\n')
        expect(page.locator("#stage")).to_contain_text("Unet 1, step 9: 50% trained")
        expect(page.frame_locator("iframe").locator("#training svg").first).to_be_visible()
        shutil.copytree(studio.folder / "run/checkpoints/unet1", run / "checkpoints/unet1")
        press(page, "Load the newest checkpoint")
        expect(page.get_by_text("Images of 8 by 8 pixels")).to_be_visible()
        page.get_by_role("tab", name="Studio").click()
        press(page, "Variations")
        finished(page, "variations")
        expect(page.locator("#details")).to_contain_text("checkpoints/unet1/step-000000004")


def test_on_a_phone_a_model_without_captions_shows_only_what_it_can_do(visit, tmp_path):
    torch.manual_seed(0)
    DALLE2(decoder=tiny_decoder(None, unconditional=True)).save_pretrained(tmp_path / "model")
    with serving(tmp_path, "model") as (address, _):
        page = visit(address)
        page.set_viewport_size({"width": 380, "height": 800})
        press(page, "Draw")
        finished(page, "generate")
        for hidden in field(page, "Prompt"), *map(page.get_by_text, ("Upscale", "Edit by text", "The run")):
            expect(hidden.locator("visible=true")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        page.get_by_role("tab", name="Inpaint").click()
        expect(page.get_by_text("Fill the painted part")).to_be_visible()
        expect(page.get_by_text("The whole result should show").locator("visible=true")).to_have_count(0)
