"""Uses the page as a reader does, in Chromium with the network off."""

import contextlib
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

import jaxmetrics as jm
from tests.analysis.sweeps import run_frame
from tests.writers.samples import write_all

CHROMIUM = shutil.which("chromium")
BLUE, ORANGE = "rgb(0, 114, 178)", "rgb(230, 159, 0)"
PATIENCE = 60_000  # milliseconds, for a busy machine

pytestmark = [pytest.mark.end_to_end, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        # No name resolves, so the browser's own background requests go nowhere either.
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


@contextlib.contextmanager
def opened(browser, file, width, **device):
    """Fails if the page says anything in the console, or asks for any other file."""
    size = {"width": width, "height": 900}
    with browser.new_context(offline=True, viewport=size, **device) as context:
        page, said, requests = context.new_page(), [], []
        page.set_default_timeout(PATIENCE)
        page.on("console", lambda message: said.append(message.text))
        page.on("pageerror", lambda error: said.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        settle(page)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert (said, requests) == ([], [file.as_uri()])


def settle(page):
    """Waits for the panels near the screen, which are drawn one at a time."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done, 50)))")
    page.wait_for_function("() => [...near].every(x => !outdated.has(x) || !isVisible(x))")


def place(plot, x, y):
    """The pixel of a point, as plotly itself has placed it."""
    plot.scroll_into_view_if_needed()
    settle(plot.page)
    return plot.evaluate(
        """(plot, [x, y]) => {
            const [box, {xaxis, yaxis}] = [plot.getBoundingClientRect(), plot._fullLayout];
            return [box.x + xaxis._offset + xaxis.d2p(x), box.y + yaxis._offset + yaxis.d2p(y)];
        }""",
        [x, y],
    )


def hovered(plot, x, y):
    """The lines of the hover box at a point. All of the box must be on the screen."""
    page = plot.page
    page.mouse.move(*place(plot, x, y))
    box, size = page.locator("#hover").bounding_box(), page.viewport_size
    assert 0 <= box["x"] <= size["width"] - box["width"]
    assert 0 <= box["y"] <= size["height"] - box["height"]
    assert page.locator("#hover").evaluate("box => box.scrollWidth <= box.clientWidth")
    return [line for line in page.locator("#hover p").all_text_contents() if line]


def colours(plot):
    settle(plot.page)
    return set(plot.locator(".js-line").evaluate_all("all => all.map(x => x.style.stroke)"))


def range_of(plot, axis):
    settle(plot.page)
    return plot.evaluate(f"plot => plot.layout.{axis}axis.range")


def test_hovering_zooming_hiding_and_sorting(browser, tmp_path):
    with jm.Reporter([jm.writers.Jsonl(tmp_path / "runs")]) as reporter:
        for lr, seed, step in np.ndindex(2, 5, 3):
            loss = np.inf if (lr, seed, step) == (0, 1, 2) else 1 / (1 + step)
            results = {"return": 100 * lr + 10 * step + seed, "loss": loss}
            reporter.write(results, 500 * step, config={"lr": lr + 1, "seed": seed})
    jm.to_html(tmp_path / "runs", out=tmp_path / "page.html")
    with opened(browser, tmp_path / "page.html", 1280) as page:
        returns, losses = page.locator(".plot:visible").all()
        expect(page.locator("figcaption span:visible")).to_have_text(["return", "loss"])
        expect(page.locator("figure li:visible")).to_have_text(
            "lr=1: 1 infinite value in 'lr=1,seed=1'"
        )
        assert colours(returns) == colours(losses) == {BLUE, ORANGE}

        step, first, second = hovered(returns, 500, 60)
        assert (step, first[:10], second[:11]) == ("step 500", "lr=1: 12 [", "lr=2: 112 [")

        page.mouse.move(*place(losses, 400, 0.7))
        page.mouse.down()
        page.mouse.move(*place(losses, 1020, 0.7), steps=3)
        page.mouse.up()
        zoomed = range_of(losses, "x")
        assert range_of(returns, "x") == zoomed == pytest.approx([400, 1020], abs=20)
        assert range_of(losses, "y") == pytest.approx([1 / 3, 1 / 2], abs=0.02)

        page.locator("nav [data-group]").first.click()
        assert colours(returns) == colours(losses) == {ORANGE} and range_of(returns, "x") == zoomed
        assert range_of(returns, "y") == pytest.approx([110, 124], abs=1)
        expect(page.locator("tr.hidden")).to_have_count(5)
        page.locator("nav [data-group]").first.click()
        assert colours(returns) == {BLUE, ORANGE}

        page.mouse.dblclick(*place(losses, 700, 0.48))
        assert range_of(returns, "x")[0] <= 0

        names = page.locator("tbody button")
        at_first = names.all_text_contents()
        assert at_first[:3] == ["lr=1,seed=1", "lr=2,seed=4", "lr=2,seed=3"]
        for first in ("lr=1,seed=0", "lr=2,seed=4", "lr=1,seed=1"):  # 20 sorts before 120
            page.locator("thead").get_by_text("return").click()
            expect(names.first).to_have_text(first)
        assert names.all_text_contents() == at_first

        names.first.click()
        assert colours(returns) == {BLUE, ORANGE, "rgb(0, 0, 0)"}
        page.get_by_text("Show all runs").click()
        expect(names.last).to_be_in_viewport()


def test_users_text_stays_text_and_fits_a_phone(browser, tmp_path):
    text = "</script><!--<img src=x onerror=alert(1)><b>&amp;$x$%{y}\"'" + "long" * 20
    runs = pd.concat(
        run_frame(f"{text}{n}", {1: 1, 2: 2, 3: -np.inf}, **{text: f"{text}{n}"}) for n in range(2)
    )
    runs = runs.rename(columns={"return": text})
    jm.to_html(runs, by=text, log="xy", out=tmp_path / "page.html")
    with opened(browser, tmp_path / "page.html", 360, is_mobile=True, has_touch=True) as page:
        for part in ("figcaption", "nav [data-group]", "thead", "tbody button", "td.config", "li"):
            assert text in page.locator(part).first.text_content()
        assert page.locator(".plot").bounding_box()["width"] > 300
        page.touchscreen.tap(*place(page.locator(".plot"), 2, 2))
        expect(page.locator("#hover")).to_contain_text(f"{text}0: 2")
        expect(page.locator("#picked")).to_contain_text(text)
        assert page.locator("img").count() == 0
        assert page.locator("b").all_text_contents() == ["2", "2"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """14 groups of 5 seeds. The first loses a seed, the second stops, and the third spikes."""
    runs = []
    for group, seed in np.ndindex(14, 5):
        steps = 50 if (group, seed) == (0, 0) or group == 1 else 100
        points = {10_000 * at: group + seed / 100 for at in range(steps)}
        if (group, seed) == (2, 3):
            points[700_000] = 40
        config = {"learning_rate": group, "discount_factor": 0.99, "optimizer": f"adam {group % 2}"}
        config |= {f"another_setting_{number}": 1000 + group for number in "abcdefgh"}
        runs.append(run_frame(f"g{group}/s{seed}", points, seed=seed, **config))
    file = tmp_path_factory.mktemp("sweep") / "page.html"
    jm.to_html(pd.concat(runs), by=["learning_rate", "discount_factor", "optimizer"], out=file)
    return file


@pytest.mark.parametrize("width", [1280, 360])
def test_the_hover_box_is_whole_and_true_and_a_spike_picks_its_seed(browser, sweep, width):
    def label(group):
        return f"learning_rate={group}, discount_factor=0.99, adam {group % 2}"

    with opened(browser, sweep, width) as page:
        plot = page.locator(".plot")
        expect(page.locator("nav [data-group]:visible")).to_have_count(14)
        assert page.locator("nav").evaluate("nav => nav.scrollHeight <= nav.clientHeight")
        step, *early = hovered(plot, 0, 25)
        assert step == "step 0"
        assert [line.partition(" [")[0] for line in early] == [
            f"{label(group)}: {group}.02" for group in range(14)
        ]
        step, *late = hovered(plot, 990_000, 25)
        assert step == "step 990,000" and len(late) == 13 and label(1) not in "".join(late)
        assert late[0] == f"{label(0)}: 0.01 to 0.04 in 4 of 5 seeds"
        assert hovered(plot, 700_000, 40)[:2] == ["step 700,000", "g2/s3: 40"]

        page.mouse.click(*place(plot, 700_000, 40))
        expect(page.locator("#picked")).to_have_text("g2/s3")
        expect(page.locator('tbody [aria-pressed="true"]')).to_have_text("g2/s3")
        assert "rgb(0, 0, 0)" in colours(plot)
        page.keyboard.press("Escape")
        expect(page.locator("#picked")).to_be_hidden()
        assert "rgb(0, 0, 0)" not in colours(plot)


def test_printing_keeps_every_column_and_the_whole_panel(browser, sweep):
    with opened(browser, sweep, 1280) as page:
        page.evaluate(
            """addEventListener("beforeprint", () => {
                const parts = document.querySelectorAll("th, td, .main-svg");
                const rights = [...parts].map(x => x.getBoundingClientRect().right);
                window.rightmost = Math.max(...rights) - document.body.getBoundingClientRect().left;
            })"""
        )
        page.pdf(format="A4")
        assert 600 < page.evaluate("rightmost") <= 718  # A4 with margins of 1 cm
        settle(page)
        assert page.locator(".main-svg").first.bounding_box()["width"] > 1100


@pytest.mark.parametrize("width", [1280, 360])
def test_layers_histograms_and_tables_follow_the_picked_run_and_the_search(
    browser, tmp_path, width
):
    records = []
    for seed, step in np.ndindex(2, 20):
        results = {"loss": 1 / (1 + step), "lr": 0.1, "sizes": np.array([0, 1, 3 + 4 * seed, 0])}
        results |= {f"h/{n}/rms": 100 * seed + n + step / 100 for n in range(48)}
        results |= {"worst/id": np.array([1000 + seed])}
        kinds = {
            "kinds": {"sizes": "histogram", "worst/id": "table"},
            "edges": {"sizes": (0, 1, 2)},
        }
        records.append(jm.Record(10 * step, results, run=seed, **kinds))
    write_all(jm.writers.Jsonl(tmp_path / "runs"), records)
    jm.to_html(tmp_path / "runs", out=tmp_path / "page.html")
    with opened(browser, tmp_path / "page.html", width) as page:
        titles, plots = page.locator("figcaption:visible"), page.locator(".plot:visible")
        for seed, share in enumerate(["75%", "87.5%"]):
            keys = [f"{key} in seed_{seed}" for key in ("h/*/rms", "sizes", "worst")]
            assert hovered(plots.nth(1), 50, 17) == ["step 50", f"layer 17: {100 * seed + 17}.05"]
            assert hovered(plots.nth(2), 190, 1) == ["step 190", f"1 to 2: {share}"]
            expect(titles).to_have_text(["loss", *keys])
            expect(page.locator("figure td:visible")).to_have_text(str(1000 + seed))
            page.locator("tbody button").last.click()

        search = page.get_by_label("Find a key")
        search.fill("h/3/")
        expect(titles).to_have_text(["h/3/rms"])
        assert hovered(plots, 100, 50) == ["step 100", "seed_0: 3.1", "seed_1: 103.1"]
        for text, found in {
            "LR": ["lr"],
            "h/3": ["h/3/rms"],
            "rms h*": [re.compile(r"h/\*/")],
        }.items():
            search.fill(text)
            expect(titles).to_have_text(found)
        search.fill("(")
        expect(page.get_by_role("status")).to_have_text("No key has that in it.")
        search.fill("")
        expect(titles).to_have_count(4)
