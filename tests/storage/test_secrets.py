"""No part of a URL that may be a secret is ever repeated."""

import functools
import http.server
import os
import pickle
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import embzarr
from embzarr import CheckpointError, StorageError, UsageError
from embzarr.storage import open_store, retries
from tests.storage.test_remote import RangeHandler

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)
PASSWORDS = [f"s3cr{odd}3t0k" for odd in ["", *"/?#@: '\"[]\\%\né", "%2F", "\u2100", "://", "@127.0.0.1/"]]
PASSWORDS += ["123/s3cr3t0k"]


def assert_no_secret(*texts):
    for text in map(str, texts):
        assert "s3cr" not in text and "3t0k" not in text


def assert_fails_without_secret(url, kind=CheckpointError):
    with pytest.raises(kind) as caught:
        embzarr.open(url)
    error = caught.value
    assert_no_secret(*traceback.format_exception(error))
    while error:
        assert_no_secret(error, repr(error), vars(error))
        error = error.__cause__ or error.__context__
    return str(caught.value)


class Handler(RangeHandler):
    def do_GET(self):
        if status := {"denied": 403, "down": 503}.get(self.path.split("/")[1]):
            body = f"no {self.path} <Token-0>{self.headers['x-amz-security-token']}</Token-0>".encode()
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return self.wfile.write(body)
        return super().do_GET()


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Serves `tmp_path`, and is every store's endpoint."""
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_"))]:
            monkeypatch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://{host}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_SESSION_TOKEN": "s3cr3t0k",
            "AZURE_STORAGE_ENDPOINT": f"http://{host}",
            "AZURE_STORAGE_ACCOUNT_NAME": "account",
            "AZURE_STORAGE_SAS_TOKEN": "sv=1&sig=s3cr%2B3t0k",
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        yield host
        server.shutdown()


def test_a_url_with_a_password_works_and_does_not_show_it(host, cli):
    embzarr.write("c", {"t": VALUES})
    np.save("t.npy", VALUES)
    url = f"http://reader:s3cr3t0k@{host}"
    checkpoint = embzarr.open(f"{url}/c")
    pickled = pickle.dumps(checkpoint.tables["t"].weight)
    assert checkpoint.path == f"http://{host}/c"
    np.testing.assert_array_equal(pickle.loads(pickled), VALUES)
    assert_no_secret(checkpoint, checkpoint._repr_html_(), pickled)
    for command, status in {
        "info {}/c": 0,
        "verify --json {0}/c {0}/absent": 1,
        "stats {}/c --html page.html": 0,
        "archive {}/c archived": 0,
        "import {}/t.npy imported": 0,
        "import {}/c unused": 2,
        "import {}/absent unused --json": 1,
        "import t.npy {}/new": 3,
        "convert c {}/new --to safetensors": 2,
        "ls {}": 3,
    }.items():
        assert_no_secret(result := cli(*command.format(url).split()))
        assert result.status == status, (command, result)
    assert_no_secret(*(file.read_bytes() for file in Path().rglob("*") if file.is_file()))


def test_a_delta_finds_its_base_behind_a_url_with_a_password(host):
    torch = pytest.importorskip("torch")
    from embzarr.torch import save

    model = torch.nn.ModuleDict({"t": torch.nn.Embedding(2000, 4)})
    save("base", model)
    model["t"].weight.data[7] = 1
    save("delta", model, base="base")
    delta = embzarr.open(f"http://reader:s3cr3t0k@{host}/delta")
    assert delta.base == f"http://{host}/base"
    np.testing.assert_array_equal(delta.tables["t"].weight, model["t"].weight.detach())


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize(
    "form",
    [
        "http://127.0.0.1:{password}@{host}/denied",
        "http://{host}/denied?signature={password}",
        "http://{host}/denied#{password}",
        "s3://key:{password}@denied/c",
        "az://key:{password}@denied/c",
        "abfs://denied:{password}@account.dfs.core.windows.net/c",
        "az://denied/c?sv=1&sig={password}",
        "file://reader:{password}@{host}/c",
        "ftp://reader:{password}@{host}/c",
        "HTTP://reader:{password}@{host}/c",
        " http://reader:{password}@{host}/c",
        "http:/reader:{password}@{host}/c",
        "http://reader:{password}@{host}/c\0",
        "http://reader:{password}@{host}/a/../c",
        "http://reader:{password}@{host}:port/c",
    ],
)
def test_a_url_that_is_refused_or_denied(form, password, host):
    assert_fails_without_secret(form.format(password=password, host=host))


def test_a_password_with_no_host_after_it():
    for url in "http://reader:s3cr3t0k", "s3://key:s3cr3t0k/bucket", Path("s3://key:s3cr3t0k@bucket/c"):
        assert_fails_without_secret(url, UsageError)


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize(
    ("name", "url"), [("AWS_ENDPOINT_URL", "s3://denied/c"), ("AZURE_STORAGE_ENDPOINT", "az://denied/c")]
)
def test_a_password_in_an_endpoint(name, url, password, host, monkeypatch):
    monkeypatch.setenv(name, f"http://127.0.0.1:{password}@{host}")
    assert_fails_without_secret(url)


def test_a_password_in_a_proxy(host, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("HTTP_PROXY", f"http://reader:s3cr3t0k@{host}")
    monkeypatch.setattr(Handler, "do_GET", lambda handler: handler.send_error(407))
    assert "407" in assert_fails_without_secret("s3://denied/c")


def test_a_profile_whose_endpoint_is_malformed(host, monkeypatch):
    keys = "aws_access_key_id = dummy\naws_secret_access_key = dummy"
    Path("config").write_text(f"[profile p]\n{keys}\nendpoint_url = http://reader:s3cr/ 3t0k@{host}_\t_\n")
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL":
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "none")
    monkeypatch.setenv("AWS_PROFILE", "p")
    assert "Invalid endpoint" in assert_fails_without_secret("s3://denied/c", UsageError)


@pytest.mark.parametrize("url", ["http://reader:s3cr3t0k@{}/down", "s3://down/c", "az://down/c"])
def test_an_outage_is_logged_without_secrets(url, host, monkeypatch, caplog):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://reader:s3cr3t0k@{host}")
    for name, seconds in (("PATIENCE", 0.3), ("FIRST_PAUSE", 0.002), ("LONGEST_PAUSE", 0.002)):
        monkeypatch.setattr(retries, name, seconds)
    assert "503" in assert_fails_without_secret(url.format(host), StorageError)
    assert "retrying" in caplog.text
    assert_no_secret(*map(vars, caplog.records))


@pytest.mark.parametrize(
    "url", ["s3://bucket/run@2/c", "https://[::1]:8000/c", "abfss://data@account.dfs.core.windows.net/c@2"]
)
def test_what_is_no_secret_stays(url):
    assert open_store(url).location == url
