// Whatever the model or the server says is only ever set as text.
const $ = (selector) => document.querySelector(selector);
const [settings, input, output] = [$("#settings").elements, $("#ask").elements.text, $("#output")];
let key = "", model, mode, turns = [], running = null;
// A browser may open any number of connections, so the key is what lets a turn reuse the earlier ones.
const prompt_cache_key = crypto.getRandomValues(new Uint32Array(4)).join("-");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function call(path, body) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal: running?.signal });
  if (response.ok) return response;
  const { error, detail } = await response.json();
  throw Object.assign(new Error(detail ?? error.message), { status: response.status });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) yield JSON.parse(line.slice(6));
  }
}

/** Streams an answer into a new bubble, and into `turn`. */
async function generate(text, body, turn = {}) {
  const [temperature, max_tokens] = [settings.temperature.valueAsNumber, settings.tokens.valueAsNumber];
  const start = performance.now();
  const response = await call(MODES[mode].path, { ...body, temperature, max_tokens, prompt_cache_key, stream: true, stream_options: { include_usage: true } });
  const bubble = element("p", { className: "assistant" });
  output.append(element("p", { className: "user" }, text), bubble);
  input.value = "";
  if (body.messages) turns.push(body.messages.at(-1), turn);
  for await (const { choices, usage, error } of events(response)) {
    if (error) throw new Error(error.message);
    turn.content = bubble.textContent += choices[0]?.text ?? choices[0]?.delta.content ?? "";
    output.scrollTop = output.scrollHeight;
    const seconds = (performance.now() - start) / 1000;
    if (usage) $("#status").textContent = `${usage.prompt_tokens} tokens in, ${usage.completion_tokens} out, in ${seconds.toFixed(2)} s`;
  }
}

function chat(content) {
  const system = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  return generate(content, { messages: [...system, ...turns, { role: "user", content }] }, { role: "assistant", content: "" });
}

/** Each cell is shaded by its size. */
function table(columns, labels, rows) {
  const most = Math.max(...rows.flat().map(Math.abs)) || 1;
  const heading = (text) => element("th", {}, text);
  const cell = (value) => {
    const made = element("td", {}, value.toFixed(3));
    made.style.setProperty("--share", Math.abs(value) / most);
    return made;
  };
  const body = rows.map((row, index) => element("tr", {}, heading(labels[index]), ...row.map(cell)));
  return element("table", {}, element("tr", {}, ...["", ...columns].map(heading)), ...body);
}

async function embed(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  const vectors = (await (await call("v1/embeddings", { input: lines })).json()).data.map((entry) => entry.embedding);
  const cosines = vectors.map((a) => vectors.map((b) => a.reduce((sum, value, index) => sum + value * b[index], 0)));
  output.replaceChildren(table(lines.map((_, index) => index + 1), lines.map((line, index) => `${index + 1}. ${line}`), cosines));
  $("#status").textContent = `cosines of vectors of ${vectors[0].length} numbers`;
}

/** A picture as json-numpy writes it, no larger than a camera's would be. */
async function picture(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, 1024 / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height }), context = canvas.getContext("2d");
  context.drawImage(bitmap, 0, 0, width, height);
  const rgb = context.getImageData(0, 0, width, height).data.filter((_, index) => index % 4 < 3);
  const __numpy__ = btoa(Array.from(rgb, (byte) => String.fromCharCode(byte)).join(""));
  return [{ __numpy__, dtype: "|u1", shape: [height, width, 3] }, element("img", { src: canvas.toDataURL(), alt: file.name })];
}

async function act(instruction) {
  const body = { instruction, chunk: true, episode: "page", reset: true, dataset: settings.dataset.value || null }, shown = [];
  if (model.policy.proprio) body.state = settings.state.value.split(",").map(Number);
  for (const [camera, [field]] of Object.entries(model.keys.cameras).filter(([, keys]) => keys.length)) {
    const [file] = settings[`camera-${camera}`]?.files ?? [];
    if (file) [body[field], shown[shown.length]] = await picture(file);
  }
  if (!shown.length && model.policy.cameras.length) throw new Error("Choose a picture for a camera first.");
  const start = performance.now();
  const { __numpy__, shape: [steps, width] } = await (await call("act", body)).json();
  const values = new Float32Array(Uint8Array.from(atob(__numpy__), (letter) => letter.charCodeAt(0)).buffer);
  const rows = Array.from({ length: steps }, (_, step) => [...values.subarray(step * width, (step + 1) * width)]);
  const actions = table(rows[0].map((_, index) => index), rows.map((_, step) => `step ${step + 1}`), rows);
  output.replaceChildren(element("div", { className: "row" }, ...shown), actions);
  $("#status").textContent = `${steps} actions in ${Math.round(performance.now() - start)} ms`;
}

const MODES = {
  Chat: { run: chat, path: "v1/chat/completions", hint: "Write a message below.", example: { messages: [{ role: "user", content: "Hello" }] } },
  Complete: { run: (prompt) => generate(prompt, { prompt }), path: "v1/completions", hint: "A prompt goes to the model as it stands.", example: { prompt: "Hello" } },
  Embed: { run: embed, path: "v1/embeddings", hint: "Write a text on each line, to see how alike they are.", example: { input: "Hello" } },
  Act: { run: act, path: "act", hint: "Choose a picture, and write an instruction below." },
};

function clear() {
  running?.abort();
  turns = [];
  for (const part of [output, $("#status"), $("#error")]) part.replaceChildren();
}

function choose(name) {
  const { path, hint, example } = MODES[(mode = name)];
  clear();
  output.dataset.hint = hint;
  for (const tab of $("#tabs").children) tab.ariaPressed = tab.textContent === name;
  for (const label of document.querySelectorAll("[data-for]")) label.hidden = !label.dataset.for.includes(name);
  const words = [`curl ${new URL(path, location)}`, key && '-H "Authorization: Bearer $KEY"', `-d ${example ? `'${JSON.stringify(example)}'` : "@observation.json"}`];
  $("#command").textContent = words.filter(Boolean).join(" \\\n  ");
  input.focus();
}

function showPolicy({ cameras, datasets, proprio, window, horizon, action_dim }) {
  const chooser = ({ name }) => element("label", {}, `Camera: ${name}`, element("input", { type: "file", accept: "image/*", name: `camera-${name}` }));
  $("#settings").prepend(...cameras.filter(({ name, is_depth }) => !is_depth && model.keys.cameras[name].length).map(chooser));
  settings.dataset.append(...datasets.map((name) => element("option", { selected: name === model.dataset }, name)));
  settings.state.value = Array(proprio).fill(0).join(", ");
  if (!datasets.length) $("#datasets").dataset.for = "";
  if (!proprio) $("#state").dataset.for = "";
  return [["Act"], `a robot policy: sees ${window} frames, and plans ${horizon} actions of ${action_dim} numbers`];
}

function showLanguage({ generates, chat_template, context }) {
  const names = !generates ? [] : chat_template ? ["Chat", "Complete"] : ["Complete", "Chat"];
  return [[...names, "Embed"], `a context of ${context.toLocaleString("en")} tokens`];
}

async function open() {
  try {
    const [{ id, relume }] = (await (await call("v1/models")).json()).data;
    model = relume;
    const [names, facts] = model.policy ? showPolicy(model.policy) : showLanguage(model);
    [document.title, $("#name").textContent, $("#facts").textContent] = [`${id} · relume`, id, facts];
    if (names.length > 1) $("#tabs").append(...names.map((name) => element("button", { onclick: () => choose(name) }, name)));
    [$("#lock").hidden, $("main").hidden] = [true, false];
    choose(names[0]);
  } catch (error) {
    $("#lock").hidden = error.status !== 401;
    $("#facts").textContent = error.status === 401 && !key ? "" : error.message;
  }
}

$("#ask").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  [$("#send").textContent, $("#error").textContent, $("#status").textContent] = ["Stop", "", ""];
  try {
    await MODES[mode].run(input.value);
  } catch (error) {
    if (error.name !== "AbortError") $("#error").textContent = error.message;
  }
  [running, $("#send").textContent] = [null, "Send"];
};
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || mode === "Embed") return;
  event.preventDefault();
  if (!running) $("#ask").requestSubmit();
};
$("#lock").onsubmit = (event) => {
  event.preventDefault();
  key = event.target.elements.key.value;
  open();
};
$("#settings").onsubmit = (event) => event.preventDefault();
$("#clear").onclick = clear;
open();
