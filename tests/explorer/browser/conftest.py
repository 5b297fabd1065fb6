import signal

import pytest
from page_driver import TIMEOUT_SECONDS, Server, launch_chromium


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A shared server, since it takes seconds to start. No test depends on another's state."""
    with Server(tmp_path_factory.mktemp("server"), "--no-browser") as server:
        yield server
        assert server.stop(signal.SIGINT) == 0
    assert server.log_path.read_text() == ""
    assert list(server.temporary_directory.iterdir()) == []


@pytest.fixture(scope="session")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def context(browser):
    context = browser.new_context(viewport={"width": 1100, "height": 800}, reduced_motion="reduce")
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    context.set_default_timeout(TIMEOUT_SECONDS * 1000)
    return context


@pytest.fixture(scope="session")
def monitored_page(context, server):
    """A page, with lists of the URLs that it requested and of its JavaScript errors."""
    page = context.new_page()
    urls, errors = [], []

    def record_console_error(message):
        if message.type == "error":
            errors.append(message.text)

    page.on("request", lambda request: urls.append(request.url))
    page.on("websocket", lambda socket: urls.append(socket.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", record_console_error)
    page.goto(server.url)
    yield page, urls, errors
    page.close()


@pytest.fixture
def page(monitored_page, server):
    """The page. After each test, it must have no errors and no requests to another server."""
    page, urls, errors = monitored_page
    yield page
    allowed_prefixes = server.url, server.url.replace("http", "ws"), "data:"
    assert [url for url in urls if not url.startswith(allowed_prefixes)] == []
    assert errors == []
