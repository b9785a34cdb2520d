// The tabs, the key's form, and what outlives a reload. Each tab has its own output, and its request goes on unseen.

const KEPT_SETTINGS = ["system", "temperature", "tokens", "state"];
/** What `/v1/models` said, once it has answered. */
let served = null;
let [tabs, current] = [[], null];

/** For as long as the browser's tab lives. Storage may be full or forbidden, and the page then works without. */
function save() {
  if (!current) return;
  const turns = Object.fromEntries(tabs.map((tab) => [tab.name, tab.turns]));
  const values = KEPT_SETTINGS.map((name) => [name, settings[name].value]);
  try {
    sessionStorage.setItem(`relume ${served.id}`, JSON.stringify({ tab: current.name, text: input.value, turns, values }));
  } catch {}
}

function saved() {
  try {
    return JSON.parse(sessionStorage.getItem(`relume ${served.id}`));
  } catch {}
}

function refresh() {
  const { name, path, example, running, status, error } = current;
  [$("#status").textContent, $("#error").textContent] = [status, error];
  // A click on a button that is really disabled would take the focus from the box.
  [$("#send").ariaDisabled, $("#stop").hidden] = [!!running, !running];
  for (const button of $("#tabs").children) button.ariaPressed = button.textContent === name;
  for (const label of document.querySelectorAll("[data-for]")) label.hidden = !label.dataset.for.includes(name);
  const words = [`curl ${new URL(path, location)}`, apiKey && '-H "Authorization: Bearer $KEY"', `-d ${example ? `'${JSON.stringify(example)}'` : "@observation.json"}`];
  $("#command").textContent = words.filter(Boolean).join(" \\\n  ");
}

function choose(tab) {
  if (tab !== current) ($("#output").replaceWith(tab.output), (tab.output.scrollTop = tab.output.scrollHeight));
  current = tab;
  refresh();
  input.focus();
}

function draw() {
  const [own, facts] = served.relume.policy ? policyTabs(served.relume) : languageTabs(served.relume), before = saved();
  [document.title, $("#name").textContent, $("#facts").textContent] = [`${served.id} · relume`, served.id, facts];
  for (const tab of (tabs = own)) {
    const output = element("div", { id: "output", ariaLive: "polite", tabIndex: 0 });
    Object.assign(tab, { output, turns: before?.turns[tab.name] ?? [], running: null, status: "", error: "" });
    output.dataset.hint = tab.hint;
    tab.turns.forEach((turn) => drawTurn(tab, turn));
  }
  for (const [name, value] of before?.values ?? []) settings[name].value = value;
  if (tabs.length > 1) $("#tabs").append(...tabs.map((tab) => element("button", { onclick: () => choose(tab) }, tab.name)));
  [input.value, $("main").hidden] = [before?.text ?? "", false];
  choose(tabs.find((tab) => tab.name === before?.tab) ?? tabs[0]);
}

/** The key's form stays until the server has taken a key. */
function askForKey(sentence) {
  [$("#lock").hidden, $("#trouble").hidden, $("#lock .error").textContent] = [false, true, sentence];
  $("#lock input").focus();
  $("#lock input").select();
}

/** It may be called again at any time, as when the server has a new key. */
async function connect() {
  try {
    const [model] = (await jsonOf(await call("v1/models"))).data;
    [$("#lock").hidden, $("#trouble").hidden] = [true, true];
    if (served) return model.id === served.id ? choose(Object.assign(current, { error: "" })) : location.reload();
    served = model;
    draw();
  } catch (error) {
    if (error.status === 401) return askForKey(apiKey ? "The API key is wrong." : "");
    if (!$("#lock").hidden) return askForKey(error.message);
    [$("#trouble").hidden, $("#trouble .error").textContent] = [false, error.message];
  }
}

$("#ask").onsubmit = async (event) => {
  event.preventDefault();
  const tab = current;
  // Not left on a button, which a space would press.
  input.focus();
  if (tab.running || (!input.value.trim() && !tab.policy)) return;
  Object.assign(tab, { running: new AbortController(), status: "", error: "" });
  refresh();
  try {
    await tab.run(tab, input.value, tab.running.signal);
  } catch (error) {
    if (error.status === 401) askForKey(apiKey ? "The server no longer takes that key." : "");
    else if (error.name !== "AbortError") tab.error = error.message;
  }
  tab.running = null;
  refresh();
  save();
};
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || current.name === "Embed") return;
  event.preventDefault();
  $("#ask").requestSubmit();
};
$("#stop").onclick = () => (current.running?.abort(), input.focus());
$("#clear").onclick = () => {
  current.running?.abort();
  current.output.replaceChildren();
  choose(Object.assign(current, { turns: [], status: "", error: "" }));
  save();
};
$("#lock").onsubmit = (event) => {
  event.preventDefault();
  apiKey = event.target.elements.key.value.trim();
  connect();
};
$("#trouble button").onclick = connect;
$("#settings").onsubmit = (event) => event.preventDefault();
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save);
connect();
