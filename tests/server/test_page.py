"""The chat page, in headless Chromium: against a scripted server behind a path prefix, and against plait."""

import asyncio
import os
import re
import shutil
import threading

import pytest
from aiohttp import web
from playwright.sync_api import expect, sync_playwright

from plait.server.page import chat_page
from tests.bench.mock import event, serving
from tests.server.harness import PATIENCE

# The last keeps the browser itself from calling home.
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
HANG, DONE = object(), b"data: [DONE]\n\n"


def delta(**fields):
    return event({"choices": [{"delta": fields}]})


class Script:
    """Gives each chat request the next of `replies`: a status, or the pieces of a stream."""

    def __init__(self):
        self.replies, self.bodies, self.key, self.hung_up = [], [], None, threading.Event()

    async def answer(self, request):
        allowed = self.key is None or request.headers.get("Authorization") == f"Bearer {self.key}"
        if request.path.rstrip("/") == "/prefix":
            page = chat_page(200 if allowed else 401)
            return web.Response(body=page.body, status=page.status_code, headers=dict(page.headers))
        if not allowed:
            return web.Response(status=401)
        if request.path == "/prefix/v1/models":
            return web.json_response({"data": [{"id": "<i>scripted</i>"}]})
        assert request.path == "/prefix/v1/chat/completions"
        self.bodies.append(await request.json())
        if isinstance(reply := self.replies.pop(0), int):
            return web.json_response({"error": {"message": "The prompt is <b>too</b> long."}}, status=reply)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in reply:
            if piece is HANG:
                try:
                    await asyncio.Future()
                finally:
                    self.hung_up.set()
            await response.write(piece)
            await asyncio.sleep(0.002)
        return response


@pytest.fixture(scope="module")
def context():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on PATH, or its path in CHROMIUM")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        context = browser.new_context(viewport={"width": 360, "height": 640})
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.set_default_timeout(1000 * PATIENCE)
        context.new_page()  # one for all the tests, since each new one costs a process
        yield context
        browser.close()


@pytest.fixture
def script():
    script = Script()
    with serving([web.route("*", "/{path:.*}", script.answer)]) as url:
        script.url = f"{url}/prefix/"
        yield script


@pytest.fixture
def page(context, script):
    """Whatever a test does, the page must raise nothing, break no policy and ask for nothing else."""
    [page], urls, errors, logged = context.pages, [], [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: logged.append(message.text),
    }
    for name, listener in listeners.items():
        page.on(name, listener)
    page.goto(script.url)
    expect(page.locator("#model")).to_have_text("<i>scripted</i>")
    yield page
    for name, listener in listeners.items():
        page.remove_listener(name, listener)
    assert {url.removeprefix(script.url[:-1]) for url in urls} <= {"", "/", "/v1/models", "/v1/chat/completions"}
    assert errors == [text for text in logged if not text.startswith("Failed to load resource")] == []


def say(page, text, wait=True):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    if wait:
        expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_reasoning_markdown_and_figures(page, script):
    text = "# Plan\nUse **`é` twice**:\n\n3. one\n   - inner\n4. two\n```py\nif a:\n    **b**\n```\nDone."
    usage = {
        "prompt_tokens": 40,
        "completion_tokens": 30,
        "prompt_tokens_details": {"cached_tokens": 32},
        "completion_tokens_details": {
            "reasoning_tokens": 5,
            "accepted_prediction_tokens": 9,
            "rejected_prediction_tokens": 3,
        },
    }
    stream = b"".join(delta(content=letter) for letter in text).replace(b"\\u00e9", "é".encode())
    cut = stream.index("é".encode()) + 1
    opening = [b": keep-alive\n\n", delta(reasoning_content="Let me see.")]
    script.replies = [[*opening, stream[:cut], stream[cut:], event({"choices": [], "usage": usage}), DONE]]
    page.evaluate("() => { const times = [0, 250]; performance.now = () => times.shift() ?? 2250; }")
    say(page, "Hello")
    assert page.locator(".answer").inner_html() == (
        "<h3>Plan</h3><p>Use <strong><code>é</code> twice</strong>:</p>"
        '<ol start="3"><li>one<ul><li>inner</li></ul></li><li>two</li></ol>'
        '<figure><figcaption>py<button class="copy">Copy</button></figcaption>'
        "<pre><code>if a:\n    **b**</code></pre></figure><p>Done.</p>"
    )
    figures = "|".join(page.locator(".figures span").all_inner_texts())
    assert figures == "30 tokens|14.5 tokens/s|250 ms to first token|32 of 40 cached|9 of 12 drafts accepted"
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning (5 tokens)").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "if a:\n    **b**"


def test_markup_stays_text_and_fits_a_phone(page, script):
    markup = f'<img src="{script.url}leak" onerror="throw 1"><script>throw 2</script>![a](leak) [b](leak) {"w" * 200}'
    places = f"{markup}\n- {markup}\n# {markup}\n**{markup}** `{markup}`\n```{markup}\n{markup}"
    script.replies = [[delta(reasoning_content=markup), delta(content=places), DONE]]
    say(page, markup)
    assert page.locator("#log").text_content().count(markup) == 9
    assert page.locator("#log :is(img, script, a)").count() == 0
    assert page.evaluate("[...document.querySelectorAll('html, main')].map(node => node.scrollWidth)") == [360, 360]


def test_settings_history_and_a_new_chat(page, script):
    script.replies = [[delta(reasoning_content="Hm.", content="Hi."), DONE]] * 3
    say(page, "One")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Thinking").select_option("Off")
    page.get_by_label("Max tokens").fill("-1")
    say(page, "Never sent")
    page.get_by_label("Max tokens").fill("7")
    say(page, "Two")
    page.get_by_role("button", name="New chat").click()
    say(page, "Three")
    first, second, third = script.bodies
    usage = {"include_usage": True, "continuous_usage_stats": True}
    always = {"model": "<i>scripted</i>", "stream": True, "stream_options": usage}
    assert first == always | {"messages": [{"role": "user", "content": "One"}]}
    assert second.pop("messages") == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One"},
        {"role": "assistant", "content": "Hi.", "reasoning_content": "Hm."},
        {"role": "user", "content": "Two"},
    ]
    assert second == always | {"temperature": 0, "max_tokens": 7, "reasoning_effort": "none"}
    assert [message["content"] for message in third["messages"]] == ["Be brief.", "Three"]
    assert page.locator("article").count() == 2


def test_only_a_plain_enter_sends(page, script):
    script.replies = [[DONE]]
    page.get_by_label("Message").press("Enter")
    page.keyboard.type("a")
    page.keyboard.press("Shift+Enter")
    page.get_by_label("Message").dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    page.keyboard.type("b\n")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert [body["messages"][0]["content"] for body in script.bodies] == ["a\nb"]


@pytest.mark.parametrize(("button", "history"), [("Stop", ["One", "Half", "Two"]), ("New chat", ["Two"])])
def test_a_reply_shows_as_it_comes_and_can_be_cut_off(page, script, button, history):
    script.replies = [[delta(content="Half"), HANG], [DONE]]
    say(page, "One", wait=False)
    expect(page.locator(".answer")).to_have_text("Half")
    say(page, "Too early", wait=False)
    page.get_by_role("button", name=button).click()
    assert script.hung_up.wait(PATIENCE)
    say(page, "Two")
    assert [message["content"] for message in script.bodies[1]["messages"]] == history
    assert page.get_by_text("Stopped").count() == (button == "Stop") and page.locator("#error").is_hidden()


def test_errors_are_put_in_words_and_lose_no_text(page, script):
    script.replies = [400, [delta(content="Half"), event({"error": {"message": "It died."}})], [delta(content="Cut")]]
    say(page, "One")
    expect(page.get_by_role("alert")).to_have_text("The prompt is <b>too</b> long.")
    assert page.get_by_label("Message").input_value() == "One" and page.locator("article").count() == 0
    say(page, "Two")
    expect(page.get_by_role("alert")).to_have_text("It died.")
    say(page, "Three")
    expect(page.get_by_role("alert")).to_have_text("The reply broke off before its end.")
    assert page.locator(".answer").all_inner_texts() == ["Half", "Cut"]


def test_a_key_is_asked_for_and_stored_nowhere(page, script):
    script.key, script.replies = "right", [[delta(content="Hi."), DONE]]
    assert page.goto(script.url.removesuffix("/")).status == 401
    for key, words in (("wrong", "needs an API key"), ("right", "refused that API key")):
        expect(page.get_by_role("alert")).to_contain_text(words)
        page.keyboard.type(f"{key}\n")
    say(page, "Hello")
    expect(page.locator(".answer")).to_have_text("Hi.")
    assert page.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [0, 0, ""]


def test_the_policy_allows_only_the_page_s_own_code():
    rules = dict(rule.split(" ", 1) for rule in chat_page().headers["Content-Security-Policy"].split("; "))
    assert [rules[name] for name in ("default-src", "frame-ancestors", "connect-src")] == ["'none'", "'none'", "'self'"]
    assert all(re.fullmatch(r"'sha256-\S+'", rules[name]) for name in ("script-src", "style-src"))


def test_a_conversation_with_plait(context, server):
    [page] = context.pages
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text("tiny/llama é")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("8")
    for _ in range(2):
        say(page, "Tell me a long story about a page and its cache. " * 3)
    figures = page.locator(".figures").last
    expect(figures).to_contain_text("to first token")
    assert int(re.search(r"(\d+) of \d+ cached", figures.inner_text())[1]) > 0
