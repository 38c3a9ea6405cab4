import shutil

import pytest

from dalle2_train.evaluation.report.page import write_report

from .conftest import CAPTIONS


@pytest.mark.parametrize("width", [1280, 380])
def test_the_page_stands_alone_and_shows_captions_as_text(browser, run, tmp_path, width):
    alone = shutil.copy(write_report(run), tmp_path / "alone.html")
    shutil.rmtree(run)
    # Without the page's own policy, which would hide a failure to escape.
    page = browser.new_page(viewport={"width": width, "height": 800}, bypass_csp=True, offline=True)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(alone.as_uri())

    assert page.title() == "<i>run: training report"
    assert page.locator("script, [onerror], h1 i").count() == 0
    for section in "#samples", "#collection", "#comparisons":
        assert page.locator(f"{section} figcaption").all_text_contents() == CAPTIONS
    assert page.get_by_text(CAPTIONS[0]).first.is_visible()
    assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]

    widths = page.evaluate("[...document.images].map(image => image.naturalWidth && image.width)")
    assert len(widths) == 5 * 4 + 5 * 2 + 5 * 3 + 9
    assert min(widths) > 50
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    loss = page.locator("#training .series-1 polyline").first.bounding_box()
    assert loss["width"] > 200
    assert loss["height"] > 100
    assert "The weak link is CLIP" in page.locator(".summary").inner_text()
