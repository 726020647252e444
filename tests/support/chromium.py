"""Launch Chromium for the tests of the hosts' front ends."""

import shutil
from contextlib import contextmanager

from copyward.tests.support.skips import skip_except_in_ci

# Unlike a page's routes, this also covers websockets and Chromium's own requests.
_LOOPBACK_ONLY_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def open_chromium():
    """Yield a Playwright browser that can reach only 127.0.0.1.

    Do not use it in a session-scoped fixture: while it is open, no test can run an event loop.
    """
    if not (executable_path := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_except_in_ci("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    flags = [_LOOPBACK_ONLY_FLAG, "--disable-gpu"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable_path, args=flags) as browser,
    ):
        yield browser
