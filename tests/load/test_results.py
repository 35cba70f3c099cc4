"""Medians and ratios, and how they are shown."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from killcord_load.bench.chart import render_chart
from killcord_load.bench.measuring import Measurement
from killcord_load.bench.results import Miss, Trial, summarise
from killcord_load.bench.text import render_table
from load.mocks import plan_for

OURS = "<ours> & [bold]"
SVG = "{http://www.w3.org/2000/svg}"
MEASURED = {
    ("single", "peer"): [Measurement(100), Measurement(90), Measurement(110)],
    ("single", OURS): [Measurement(200), Measurement(1000), Measurement(200)],
    ("agent", "peer"): [Measurement(40)] * 3,
    ("agent", OURS): [Measurement(5, {"prompt_tokens_computed": count}) for count in (6500, 6600, 9000)],
    ("schema", "peer"): [Measurement(2.5)] * 2,
    ("schema", OURS): [Measurement(0.1), Miss("failed", "the reply is not a JSON object")],
}


def report_of(baseline="peer"):
    urls = ["peer=http://127.0.0.1:1", f"{OURS}=http://127.0.0.1:2"]
    plan = plan_for(urls, workloads=["single,agent,schema"], repeats=3, baseline=baseline)
    trials = [Trial(*key, *run) for key, runs in MEASURED.items() for run in enumerate(runs)]
    return summarise(plan, [], trials)


def test_a_higher_ratio_is_better_for_rates_and_for_times():
    report = report_of()
    single, agent, schema = (row.cells[OURS] for row in report.workloads.values())
    assert (single.median, single.spread, single.ratio) == (200, 4, 2)
    assert (agent.ratio, agent.details) == (8, {"prompt_tokens_computed": 6600})
    assert (schema.median, schema.ratio) == (None, None)
    mean = report.geometric_means[OURS]
    assert (mean.ratio, mean.workloads) == (pytest.approx(4), 2)


def test_there_is_no_ratio_to_a_baseline_that_failed():
    report = report_of(baseline=OURS)
    assert [row.cells["peer"].ratio for row in report.workloads.values()] == [0.5, 0.125, None]


def test_the_table_has_figures_misses_and_their_reasons():
    text = render_table(report_of())
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["Workload", "Figure (spread)", "peer", OURS] in rows
    assert ["single", "one stream, tokens/s", "100 (20%)", "200 (400%) 2.00x"] in rows
    assert ["schema", "one reply, s", "2.50 (0%)", "failed"] in rows
    assert ["geometric mean", "", "", "4.00x (2 of 3)"] in rows
    assert ["agent", "prompt tokens computed", "-", "6,600"] in rows
    assert f"schema on {OURS}: failed: the reply is not a JSON object" in text
    assert "schema on peer: only 2 of 3 runs" in text


def test_the_chart_is_plain_svg_with_longer_bars_for_better_figures():
    chart = ElementTree.fromstring(render_chart(report_of()))
    assert {shape.tag.removeprefix(SVG) for shape in chart} == {"title", "rect", "text", "path"}
    assert {OURS, "failed", "5 s, 8.00x"} <= {text.text for text in chart.iter(SVG + "text")}
    _, *bars = (float(rect.get("width")) for rect in chart.iter(SVG + "rect"))
    assert len(bars) == 7
    assert (bars[1] / bars[0], bars[3] / bars[2]) == pytest.approx((2, 8))


def test_each_headline_caps_its_ratios_and_names_its_worst_row():
    seconds = {"team": 1, "deep": 40, "restart": 10, "stall": 0.1, "hangup": 2, "agent": 1000}
    plan = plan_for(["peer=http://127.0.0.1:1", "ours=http://127.0.0.1:2"])
    trials = [Trial(name, "peer", 0, Measurement(10)) for name in seconds]
    trials += [Trial(name, "ours", 0, Measurement(figure)) for name, figure in seconds.items()]
    report = summarise(replace(plan, workloads=list(seconds)), [], trials)
    for shown in (render_table(report), render_chart(report)):
        assert "1.00x (3 of 11), worst deep 0.25x" in shown
        assert "4.00x (2 of 3), worst hangup 5.00x" in shown


def test_a_row_that_reruns_another_with_other_flags_is_shown_but_in_no_mean():
    rates = {"chat": 20, "chat-draft": 5}
    plan = plan_for(["peer=http://127.0.0.1:1", "ours=http://127.0.0.1:2"])
    trials = [Trial(name, "peer", 0, Measurement(10)) for name in rates]
    trials += [Trial(name, "ours", 0, Measurement(rate)) for name, rate in rates.items()]
    report = summarise(replace(plan, workloads=list(rates)), [], trials)
    assert report.workloads["chat-draft"].cells["ours"].ratio == 0.5
    for mean in (report.geometric_means["ours"], report.headlines["everyday work"]["ours"]):
        assert (mean.ratio, mean.workloads) == (pytest.approx(2), 1)
    assert "(1 of 2)" not in render_table(report)
    assert "chat-draft is chat with other flags, so it is in no mean." in render_table(report)
