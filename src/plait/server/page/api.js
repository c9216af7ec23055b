// The server's OpenAI routes. Addresses are relative, so that the page works behind a path prefix.

// A proxy may serve the page at /prefix as well as at /prefix/.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");

class KeyNeeded extends Error {}
let apiKey = ""; // in memory alone, where no other page on this origin can read it

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Error("The connection to the server failed. Is it still running?");
}

async function call(route, options = {}) {
  const headers = { "Content-Type": "application/json", ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(ROOT + route, { ...options, headers }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyNeeded(apiKey ? "The server refused that API key; try another." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}; try again.`);
}

async function firstModel() {
  return (await (await call("v1/models")).json()).data[0].id;
}

async function* chatChunks(fields, signal) {
  const usage = { include_usage: true, continuous_usage_stats: true }; // so that a stopped reply has figures too
  const body = JSON.stringify({ ...fields, stream: true, stream_options: usage });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new Error("The reply broke off before its end.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice(5).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message ?? chunk.error);
      yield chunk;
    }
  }
}
