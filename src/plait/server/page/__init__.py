"""The chat page. It is one response, since a browser could not send an API key for a script or a style sheet."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from starlette.responses import Response


def chat_page(status: int = 200) -> Response:
    html, policy = _assemble()
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return Response(html, status, headers, media_type="text/html")


@cache
def _assemble() -> tuple[str, str]:
    """The page, and a policy under which nothing else can run or load."""
    style, script = _read("chat.css"), _read("markdown.js") + _read("api.js") + _read("chat.js")
    html = _read("chat.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, policy


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
