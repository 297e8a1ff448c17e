"""Makes the manual's pictures, each from a run that it makes now."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parent.parent
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
SCENARIOS = {"report": "configs/recovery.yaml"}


def main(pictures):
    pictures.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1000, "height": 345})
        for name, scenario in SCENARIOS.items():
            report = Path(folder, "report.html")
            subprocess.run([sys.executable, "-m", "cluster", "run", scenario, "--report", report], cwd=ROOT, check=True)
            page.goto(report.as_uri())
            page.wait_for_selector(".axis span")
            page.screenshot(path=pictures / f"{name}.png")
        browser.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
