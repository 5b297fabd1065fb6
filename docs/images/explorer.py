"""Make the README's screenshot: python docs/images/explorer.py

It needs the `browser` extra, and Chromium on PATH.
"""

import sys
import tempfile
from pathlib import Path

from PIL import Image

root = Path(__file__).parents[2]
sys.path.insert(0, str(root / "tests" / "explorer" / "browser"))
import page_driver as driver  # noqa: E402

path = Path(__file__).with_suffix(".png")
with (
    tempfile.TemporaryDirectory() as directory,
    driver.Server(Path(directory), root / "examples" / "iris.arff", "--no-browser") as server,
    driver.launch_chromium() as browser,
):
    page = browser.new_page(viewport={"width": 1280, "height": 1030}, reduced_motion="reduce")
    page.set_default_timeout(driver.TIMEOUT_SECONDS * 1000)
    page.goto(server.url)
    driver.open_tab(page, "Train")
    for model in "Linear SVM", "Logistic regression", "SVM":
        driver.select_option(page, "Model", model)
        driver.run_training(page)
    page.get_by_role("tab", name="Plots").click()
    driver.wait_for_plots(page)
    page.mouse.move(0, 0)
    page.screenshot(path=path)

# A 256-color palette makes the file much smaller.
Image.open(path).quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3).save(path, optimize=True)
