"""TensorBoard, in a real browser, shows a comparison's metrics and hyperparameters."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from avalanche_sd.cli import main
from tests.support.runs import QUICK, results_in

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
DRIVER = shutil.which("chromedriver")
#: Much of the page is inside shadow roots, which `innerText` does not enter.
TEXT = """
const read = node => node.nodeType == 3 ? node.textContent.trim() : node.tagName == 'STYLE' ? '' :
    [...node.shadowRoot?.childNodes ?? [], ...node.childNodes].map(read).filter(Boolean).join('|');
return read(document.querySelector('tb-webapp') ?? document.head);
"""


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync window-size=1500,1100"
    for flag in [*flags.split(), f"user-data-dir={tmp_path / 'profile'}"]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


@pytest.fixture
def address(tmp_path):
    words = [
        "compare",
        "digits",
        "--methods=naive,gpm-sd",
        "--seeds=0",
        "--out",
        str(tmp_path / "out"),
    ]
    for method in ("naive", "gpm-sd"):  # here, which is quicker than in new processes
        main(["run", f"digits/{method}", *QUICK, "--out", str(tmp_path / f"out/{method}/seed0")])
    assert main([*words, *QUICK]) == 0
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(tmp_path / "out")]
    command += ["--host=127.0.0.1", "--port=0", "--load_fast=false"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            yield next(filter(None, found))[0]
        finally:
            server.kill()


@pytest.mark.skipif(
    not (BROWSER and DRIVER and find_spec("selenium")),
    reason="needs Chromium, chromedriver and the extra avalanche-sd[browser]",
)
@pytest.mark.slow
def test_the_charts_show_our_metrics(address, browser, tmp_path):
    from selenium.webdriver.support.wait import WebDriverWait

    def wait_for(*words):
        WebDriverWait(browser, 90).until(
            lambda _: all(word in browser.execute_script(TEXT) for word in words), str(words)
        )

    finals = [results_in(tmp_path / f"out/{method}/seed0")["acc"] for method in ("naive", "gpm-sd")]
    browser.get(f"{address}/?tagFilter=accuracy/ACC|dim_R_hat/fc1#timeseries")
    # The table under each chart holds the last value of each run.
    wait_for("naive/seed0", "gpm-sd/seed0", "dim_R_hat|/fc1", *(str(acc)[:4] for acc in finals))
    browser.get(f"{address}/?#hparams")
    wait_for("|method|", "|gpm-sd|", "|naive|", "accuracy/validation_ACC", "accuracy/BWT")
