// Names, outputs and errors only ever enter the page as text nodes.
const PALETTE = ["#1B84C6", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#8C8C8C"];
const byId = (id) => document.getElementById(id);
let backends = [];
let asking = new AbortController();

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function named(backend) {
  const label = element("span", "name", backend);
  label.style.setProperty("--own", PALETTE[backends.findIndex((it) => it.backend === backend) % PALETTE.length]);
  return label;
}

const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", cell ?? "–")));
const number = (value) => (value == null ? "–" : value >= 100 ? value.toFixed(0) : value.toPrecision(3));
const spread = (times) => (times?.count ? `${number(times.p50)} / ${number(times.p99)}` : "–");
// A header holds bytes, so a name goes in as its UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// Paths are relative, so that the page works behind a proxy's prefix too.
async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(path, { ...options, headers: { ...options.headers, ...(key && { authorization: `Bearer ${asBytes(key)}` }) } });
  if (!reply.ok) throw Object.assign(new Error((await reply.json()).error.message), { status: reply.status });
  return reply;
}

function showLocked(isLocked) {
  byId("unlock").hidden = !isLocked;
  document.querySelector("main").hidden = isLocked;
}

async function refresh() {
  try {
    const stats = await (await call("stats")).json();
    backends = stats.backends;
    byId("backends").replaceChildren(...backends.map(backendRow));
    byId("requests").replaceChildren(...stats.recent_requests.slice(0, 15).map(requestRow));
    byId("status").textContent = `live, as of ${new Date().toLocaleTimeString()}`;
    showLocked(false);
    return stats;
  } catch (error) {
    byId("status").textContent = error.status === 401 ? "that key was refused" : `no answer from the gateway: ${error.message}`;
    if (error.status === 401) showLocked(true);
  }
}

function backendRow(it) {
  const times = it[byId("window").value] ?? it;
  const health = element("span", it.up ? "good" : "bad", it.up ? "up" : "down", it.mirror ? ", mirror" : "");
  const failed = it.requests && it.requests.error + it.requests.truncated + it.requests.timeout;
  return row(named(it.backend), it.engine, it.model, health, it.in_flight, it.requests?.ok, failed, ...["ttft_ms", "itl_ms", "e2e_ms"].map((key) => spread(times[key])));
}

function requestRow(it) {
  const outcome = element("span", { ok: "good", cancelled: "soft" }[it.outcome] ?? "bad", it.outcome);
  const time = new Date(it.started_at).toLocaleTimeString();
  return row(time, named(it.backend), outcome, it.prompt_tokens, it.output_tokens, number(it.ttft_ms), number(it.e2e_ms), it.error ?? "");
}

async function* events(reply) {
  let rest = "";
  for (const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader(); ; ) {
    const { value, done } = await reader.read();
    if (done) return;
    const pieces = (rest + value).split("\n\n");
    rest = pieces.pop();
    yield* pieces.filter((piece) => piece !== "data: [DONE]").map((piece) => JSON.parse(piece.slice("data: ".length)));
  }
}

async function ask({ backend, model }, signal) {
  const [text, timing] = [element("p", ""), element("p", "soft", "waiting…")];
  byId("answers").append(element("div", "card", named(backend), timing, text));
  const body = { model, messages: [{ role: "user", content: byId("prompt").value }], max_tokens: byId("length").valueAsNumber, temperature: 0, stream: true };
  try {
    const reply = await call("v1/chat/completions", { method: "POST", signal, headers: { "x-paceline-backend": asBytes(backend) }, body: JSON.stringify(body) });
    for await (const { error, choices } of events(reply)) {
      if (error) throw new Error(error.message);
      const delta = choices[0].delta;
      text.append(element("span", "soft", delta.reasoning ?? delta.reasoning_content ?? ""), delta.content ?? "");
      timing.textContent = "writing…";
    }
    // The gateway's own times: a browser queues requests, and would add that to them.
    const record = (await refresh())?.recent_requests.find((it) => it.request_id === reply.headers.get("x-request-id"));
    timing.textContent = record
      ? `TTFT ${number(record.ttft_ms)} ms · ${number(record.tpot_ms && 1000 / record.tpot_ms)} tokens/s\n${record.output_tokens ?? "?"} tokens in ${number(record.e2e_ms)} ms`
      : "done; its times are in the request log";
  } catch (error) {
    Object.assign(timing, { className: "bad", textContent: error.message });
  }
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  asking.abort();
  asking = new AbortController();
  byId("answers").replaceChildren();
  // One model of each backend, so that an engine with many does not load them all.
  backends.filter((it, place) => backends.findIndex((first) => first.backend === it.backend) === place).forEach((it) => ask(it, asking.signal));
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value);
  refresh();
};
byId("window").onchange = refresh;

// The page itself comes with a 401 when the gateway has keys.
if (performance.getEntriesByType("navigation")[0]?.responseStatus === 401 && !sessionStorage.getItem("key")) showLocked(true);
else refresh();
setInterval(() => byId("unlock").hidden && !document.hidden && refresh(), 1000);
