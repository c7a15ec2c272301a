"""The page, in a real browser."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from support import simulated_labels, simulated_member

from obbstack.formats.writing import write

HOSTILE = '<img src=x onerror="alert(1)">$a_b$'.replace("=", ":")


@pytest.fixture
def browser(tmp_path):
    binary, driver = (
        shutil.which("chromium") or shutil.which("google-chrome"),
        shutil.which("chromedriver"),
    )
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = [
        "headless",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
    ]
    flags += ["disable-component-update", "disable-sync", f"user-data-dir={tmp_path / 'profile'}"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_page_is_offline_sorts_switches_layers_and_keeps_names_as_text(browser, cli, tmp_path):
    boxes, labels = simulated_labels(scenes=12)
    labels = labels.rename(classes=["</title><b>plane", "ship"])
    write(labels, tmp_path / "labels.csv")
    for k in range(2):
        write(simulated_member(boxes, labels, k, noise=0.06 + 0.06 * k), tmp_path / f"{k}.parquet")
    Image.fromarray(np.full((900, 900), 90, np.uint8)).save(tmp_path / "s000.png")
    members = [
        "--member",
        f"good={tmp_path / '0.parquet'}",
        "--member",
        f"{HOSTILE}={tmp_path / '1.parquet'}",
    ]
    cli(
        "compare",
        "--labels",
        tmp_path / "labels.csv",
        *members,
        "--images",
        tmp_path,
        "--report",
        tmp_path / "r.html",
    )
    assert (tmp_path / "r-figures/precision-recall.pdf").exists()

    browser.get("about:blank")
    browser.get_log("performance")
    browser.get(page := (tmp_path / "r.html").as_uri())

    def find(selector):
        return browser.find_elements("css selector", selector)

    assert "over the best member, good" in find(".answer")[0].text
    assert HOSTILE in [cell.get_attribute("textContent") for cell in find("#main td:first-child")]
    assert (len(find("img:not(.figure)")), len(find("svg b")), len(find(".scenes image"))) == (
        0,
        0,
        1,
    )
    assert all(image.get_property("naturalWidth") > 100 for image in find(".figure"))
    for falling in (True, False):
        find("#main th")[3].click()
        column = [float(cell.text) for cell in find("#main td:nth-child(4)")]
        assert column == sorted(column, reverse=falling)
    layer = find('.scenes g[data-layer="good"]')[0]
    assert layer.value_of_css_property("display") == "none"
    find('.layers input[value="good"]')[0].click()
    assert layer.value_of_css_property("display") != "none"

    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    addresses = [
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    ]
    assert {url for url in addresses if not url.startswith(("data:", "chrome"))} == {page}
