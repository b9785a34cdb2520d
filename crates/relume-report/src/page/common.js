// What every part of the page uses. Names come from the checkpoint, so they only ever become text nodes.

const DATA = JSON.parse(document.getElementById("data").textContent);
const { report, tensors, layers } = DATA;
const byName = new Map(tensors.map((tensor) => [tensor.name, tensor]));
const parameters = tensors.filter((tensor) => !tensor.is_state);

const product = (sizes) => sizes.reduce((total, size) => total * size, 1);
const sum = (items, of) => items.reduce((total, item) => total + (of(item) ?? 0), 0);
const collator = new Intl.Collator("en", { numeric: true });
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
for (const tensor of tensors) tensor.elements = tensor.shape && product(tensor.shape);

/** Makes `tag.class.class`, with attributes, `on…` listeners and children. */
function build(namespace, selector, attributes, children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS(namespace, tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child || child === 0) element.append(child);
  return element;
}
const html = (selector, attributes = {}, ...children) =>
  build("http://www.w3.org/1999/xhtml", selector, attributes, children);
const svg = (selector, attributes = {}, ...children) =>
  build("http://www.w3.org/2000/svg", selector, attributes, children);
const text = (selector, ...children) => html(selector, {}, ...children);

/** The attributes that make anything a button, for the mouse and the keyboard. */
const pressable = (act) => ({ tabindex: 0, onclick: act, onkeydown: (event) => event.key === "Enter" && act(event) });

/** The attributes that show a text beside the pointer. */
function tip(describe) {
  const box = document.getElementById("tip");
  const onpointermove = ({ clientX, clientY }) => {
    [box.textContent, box.hidden, box.style.left] = [describe(), false, 0];
    box.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - box.offsetWidth - 24))}px`;
    box.style.top = `${Math.min(clientY + 18, innerHeight - box.offsetHeight - 8)}px`;
  };
  const hide = () => (box.hidden = true);
  return { onpointermove, onpointerleave: hide, onpointerdown: hide };
}

function scaled(value, step, units) {
  const power = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log(value * 1.0005) / Math.log(step))));
  const digits = value / step ** power;
  return `${digits < 100 ? +digits.toPrecision(3) : Math.round(digits)}${units[power]}`;
}
const count = (value) => scaled(value, 1000, ["", " K", " M", " B", " T"]);
const bytes = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const whole = (value) => value.toLocaleString("en-US");
const plural = (number, thing) => `${whole(number)} ${thing}${number === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.001 ? "< 0.1%" : `${(100 * share).toFixed(1)}%`);
const shapeText = (shape) => (shape ? shape.join(" × ") || "scalar" : "");
const clipped = (name, length) => (name.length > length ? `${name.slice(0, length - 1)}…` : name);
function real(value) {
  const isPlain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5);
  return (isPlain ? String(+value.toPrecision(3)) : value.toExponential(1)).replace(/^-/, "−");
}

const heading = (title, hint, ...tools) => text("div.bar", text("h2", title), text("span.faint", hint), tools);
const pairs = (entries) =>
  text(
    "dl.pairs",
    entries.filter(([, value]) => value).map(([key, value]) => [text("dt", key), text("dd", value)]),
  );

function histogram({ values, kind }, width, height) {
  if (!values?.counts) return null;
  const [peak, step] = [largest(values.counts) || 1, width / values.counts.length];
  const bar = (number, bin) => {
    const [tall, wide] = [number && Math.max(1, (number / peak) * height), step > 4 ? step - 1 : step];
    return `M${bin * step} ${height}v${-tall}h${wide}v${tall}z`;
  };
  const size = { width, height, viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" };
  return svg(`svg.histogram.${kind}`, size, svg("path", { d: values.counts.map(bar).join("") }));
}

/** All that is known of one tensor. */
function tensorDetail(tensor, width) {
  const { values, partition, chunks } = tensor;
  const chart =
    values?.counts &&
    text(
      "div",
      histogram(tensor, width, 96),
      text(
        "div.axis",
        values.range.map((end) => text("span", real(end))),
      ),
    );
  const facts = [
    ["Shape", `${shapeText(tensor.shape)} ${tensor.dtype ?? ""}`.trim()],
    ["Size", tensor.bytes && `${whole(tensor.elements ?? 0)} values, ${bytes(tensor.bytes)}`],
    ["Range", values?.counts && `${real(values.min)} to ${real(values.max)}`],
    ["Mean", values?.counts && `${real(values.mean)} ± ${real(values.standard_deviation)}`],
    ["Mesh axes", partition?.some(Boolean) && partition.map((axis) => axis ?? "–").join(", ")],
    ["Chunks", chunks && shapeText(chunks)],
    ["Data", values ? values.error : "not in this checkpoint"],
  ];
  return text("div.detail", chart, pairs(facts));
}

/** What is wrong with a tensor's values, in a few words. */
function fault({ values, is_state }) {
  if (!values) return "";
  const faults = [
    values.error && "unreadable",
    values.nan && `${whole(values.nan)} NaN`,
    values.infinite && `${whole(values.infinite)} infinite`,
  ];
  return [...faults, values.all_zero && !is_state && "all zero"].filter(Boolean).join(", ");
}
