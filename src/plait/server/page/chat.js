// The conversation, and the controls around it.

const $ = (id) => document.getElementById(id);
let messages = [];
let running = null; // the AbortController of the reply that is under way

class Reply {
  content = "";
  reasoning = "";
  #thoughts = element("details", { hidden: true }, element("summary", {}, "Reasoning"), element("div"));
  #answer = element("div", { className: "answer" });
  #figures = element("div", { className: "figures" });
  node = element("article", { className: "assistant", ariaBusy: "true" }, this.#thoughts, this.#answer, this.#figures);
  #sent = performance.now();
  #first; // the time and the token count of the first chunk with text
  #last;
  #usage;
  #finish;
  #frame;

  add({ choices: [choice] = [], usage }) {
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    this.#usage = usage ?? this.#usage;
    this.#finish = choice?.finish_reason ?? this.#finish;
    this.#last = performance.now();
    if (!content && !reasoning) return;
    this.#first ??= { time: this.#last, tokens: usage?.completion_tokens ?? 1 };
    this.content += content ?? "";
    this.reasoning += reasoning ?? "";
    this.#frame ??= requestAnimationFrame(() => following(() => this.#draw()));
  }

  end(note) {
    this.#draw();
    this.node.ariaBusy = "false";
    const figure = (value, words) => this.#figures.append(element("span", {}, element("b", {}, value), words));
    const { prompt_tokens: prompt, completion_tokens: tokens } = this.#usage ?? {};
    const cached = this.#usage?.prompt_tokens_details?.cached_tokens;
    const details = this.#usage?.completion_tokens_details ?? {};
    const drafts = details.accepted_prediction_tokens + details.rejected_prediction_tokens;
    const later = tokens - this.#first?.tokens, seconds = (this.#last - this.#first?.time) / 1000;
    if (tokens) figure(tokens, tokens === 1 ? " token" : " tokens");
    // A reply that came in one burst has no rate worth the name.
    if (later > 0 && seconds > 0.01) figure((later / seconds).toFixed(1), " tokens/s");
    if (this.#first) figure(`${Math.round(this.#first.time - this.#sent)} ms`, " to first token");
    if (cached != null) figure(`${cached} of ${prompt}`, " cached");
    if (drafts) figure(`${details.accepted_prediction_tokens} of ${drafts}`, " drafts accepted");
    if (details.reasoning_tokens) this.#thoughts.firstChild.append(` (${details.reasoning_tokens} tokens)`);
    if (note || this.#finish === "length") figure(note ?? "Cut at the token limit", "");
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    this.#thoughts.hidden = !this.reasoning.trim();
    this.#thoughts.lastChild.textContent = this.reasoning.trim();
    // Finished blocks stay in place, so that a selection in them outlasts the next token.
    const shown = [...this.#answer.children], blocks = markdown(this.content);
    const changed = blocks.findIndex((block, index) => !block.isEqualNode(shown[index] ?? null));
    const kept = changed < 0 ? blocks.length : changed;
    shown.slice(kept).forEach((block) => block.remove());
    this.#answer.append(...blocks.slice(kept));
  }
}

// Keeps the end of the conversation in view, unless the reader has scrolled away from it.
function following(change) {
  const view = $("log").parentNode, atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function requestFields(conversation) {
  const system = $("system").value.trim(), number = (id) => ($(id).value ? Number($(id).value) : undefined);
  return {
    model: $("model").textContent || undefined,
    messages: system ? [{ role: "system", content: system }, ...conversation] : conversation,
    temperature: number("temperature"),
    max_tokens: number("limit"),
    reasoning_effort: $("thinking").value || undefined,
  };
}

async function send(text) {
  const question = element("article", { className: "user" }, text), reply = new Reply();
  const conversation = [...messages, { role: "user", content: text }];
  $("error").textContent = $("prompt").value = "";
  $("log").append(question, reply.node);
  reply.node.scrollIntoView();
  setRunning(new AbortController());
  let note;
  try {
    for await (const chunk of chatChunks(requestFields(conversation), running.signal)) reply.add(chunk);
  } catch (error) {
    note = running.signal.aborted ? "Stopped" : "Failed";
    if (!running.signal.aborted) showError(error);
  }
  setRunning(null);
  if (!question.isConnected) return; // a new chat has begun
  if (note && !reply.content && !reply.reasoning) {
    // Nothing came, so the message goes back to be sent again.
    question.remove();
    reply.node.remove();
    $("prompt").value = [text, $("prompt").value].join("\n").trim();
    return;
  }
  following(() => reply.end(note));
  const answer = { role: "assistant", content: reply.content, reasoning_content: reply.reasoning || undefined };
  messages = [...conversation, answer];
}

function setRunning(controller) {
  running = controller;
  if ([$("send"), $("stop")].includes(document.activeElement)) $("prompt").focus();
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

function showError(error) {
  following(() => ($("error").textContent = error.message));
  if (error instanceof KeyNeeded) {
    $("unlock").hidden = false;
    $("key").focus();
  }
}

async function connect() {
  try {
    $("model").textContent = await firstModel();
  } catch (error) {
    showError(error);
  }
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !$("prompt").value.trim()) return;
  if ($("settings").checkValidity()) return send($("prompt").value.trimEnd());
  $("settings").showPopover();
  $("settings").reportValidity();
};

$("prompt").onkeydown = (event) => {
  // Safari ends a composition before its Enter arrives, and marks that key only by the code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  $("composer").requestSubmit();
};

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  $("key").value = $("error").textContent = "";
  $("unlock").hidden = true;
  $("prompt").focus();
  connect();
};

$("stop").onclick = () => running?.abort();

$("new").onclick = () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
  $("error").textContent = "";
  $("prompt").focus();
};

$("log").onclick = async ({ target }) => {
  if (!target.matches(".copy")) return;
  const code = target.closest("figure").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    target.textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from a page that another machine serves over plain HTTP.
    getSelection().selectAllChildren(code);
    target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (target.textContent = "Copy"), 1500);
};

$("prompt").focus(); // not by autofocus, which could come after the key has been asked for
connect();
