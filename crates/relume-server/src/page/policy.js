// A robot policy's tab.

/** A picture as json-numpy writes it, no larger than a camera's would be, and its preview. */
async function picture(file, caption) {
  const bitmap = await createImageBitmap(file).catch(failing(`${file.name} cannot be read as a picture.`));
  const scale = Math.min(1, 1024 / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height }), context = canvas.getContext("2d");
  context.drawImage(bitmap, 0, 0, width, height);
  const rgb = context.getImageData(0, 0, width, height).data.filter((_, index) => index % 4 < 3);
  const __numpy__ = btoa(Array.from(rgb, (byte) => String.fromCharCode(byte)).join(""));
  const preview = element("figure", {}, element("img", { src: canvas.toDataURL(), alt: file.name }), element("figcaption", {}, caption));
  return [{ __numpy__, dtype: "|u1", shape: [height, width, 3] }, preview];
}

/** The numbers in the state's box. A gap is no zero, as a policy would act on that. */
function readState(length) {
  const written = settings.state.value.replace(/^\s*[[(]|[\])]\s*$/g, "").trim();
  const words = written ? written.split(/\s*,\s*|\s+/) : [];
  const wrong = words.findIndex((word) => !word || !Number.isFinite(Number(word)));
  if (wrong >= 0) throw new Error(`Entry ${wrong + 1} of the state is ${words[wrong] ? "not a number" : "empty"}.`);
  if (words.length !== length) throw new Error(`The state needs ${length} numbers, and has ${words.length}.`);
  return words.map(Number);
}

async function act(tab, text, signal) {
  // Earlier actions would pass for the answer to this request, if that fails.
  tab.output.replaceChildren();
  const { policy, pickers } = tab, previews = [];
  const body = { chunk: true, episode: "page", reset: true, dataset: settings.dataset.value || null };
  const chosen = pickers.filter(({ chooser }) => chooser.files.length);
  if (pickers.length && chosen.every(({ isGoal }) => isGoal)) throw new Error("Choose a picture for a camera first.");
  if (policy.instruction_tokens != null && text.trim()) body.instruction = text;
  if (policy.proprio) body.state = readState(policy.proprio);
  for (const { field, caption, chooser } of chosen) [body[field], previews[previews.length]] = await picture(chooser.files[0], caption);

  const start = performance.now(), response = await call(tab.path, body, signal);
  const { __numpy__, shape: [steps, width] } = await jsonOf(response);
  const values = new Float32Array(Uint8Array.from(atob(__numpy__), (letter) => letter.charCodeAt(0)).buffer);
  const rows = Array.from({ length: steps }, (_, step) => [...values.subarray(step * width, (step + 1) * width)]);
  const warning = response.headers.get("x-warning");
  tab.output.append(
    element("div", { className: "mark" }, warning ? `Warning: ${warning}` : ""),
    element("div", { className: "row" }, ...previews),
    table(rows[0].map((_, index) => index), rows.map((_, step) => `step ${step + 1}`), rows),
  );
  tab.status = `${steps} actions in ${Math.round(performance.now() - start)} ms`;
}

function picker(name, field, caption, isGoal) {
  const chooser = element("input", { type: "file", accept: "image/*", name });
  const remove = element("button", { type: "button", ariaLabel: `Remove ${caption}`, onclick: () => (chooser.value = "") }, "✕");
  return { field, caption, isGoal, chooser, row: element("div", { className: "picker" }, element("label", {}, caption, chooser), remove) };
}

/** The tab of a policy, and a few words on it. It also adds the policy's own settings. */
function policyTabs({ policy, keys, dataset }) {
  const { datasets, proprio, proprio_parts, instruction_tokens, window, horizon, action_dim } = policy;
  const cameras = policy.cameras.filter(({ name, is_depth }) => !is_depth && keys.cameras[name].length);
  const goals = cameras.filter(({ takes_goal }) => takes_goal);
  const pickers = [
    ...cameras.map(({ name }) => picker(`camera-${name}`, keys.cameras[name][0], `Camera: ${name}`, false)),
    ...goals.map(({ name }) => picker(`goal-${name}`, `goal/${name}`, `Goal: ${name}`, true)),
  ];
  $("#settings").prepend(...pickers.map(({ row }) => row));
  settings.dataset.append(...datasets.map((name) => element("option", { selected: name === dataset }, name)));
  settings.state.placeholder = proprio_parts.map(({ name, length }) => `${length} of ${name}`).join(", then ");
  if (!datasets.length) $("#datasets").dataset.for = "";
  if (!proprio) $("#state").dataset.for = "";
  input.hidden = instruction_tokens == null;
  const tasks = [!input.hidden && "write an instruction below", goals.length && "choose a goal"].filter(Boolean).join(" or ");
  const tab = { name: "Act", run: act, path: "act", hint: `Choose a picture${tasks && `, and ${tasks}`}.`, policy, pickers };
  return [[tab], `a robot policy: sees ${window} frames, and plans ${horizon} actions of ${action_dim} numbers`];
}
