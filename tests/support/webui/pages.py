"""Playwright page objects for the WebUI and the Copyward tab."""

import contextlib
import re

from playwright.sync_api import expect

JOB_TIMEOUT_MS = 300_000
_FINAL_STATUS_PATTERN = re.compile("Done:|Cancelled|nothing to do")


@contextlib.contextmanager
def open_page(chromium, server):
    with chromium.new_page(viewport={"width": 1500, "height": 1100}) as page:
        page.set_default_timeout(60_000)
        page.goto(server.url)
        page.locator("#tabs").wait_for()
        yield page


def open_tab(page, title, parent_selector="#tabs"):
    page.locator(f"{parent_selector} > .tab-nav").get_by_text(
        re.compile(rf"^\s*{title}\s*$", re.I)
    ).click()


class Panel:
    def __init__(self, page, title):
        open_tab(page, "Copyward")
        open_tab(page, title, "#copyward_panels")
        self.container = page.locator(f"#copyward_{title.lower()}")
        self.status, self.results, self.gallery, self.files = (
            page.locator(f"#copyward_{title.lower()}_{part}")
            for part in ("status", "results", "gallery", "files")
        )

    def get_field(self, label):
        label_locator = self.container.page.get_by_text(label, exact=True)
        return (
            self.container.locator("label")
            .filter(has=label_locator)
            .locator("input, textarea")
            .first
        )

    def fill_fields(self, **values):
        """Fill each field whose label is the keyword, such as `save_as` for "Save as"."""
        for label, value in values.items():
            field = self.get_field(label.replace("_", " ").capitalize())
            if not field.is_visible():
                self.container.get_by_text("More options").click()
            field.fill(str(value))

    def upload_files(self, *files):
        self.files.locator("input[type=file]").set_input_files(files)
        expect(self.files.locator("tr a")).to_have_count(len(files))

    def click_button(self, label):
        self.container.get_by_role("button", name=label, exact=True).click()

    def run_job(self, label):
        """Click the button `label`, and return the final status text."""
        self.click_button(label)
        return self.wait_for_status()

    def wait_for_status(self):
        final_status = self.status.get_by_text(_FINAL_STATUS_PATTERN).or_(
            self.status.get_by_role("alert")
        )
        final_status.wait_for(timeout=JOB_TIMEOUT_MS)
        return final_status.inner_text()

    def get_result_rows(self):
        rows = self.results.locator("tr").all()
        return [row.locator("td").all_inner_texts() for row in rows]
