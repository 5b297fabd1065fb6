"""Access control. Every request here goes to a server that these tests started."""

import http.client
import http.server
import os
import re
import shlex
import signal
import stat
import subprocess
import sys
import threading

import psutil
import pytest
from page_driver import IRIS, TIMEOUT_SECONDS, Server, open_data, open_tab
from playwright.sync_api import expect

WEBSOCKET_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


def send_request(server, path, method="GET", body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT_SECONDS)
    try:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


@pytest.fixture(scope="module")
def endpoints(monitored_page, server):
    """For each endpoint: its path after the token, the request's arguments, and its status."""
    page = monitored_page[0]
    open_tab(page, "Predict")
    with page.expect_request(re.compile("/upload/")) as upload_request:
        page.locator("input[type=file]").first.set_input_files(IRIS)
    form = '--B\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\nx\r\n--B--\r\n'
    upload_arguments = {
        "method": "POST",
        "body": form,
        "Content-Type": "multipart/form-data; boundary=B",
    }
    socket = "_nicegui_ws/socket.io/?EIO=4&transport="
    return {
        "page": ("", {}, 200),
        "upload": (upload_request.value.url.removeprefix(server.url), upload_arguments, 200),
        "websocket": (f"{socket}websocket", WEBSOCKET_HEADERS, 101),
        "polling": (f"{socket}polling", {}, 200),
    }


@pytest.fixture(params=["page", "upload", "websocket", "polling"])
def endpoint(request, endpoints):
    return endpoints[request.param]


def test_the_server_listens_only_on_loopback(server):
    processes = [server.process, *server.process.children(recursive=True)]
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert [socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN] == [
        ("127.0.0.1", server.port)
    ]
    assert {socket.raddr.ip for socket in sockets if socket.raddr} <= {"127.0.0.1"}


def test_a_foreign_host_or_origin_is_rejected(server, endpoint):
    path, request, expected_status = endpoint

    def get_status(**headers):
        return send_request(server, server.path + path, **request, **headers)[0]

    assert get_status(Origin=f"http://{server.host}") == expected_status
    tunnel_host = "localhost:9000"
    assert get_status(Host=tunnel_host, Origin=f"http://{tunnel_host}") == expected_status
    for name in "other.example", "127.0.0.1.other.example", "localhost.other.example":
        host = f"{name}:{server.port}"
        assert get_status(Host=host) == get_status(Host=host, Origin=f"http://{host}") == 403
        assert get_status(Origin=f"http://{host}") == 403
    assert (
        get_status(Origin="null") == get_status(Origin=f"http://127.0.0.1:{server.port + 1}") == 403
    )


def test_a_request_without_the_token_is_rejected(server, endpoint):
    path, request, _ = endpoint
    token = server.path.strip("/")
    assert len(token) >= 32
    for prefix in "/", f"/{token[:-1]}/", f"/{token}0/", "/%C3%A9/":
        status, text = send_request(server, prefix + path, **request)
        assert status == 403
        assert token not in text


@pytest.mark.parametrize(
    ("header", "expected_status", "message"),
    [
        ({"Content-Length": str(10**9 + 10**5)}, 413, "limit is 1 GB"),
        ({"Transfer-Encoding": "chunked"}, 411, "Content-Length"),
    ],
)
def test_the_server_enforces_the_upload_limit(server, endpoints, header, expected_status, message):
    status, text = send_request(server, server.path + endpoints["upload"][0], "POST", **header)
    assert status == expected_status
    assert message in text


def test_another_origin_cannot_frame_the_page_or_open_its_websocket(context, server):
    class FramingHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<iframe src="{server.url}"></iframe>'.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FramingHandler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page = context.new_page()
        with page.expect_event("requestfailed", lambda request: request.url == server.url):
            page.goto(f"http://127.0.0.1:{site.server_port}/")
        assert page.frames[1].url != server.url
        socket = f"ws://{server.host}{server.path}_nicegui_ws/socket.io/?EIO=4&transport=websocket"
        connect_script = """url => new Promise(resolve => Object.assign(new WebSocket(url),
            {onopen: () => resolve("open"), onerror: () => resolve("refused")}))"""
        assert page.evaluate(connect_script, socket) == "refused"
        page.close()
        site.shutdown()


def test_the_token_and_uploads_are_private_and_deleted_at_exit(context, tmp_path):
    """A mock browser records its command line, which other users could read."""
    os.mkfifo(fifo_path := tmp_path / "seen")
    script = tmp_path / "browser"
    script.write_text(f'#!/bin/sh\necho "$1" > {shlex.quote(str(fifo_path))}\n')
    script.chmod(0o700)
    (upload_path := tmp_path / "long.csv").write_text("x,y\n" + "1.5,a\n2.5,b\n" * 100_000)
    (home := tmp_path / "home").mkdir()
    with Server(tmp_path, IRIS, BROWSER=str(script), HOME=str(home)) as server:
        opened_url = fifo_path.read_text().strip()
        (redirect,) = home.glob("widemargin-*.html")
        assert opened_url == redirect.as_uri()
        assert stat.S_IMODE(redirect.stat().st_mode) == 0o600
        assert server.path.strip("/") not in opened_url
        page = context.new_page()
        page.goto(opened_url)
        expect(page.locator("header")).to_contain_text(IRIS.name)
        open_data(page, upload_path)
        (directory,) = server.temporary_directory.glob("widemargin-*")
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        assert list(directory.glob("*/long.csv"))
        worker = server.find_worker()
        assert server.stop(signal.SIGHUP) == 0  # As when its terminal is closed.
        page.close()
    assert not worker.is_running()
    assert not redirect.exists()
    assert list(server.temporary_directory.iterdir()) == []
    assert server.log_path.read_text() == ""


def test_a_missing_extra_is_reported_with_its_install_command():
    script = "import sys; sys.modules['nicegui'] = None; from widemargin.cli import app; app()"
    result = subprocess.run(
        [sys.executable, "-c", script, "explore"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert 'pip install ".[explorer]"' in result.stderr
