"""Downloads by the hub's real client, from a hub of our own on loopback."""

import errno
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download, snapshot_download

import plait
from plait.checkpoint.files import list_tensors
from plait.config.source import find_model
from tests.support.checkpoints import greedy

NAME, WEIGHTS = "someone/model", "model.safetensors"


class Hub(ThreadingHTTPServer):
    """It has one repository, whose branch `main` is at `commit`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"pytorch_model.bin": b"unwanted"}
        self.commit, self.commits = "a" * 40, ["a" * 40]
        self.gated = self.down = False
        self.cuts = False  # downloads of the weights end half-way
        self.announces_cuts = False  # in Content-Length, as a proxy would that has kept only a part
        self.sent = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
        revision = parts[3] if len(parts) > 3 else "main"
        commit = hub.commit if revision == "main" else revision
        if hub.down:
            self.reply(503)
        elif "/".join(parts[:2]) != NAME:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif commit not in hub.commits:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif parts[2:3] == ["resolve"]:
            self.send_file("/".join(parts[4:]), commit)
        elif parts[2:3] == ["tree"]:
            tree = [{"type": "file", "path": name, "size": len(x), "oid": tag(x)} for name, x in hub.files.items()]
            self.reply(200, body=json.dumps(tree).encode())
        else:
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self.reply(200, body=json.dumps(info).encode())

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, name, commit):
        hub, data = self.server, self.server.files[name]
        if hub.gated:  # its list of files is public
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{tag(data)}"'}
        if self.command == "HEAD":
            return self.reply(200, headers, data)
        hub.sent.append((commit, name))
        if first := int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-")):
            headers["Content-Range"], data = f"bytes {first}-{len(data) - 1}/{len(data)}", data[first:]
        if name == WEIGHTS and hub.cuts:
            headers |= {} if hub.announces_cuts else {"Content-Length": len(data)}
            data = data[: len(data) // 2]
        return self.reply(206 if first else 200, headers, data)

    def reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


def tag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with Hub(tiny().folder) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "caché"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(file_download, "time", type("Hasty", (), {"sleep": lambda seconds: None}))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def download():
    return list_tensors(find_model(NAME))["model.norm.weight"].path.read_bytes()


def test_a_model_is_fetched_once_and_then_serves_offline_or_with_the_hub_down(hub, tiny, monkeypatch):
    for change in (lambda: None, lambda: setattr(hub, "down", True), lambda: go_offline(monkeypatch)):
        change()
        with plait.Engine(NAME, dtype="float32", max_total_tokens=64) as engine:
            tiny().assert_greedy(tiny().tokenizer.encode("Hi"), engine.generate("Hi", greedy(3)))
    assert sorted(name for _, name in hub.sent) == sorted(set(hub.files) - {"pytorch_model.bin"})


def test_the_weights_come_from_the_commit_that_the_config_came_from(hub):
    source = find_model(NAME)
    hub.commits.append(commit := "b" * 40)
    hub.commit = commit
    list_tensors(source)
    assert {commit for commit, _ in hub.sent} == {"a" * 40} and find_model(NAME).folder.name == commit


def test_each_refusal_of_the_hub_is_named(hub, monkeypatch):
    with pytest.raises(plait.ConfigError, match=r"someone/absent is not a folder, and the hub has no such .* login"):
        find_model("someone/absent")
    with pytest.raises(plait.ConfigError, match="someone/model has no revision 'v2'"):
        find_model(NAME, "v2")
    hub.down = True
    with pytest.raises(plait.ConfigError, match=r"could not be fetched from the hub \("):
        find_model(NAME)
    hub.down, hub.gated = False, True
    with pytest.raises(plait.ConfigError, match="is gated; accept its terms"):
        find_model(NAME)


def test_offline_what_is_not_cached_is_blamed_on_that(hub, monkeypatch):
    with monkeypatch.context() as patch:
        go_offline(patch)
        with pytest.raises(plait.ConfigError, match="HF_HUB_OFFLINE is set"):
            find_model(NAME)
    plait.ModelSpec.from_pretrained(NAME)
    go_offline(monkeypatch)
    with pytest.raises(plait.ConfigError, match="HF_HUB_OFFLINE is set"):
        download()


def test_offline_a_cache_that_another_program_filled_needs_only_the_files_that_are_used(hub, monkeypatch):
    hub.files["params.json"] = b"{}"
    snapshot_download(NAME, ignore_patterns=["params.json", "*.bin"])
    go_offline(monkeypatch)
    assert download() == hub.files[WEIGHTS]


@pytest.mark.parametrize("announced", [False, True], ids=["interrupted", "truncated"])
def test_a_download_that_ends_early_is_not_kept(hub, announced):
    hub.cuts, hub.announces_cuts = True, announced
    with pytest.raises(plait.ConfigError, match=r"could not be fetched from the hub \(.*(complete|size).*try again"):
        download()
    hub.cuts = False
    assert download() == hub.files[WEIGHTS]


def test_a_full_disk_is_named_with_its_folder_and_the_next_try_works(hub, monkeypatch):
    def fill_up(url, file, **options):
        file.write(hub.files[WEIGHTS][:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    source = find_model(NAME)
    with monkeypatch.context() as patch:
        patch.setattr(file_download, "http_get", fill_up)
        with pytest.raises(plait.ConfigError, match=r"cannot be written to .*caché \(No space left .*download_dir"):
            list_tensors(source)
    assert download() == hub.files[WEIGHTS]


def test_a_download_folder_that_cannot_be_made_is_named(hub, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(plait.ConfigError, match=r"cannot be written to .*file \(Not a directory"):
        find_model(NAME, download_dir=str(tmp_path / "file"))
