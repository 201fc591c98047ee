"""Tests of the style that all plots use."""

from jaxrisk.report.style import create_figure, set_log_y_scale


def test_set_log_y_scale_labels_minor_ticks_without_math_text():
    with create_figure() as figure:
        axes = figure.subplots()
        axes.plot([0.25, 1])
        set_log_y_scale(axes)
        figure.draw_without_rendering()
        labels = [label.get_text() for label in axes.get_yticklabels(which="both")]
    assert {"0.3", "1"} <= set(labels)
    assert not any("$" in label for label in labels)
