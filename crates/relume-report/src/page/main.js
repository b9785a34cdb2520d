// The summary, the config, and the order in which the parts are drawn.

/** The folder or file that a person would call the model. */
function modelName() {
  const hub = report.path.match(/models--([^/\\]+?)--([^/\\]+)[/\\]snapshots/);
  const isGeneric = (part) =>
    /^(\.*|checkpoint_\d+|\d+|default|state|_METADATA|load_keys\.json|(pytorch_)?model(-info|\.ncnn)?(\.\w+)?)$/.test(
      part,
    );
  return hub ? `${hub[1]}/${hub[2]}` : (report.path.split(/[/\\]/).findLast((part) => !isGeneric(part)) ?? report.path);
}

function drawSummary(header) {
  const size = sum(parameters, (tensor) => tensor.bytes);
  const facts = [
    ["parameters", report.parameters && count(report.parameters)],
    ["tensors", whole(report.tensors)],
    ["of weights", size && bytes(size)],
    ["format", report.format],
    ["step", report.step != null && whole(report.step)],
  ];
  const damaged = tensors.filter((tensor) => tensor.values?.error || tensor.values?.nan || tensor.values?.infinite);
  const remarks = [
    report.problems.map((problem) => text("li.bad", problem.replace(`${report.path}: `, ""))),
    damaged.length > 0 &&
      text(
        "li.bad",
        `${plural(damaged.length, "tensor")} with NaN, infinity or unreadable data, the first ${damaged[0].name}`,
      ),
    report.assumptions.map((assumption) => text("li.faint", `Assumed: ${assumption}`)),
  ]
    .flat()
    .filter(Boolean);
  document.title = `${modelName()} · relume`;
  header.append(
    text(
      "div",
      text("div.faint", report.member || report.family || "Unknown family"),
      html("h1", { title: report.path }, modelName()),
    ),
    text(
      "dl.facts",
      facts.filter(([, value]) => value).map(([name, value]) => text("div", text("dt", name), text("dd", value))),
    ),
    ...(remarks.length ? [text("ul.remarks", remarks)] : []),
  );
}

/** What the terminal says above its tensors. */
function drawAbout(section) {
  const { graph, policy, adapter } = report;
  const own = (sentence) => sentence?.replace(`${report.path}: `, "");
  const blobs = (all) => {
    const shown = all.toSorted((a, b) => a.name.startsWith("state_") - b.name.startsWith("state_")).slice(0, 6);
    const rest = all.length > shown.length ? [`and ${all.length - shown.length} more`] : [];
    return [...shown.map(({ name, shape }) => `${name} ${shapeText(shape)}`.trim()), ...rest].join(", ");
  };
  const camera = ({ name, width, height, is_depth, takes_goal, crop }) =>
    [
      `camera ${name}: ${width}×${height}`,
      is_depth && "depth",
      crop && `cropped to the middle ${Math.round(100 * crop)}%`,
      takes_goal && "optionally a goal image",
    ]
      .filter(Boolean)
      .join(", ");
  const senses = policy && [
    ...policy.cameras.map(camera),
    policy.proprio && `proprio: ${policy.proprio} numbers`,
    policy.instruction_tokens && `instruction: up to ${policy.instruction_tokens} tokens`,
    `history: a window of ${policy.window}`,
  ];
  const others = report.steps.filter((step) => step !== report.step);
  const needs = report.robot_problem ? "on tensors" : report.tokenizer_problem && !policy && "on ids; text needs the tokenizer";
  section.append(
    pairs([
      ["Format", [report.format, report.variant].filter(Boolean).join(", ")],
      ["Graph", graph && (graph.interpreted ? "interpreted, layer by layer" : "lifted: it is exactly this model")],
      ["Inputs", graph ? blobs(graph.inputs) : senses?.filter(Boolean).join("; ")],
      ["Outputs", graph ? blobs(graph.outputs) : policy && `${policy.horizon} actions of ${policy.action_dim} numbers`],
      ["Layers", graph && Object.entries(graph.layers).map(([kind, count]) => `${kind}×${count}`).join(", ")],
      ["Datasets", policy?.datasets.join(", ")],
      ["Robot", own(report.robot_problem)],
      ["Adapter", adapter && `${adapter.path}: LoRA of rank ${adapter.ranks.join(" and ")} on ${adapter.modules.join(", ")}`],
      ["Other steps", others.join(", ")],
      ["Tokenizer", report.tokenizer ?? own(report.tokenizer_problem)],
      ["Runnable", report.runnable ? ["yes", needs].filter(Boolean).join(", ") : "no"],
    ]),
  );
}

function drawConfig(section) {
  const chip = ([field, value]) =>
    text("span.mono", text("span.faint", `${field} `), typeof value === "string" ? value : JSON.stringify(value));
  const chips = Object.entries(report.config)
    .filter(([, value]) => value != null)
    .map(chip);
  if (chips.length) section.append(heading("Config", "The fields that --set overrides."), text("div.chips", chips));
}

{
  const part = (id) => document.getElementById(id);
  const columns = outline();
  const show = drawTable(part("tensors"));
  drawSummary(part("summary"));
  drawAbout(part("about"));
  if (columns.length) drawDiagram(part("architecture"), columns, show);
  drawTreemap(part("treemap"), show);
  // Without a diagram, the graph is the architecture.
  if (!columns.length) part("overview").before(part("graph"));
  drawGraph(part("graph"));
  drawStorage(part("storage"), show);
  drawConfig(part("config"));
  part("footer").append(text("span.path", `${report.path} · relume ${DATA.version}`));
  document.body.dataset.drawn = "all";
}
