"use strict";
const WINDOW_SECONDS = 30;
const POLL_MILLISECONDS = 250;
const RATE_SECONDS = 2;
const element = (id) => document.getElementById(id);
// Everything that a model or a client wrote goes into the page through textContent.
const show = (id, text) => { element(id).textContent = text; };
// The page's own address may hold the key, and fetch refuses addresses with one.
const address = (path) => location.origin + location.pathname + path;

async function getJson(path) {
  const response = await fetch(address(path));
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

function drawTimeline(spans, now, slots) {
  const canvas = element("timeline");
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const style = getComputedStyle(canvas);
  const [left, row] = [28, (height - 18) / slots];
  const x = (time) => left + (width - left - 4) * Math.max(0, 1 - (now - time) / WINDOW_SECONDS);

  pen.font = "11px system-ui";
  pen.textBaseline = "middle";
  for (let slot = 0; slot < slots; slot++) {
    pen.fillStyle = "#8882";
    pen.fillRect(left, slot * row + row * 0.1, width - left, row * 0.8);
    pen.fillStyle = style.color;
    if (slot % Math.ceil(12 / row) === 0) pen.fillText(slot + 1, 2, (slot + 0.5) * row);
  }
  for (let ago = WINDOW_SECONDS; ago > 0; ago -= 5) pen.fillText(`-${ago} s`, x(now - ago), height - 7);

  for (const span of spans) {
    const end = span.ended_at ?? now;
    if (now - end > WINDOW_SECONDS) continue;
    const bar = (kind, from, to, share = 1, least = 2) => {
      pen.fillStyle = style.getPropertyValue(`--${kind}`);
      pen.fillRect(x(from), (span.slot + 0.1) * row, Math.max(least, x(to) - x(from)), row * 0.8 * share);
    };
    const firstToken = span.first_token_at ?? end;
    if (span.first_token_at !== null) bar("decode", firstToken, end);
    if (now - firstToken < WINDOW_SECONDS) {
      bar("prefill", span.started_at, firstToken, 1, 4);
      bar("cached", span.started_at, firstToken, span.cached_tokens / span.prompt_tokens, 4);
    }
    if (span.outcome && span.outcome !== "finished") bar("cancelled", span.cancelled_at ?? end, end, 1, 4);
  }
}

function showStatus(status, readings) {
  const choice = element("model");
  if (choice.length !== status.models.length) {
    choice.replaceChildren(...status.models.map((model) => new Option(model.name)));
  }
  const model = status.models[choice.selectedIndex];
  const [first, last] = [readings[0], readings.at(-1)];
  const rate = (name) => Math.round((last.totals[name] - first.totals[name]) / (last.now - first.now) || 0);
  const { cached_tokens: cached, prompt_tokens: computed } = status.totals;
  const pool = status.models.reduce((sum, one) => sum + (one.kv_tokens ?? 0), 0);
  const percent = (part, whole) => `${Math.round((100 * part) / whole || 0)}%`;
  show("description", model.description ?? model.state);
  show("health", status.problem ?? "healthy");
  element("health").className = status.healthy ? "ok" : "";
  show("running", status.running);
  show("waiting", status.waiting);
  show("generated", rate("generated_tokens"));
  show("prefilled", rate("prompt_tokens"));
  show("hits", percent(cached, cached + computed));
  show("pool", `${percent(status.cache.running_tokens, pool)} + ${percent(status.cache.cached_tokens, pool)}`);
  show("memory", `${Math.round(status.process.resident_bytes / 2 ** 20)} MiB`);
  return model;
}

async function watch() {
  let readings = [];
  for (;;) {
    try {
      if (!document.hidden) {
        const [status, { now, spans }] = await Promise.all([getJson("status"), getJson("timeline")]);
        readings = [...readings.filter((one) => now - one.now < RATE_SECONDS), { now, totals: status.totals }];
        const model = showStatus(status, readings);
        drawTimeline(spans[model.name] ?? [], now, model.slots ?? 1);
      }
    } catch (error) {
      show("health", `no answer: ${error.message}`);
      element("health").className = "";
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

function paragraph(kind, text = "") {
  const node = Object.assign(document.createElement("p"), { className: kind, textContent: text });
  element("transcript").append(node);
  return node;
}

async function* deltas(messages, signal) {
  const body = JSON.stringify({ model: element("model").value, messages, stream: true });
  const response = await fetch(address("v1/chat/completions"), { method: "POST", body, signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0].delta;
    }
  }
}

function chat() {
  const conversation = [];
  element("ask").onsubmit = async (event) => {
    event.preventDefault();
    const question = { role: "user", content: element("question").value };
    if (!question.content) return;
    element("question").value = "";
    paragraph("user", question.content);
    const [reasoning, answer] = [paragraph("reasoning"), paragraph("assistant")];
    // Stop only closes the connection. The server does the rest.
    const connection = new AbortController();
    element("stop").onclick = () => connection.abort();
    [element("send").disabled, element("stop").disabled] = [true, false];
    try {
      for await (const delta of deltas([...conversation, question], connection.signal)) {
        reasoning.textContent += delta.reasoning_content ?? "";
        answer.textContent += delta.content ?? "";
        element("transcript").scrollTop = element("transcript").scrollHeight;
      }
    } catch (error) {
      paragraph("note", connection.signal.aborted ? "Stopped." : error.message);
    }
    if (answer.textContent) conversation.push(question, { role: "assistant", content: answer.textContent });
    element("transcript").scrollTop = element("transcript").scrollHeight;
    [element("send").disabled, element("stop").disabled] = [false, true];
  };
}

chat();
watch();
