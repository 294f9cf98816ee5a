// Names, outputs and errors only ever enter the page as text nodes.
const PALETTE = ["#1B84C6", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#8C8C8C"];
const byId = (id) => document.getElementById(id);
// A gateway that takes longer than this over /stats is not live.
const PATIENCE_MS = 2500;
// A browser opens six connections to a server, and /stats needs one of them.
const ASKED_AT_ONCE = 5;
// The model that the reader chose for each backend, or "" not to ask it. It outlasts every change of the lists.
const choices = new Map();
// The place in the palette of each backend, and of each of its models after the first.
const places = new Map();
const firstModels = new Map();
let backends = [];
let isRefreshing = false;
let asking = new AbortController();

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function colour(backend, model) {
  if (model && !firstModels.has(backend)) firstModels.set(backend, model);
  const owner = JSON.stringify([backend, model === firstModels.get(backend) ? null : model]);
  if (!places.has(owner)) places.set(owner, places.size);
  const place = places.get(owner);
  // Steps of the golden angle never repeat a hue.
  return PALETTE[place] ?? `hsl(${place * 137.5} 60% 50%)`;
}

function named(backend, model) {
  const label = element("span", "name", backend);
  label.style.setProperty("--own", colour(backend, model));
  return label;
}

const wide = (...children) => element("td", "wide", ...children);
const row = (...cells) => element("tr", "", ...cells.map((cell) => (cell?.tagName === "TD" ? cell : element("td", "figure", cell ?? "–"))));
const whole = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en"));
const number = (value) => (value == null ? "–" : value >= 100 ? whole(value) : value.toPrecision(3));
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

// Only the cells that differ are replaced, so that selected text stays selected while it is true.
function fill(id, rows) {
  const body = byId(id);
  const headings = body.parentNode.tHead.rows[0].cells;
  rows.forEach((fresh, place) => {
    [...fresh.cells].forEach((cell, column) => (cell.dataset.column = headings[column].textContent));
    const old = body.rows[place];
    if (!old) body.append(fresh);
    else [...fresh.cells].forEach((cell, column) => old.cells[column].isEqualNode(cell) || old.cells[column].replaceWith(cell));
  });
  while (body.rows.length > rows.length) body.lastChild.remove();
}

// Each new request moves every row, so the table waits for a reader who is copying from it, and says so.
function showRequests(records) {
  const selection = getSelection();
  const isHeld = !selection.isCollapsed && selection.containsNode(byId("requests"), true);
  byId("paused").hidden = !isHeld;
  if (!isHeld) fill("requests", records.slice(0, 15).map(requestRow));
}

async function refresh() {
  isRefreshing = true;
  try {
    const stats = await (await call("stats", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    backends = stats.backends;
    fill("backends", backends.map((it) => backendRow(it, true)));
    showRequests(stats.recent_requests);
    drawHistory();
    offerModels();
    showStatus(`live, as of ${new Date().toLocaleTimeString()}`, true);
    showLocked(false);
    return stats;
  } catch (error) {
    const isRefused = error.status === 401;
    showStatus(isRefused ? "" : `no answer from the gateway; the figures below are old`, false);
    fill("backends", backends.map((it) => backendRow(it, false)));
    byId("refused").hidden = !(isRefused && sessionStorage.getItem("key"));
    if (isRefused) showLocked(true);
  } finally {
    isRefreshing = false;
  }
}

function showStatus(text, isLive) {
  Object.assign(byId("status"), { textContent: text, className: isLive ? "soft" : "bad" });
  document.body.classList.toggle("stale", !isLive);
}

function backendRow(it, isLive) {
  const period = it[byId("window").value] ?? it;
  const health = isLive ? element("span", { up: "good", down: "bad" }[it.state] ?? "soft", it.state) : element("span", "soft", "unknown");
  const failed = period.requests && period.requests.error + period.requests.truncated + period.requests.timeout;
  const what = element("small", "", [it.engine, it.model, it.mirror && "mirror"].filter(Boolean).join(" · "));
  const times = ["ttft_ms", "itl_ms", "e2e_ms"].map((key) => spread(period[key]));
  const reason = element("small", "", (isLive && it.reason) || "");
  const counts = [it.in_flight, period.requests?.ok, failed].map(whole);
  health.style.whiteSpace = "nowrap";
  return row(wide(named(it.backend, it.model), what), wide(health, reason), ...counts, ...times);
}

function requestRow(it) {
  const outcome = element("span", { ok: "good", cancelled: "soft" }[it.outcome] ?? "bad", it.outcome);
  const time = new Date(it.started_at).toLocaleTimeString();
  const who = wide(named(it.backend, it.model), element("small", "", it.model));
  return row(who, time, outcome, whole(it.prompt_tokens), whole(it.output_tokens), number(it.ttft_ms), number(it.e2e_ms), wide(it.error ?? ""));
}

function drawHistory() {
  const drawn = backends.filter((it) => it.history);
  const key = (it) => element("span", "", named(it.backend, it.model), element("span", "soft", ` ${it.model}${it.mirror ? " (mirror)" : ""}`));
  const legend = element("p", "", ...drawn.map(key));
  legend.id = "legend";
  if (!legend.isEqualNode(byId("legend"))) byId("legend").replaceWith(legend);
  [["ttft_p50_ms", "Median TTFT", "ms"], ["output_tokens_per_s", "Output", "tokens/s"]].forEach(([figure, title, unit], place) => {
    const [caption, chart] = byId("history").children[place].children;
    const all = drawn.map((it) => [it, it.history[figure]]);
    const top = Math.max(0, ...all.flatMap(([, values]) => values));
    const text = `${title} over the last five minutes, from 0 to ${number(top)} ${unit}`;
    if (caption.textContent !== text) caption.textContent = text;
    chart.replaceChildren(...all.map(([{ backend, model }, values]) => {
      const line = document.createElementNS(chart.namespaceURI, "path");
      const point = (value, at) => (value == null ? "" : `${values[at - 1] == null ? "M" : "L"}${151 - values.length + at},${100 - (100 * value) / (top || 1)}h0`);
      line.setAttribute("d", values.map(point).join(""));
      line.style.stroke = colour(backend, model);
      return line;
    }));
  });
}

// A choice for each backend, which is left alone while its models stay the same.
function offerModels() {
  const offers = [...new Map(backends.map((it) => [it.backend, it.models]))];
  const [holder, signature] = [byId("models"), JSON.stringify(offers)];
  if (holder.dataset.signature === signature) return;
  holder.dataset.signature = signature;
  holder.replaceChildren(...offers.map(([backend, models]) => {
    const chooser = element("select", "", ...models.map((model) => new Option(model, model)), new Option("(do not ask)", ""));
    // If the chosen model has gone, nothing is asked in its place.
    if (choices.has(backend)) chooser.value = models.includes(choices.get(backend)) ? choices.get(backend) : "";
    chooser.name = backend;
    chooser.onchange = () => choices.set(backend, chooser.value);
    return element("label", "", named(backend), chooser);
  }));
}

async function* events(reply) {
  let rest = "";
  for (const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader(); ; ) {
    const { value, done } = await reader.read();
    if (done) return;
    const pieces = (rest + value).split("\n\n");
    rest = pieces.pop();
    yield* pieces.filter((piece) => piece.startsWith("data: {")).map((piece) => JSON.parse(piece.slice("data: ".length)));
  }
}

function addCard(backend, model) {
  const [text, timing] = [element("p", ""), element("p", "soft", "waiting for its turn…")];
  byId("answers").append(element("div", "card", named(backend, model), element("p", "soft", model), timing, text));
  return { backend, model, text, timing };
}

async function ask({ backend, model, text, timing }, question, signal) {
  timing.textContent = "waiting…";
  // The gateway keeps the records of such ids apart, so that a flood of others does not push them out.
  const id = `ui-${Math.random().toString(36).slice(2)}`;
  const body = { model, ...question, temperature: 0, stream: true };
  try {
    const reply = await call("v1/chat/completions", { method: "POST", signal, headers: { "x-paceline-backend": asBytes(backend), "x-request-id": id }, body: JSON.stringify(body) });
    for await (const { error, choices } of events(reply)) {
      if (error) throw new Error(error.message);
      const delta = choices[0].delta;
      text.append(element("span", "soft", delta.reasoning ?? delta.reasoning_content ?? ""), delta.content ?? "");
      timing.textContent = "writing…";
    }
    // The gateway's own times: a browser queues requests, and would add that to them.
    const record = (await refresh())?.page_requests.find((it) => it.request_id === id);
    timing.textContent = record
      ? `TTFT ${number(record.ttft_ms)} ms · ${number(record.tpot_ms && 1000 / record.tpot_ms)} tokens/s\n${record.output_tokens ?? "?"} tokens in ${number(record.e2e_ms)} ms`
      : "done; its times are in the request log";
  } catch (error) {
    Object.assign(timing, signal.aborted ? { textContent: "stopped" } : { className: "bad", textContent: error.message });
  }
}

function showAsking(isAsking) {
  byId("send").disabled = isAsking;
  byId("stop").disabled = !isAsking;
}

byId("ask").onsubmit = async (event) => {
  event.preventDefault();
  asking = new AbortController();
  byId("answers").replaceChildren();
  const question = { messages: [{ role: "user", content: byId("prompt").value }], max_tokens: byId("length").valueAsNumber };
  const chosen = [...byId("models").querySelectorAll("select")].filter((it) => it.value);
  const waiting = chosen.map((it) => addCard(it.name, it.value));
  const askInTurn = async () => {
    while (waiting.length) await ask(waiting.shift(), question, asking.signal);
  };
  showAsking(true);
  await Promise.all(Array.from({ length: ASKED_AT_ONCE }, askInTurn));
  showAsking(false);
};
// A quick answer may be over before the second click of a double one.
byId("send").onclick = (event) => event.detail < 2;
byId("stop").onclick = () => asking.abort();
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value);
  refresh();
};
byId("window").onchange = refresh;

// The page itself comes with a 401 when the gateway has keys.
if (performance.getEntriesByType("navigation")[0]?.responseStatus === 401 && !sessionStorage.getItem("key")) showLocked(true);
else refresh();
setInterval(() => byId("unlock").hidden && !document.hidden && !isRefreshing && refresh(), 1000);
