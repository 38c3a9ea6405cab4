from hypothesis import given, settings
from hypothesis import strategies as st

from dalle2_train.evaluation.report import charts
from dalle2_train.evaluation.report.charts import line_chart

POINTS = st.lists(
    st.tuples(st.integers(0, 10**8), st.floats(width=32, allow_nan=False, allow_infinity=False)), min_size=1
)


@settings(max_examples=200)
@given(points=POINTS, allow_log=st.booleans())
def test_any_finite_series_stays_inside_its_frame(points, allow_log):
    chart = line_chart("loss", {"training": sorted(points)}, allow_log)
    for x, y in chart.lines[0].points:
        assert charts.LEFT <= x <= charts.RIGHT
        assert charts.TOP <= y <= charts.BOTTOM
    for ticks in chart.x_ticks, chart.y_ticks:
        assert 1 <= len({label for _, label in ticks}) == len(ticks) <= 8


def test_points_lie_on_their_ticks():
    for values, allow_log in ((0, 0.2, 1), False), ((1, 10, 100), True):
        chart = line_chart("loss", {"": list(zip((0, 2000, 4000), values, strict=True))}, allow_log)
        x, y = chart.lines[0].points[1]
        assert (x, "2k") in chart.x_ticks
        assert (y, str(values[1])) in chart.y_ticks
        assert ("log scale" in chart.title) == allow_log


def test_a_long_log_makes_a_short_line_and_no_log_none():
    assert (
        len(line_chart("loss", {"": [(step, 1 / step) for step in range(1, 20_000)]}).lines[0].points) <= 200
    )
    assert line_chart("loss", {"training": []}) is None
