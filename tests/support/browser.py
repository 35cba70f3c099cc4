"""Headless Chromium, which asks nothing of the network by itself."""

import os
import shutil

from selenium import webdriver


def open_browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    quiet = ["disable-background-networking", "disable-component-update", "disable-sync", "disable-quic"]
    for flag in ["headless", "disable-gpu", "no-first-run", "window-size=1280,640", *quiet]:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it.
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
