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
