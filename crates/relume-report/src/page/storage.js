// How the tensors are kept: their types, their sharding, and the optimizer's state.

function groupedBy(listed, keyOf) {
  const groups = new Map();
  for (const tensor of listed) {
    const key = keyOf(tensor);
    if (key && !groups.get(key)?.push(tensor)) groups.set(key, [tensor]);
  }
  return [...groups];
}

/** A card with a row for each group, the largest first. */
function breakdown(title, hint, groups, show, picture = () => null) {
  const size = (members) => sum(members, (tensor) => tensor.bytes ?? tensor.elements);
  const peak = largest(groups.map(([, members]) => size(members))) || 1;
  const row = ([key, members]) => {
    const amount = members.every((tensor) => tensor.bytes != null)
      ? bytes(size(members))
      : size(members)
        ? count(size(members))
        : "";
    const bar = html(
      "td",
      { style: "width:30%" },
      html("div.share", { style: `width:${(100 * size(members)) / peak}%` }),
    );
    const cells = [
      picture(members[0]) && text("td", picture(members[0])),
      text("td.mono", clipped(key, 32)),
      text("td.number.faint", plural(members.length, "tensor")),
      text("td.number", amount),
      bar,
    ];
    return html("tr", { ...pressable(() => show(key, new Set(members))), style: "cursor:pointer" }, cells);
  };
  const rows = groups
    .sort(([, a], [, b]) => size(b) - size(a))
    .slice(0, 12)
    .map(row);
  return rows.length > 0 && text("section", heading(title, hint), text("div.scroll", text("table", rows)));
}

/** How many pieces each axis is cut into, as far as a picture goes: on the mesh if that is known, and else on disk. */
const cuts = ({ partition, chunks, shape }) =>
  partition?.map((axis) => (axis ? 3 : 1)) ?? chunks?.map((chunk, axis) => Math.ceil(shape[axis] / chunk));

function shardGlyph(tensor) {
  const [first, ...rest] = cuts(tensor);
  const [rows, columns] = (rest.length ? [first, product(rest)] : [1, first ?? 1]).map((pieces) =>
    Math.min(4, pieces || 1),
  );
  const [w, h] = [22 / columns, (rest.length ? 22 : 8) / rows];
  const piece = (_, index) =>
    svg("rect", {
      x: (index % columns) * w,
      y: Math.floor(index / columns) * h + (rest.length ? 0 : 7),
      width: w - 1.5,
      height: h - 1.5,
      rx: 1.5,
    });
  return svg("svg.glyph", { width: 22, height: 22 }, Array.from({ length: rows * columns }, piece));
}

function drawStorage(container, show) {
  const layout = (tensor) => {
    if (tensor.partition) return `(${tensor.partition.map((axis) => axis ?? "–").join(", ")})`;
    return cuts(tensor) && (product(cuts(tensor)) > 1 ? `${shapeText(cuts(tensor))} chunks` : "one chunk");
  };
  const slot = ({ name }) => name.split("/").find((part) => /^(mu|nu|count)$/.test(part)) ?? name.split("/").at(-1);
  const { optimizer } = report;
  const about =
    optimizer &&
    `${optimizer.name ?? "unknown optimizer"}${optimizer.absent ? `; ${whole(optimizer.absent)} without data` : ""}`;
  const cards = [
    breakdown(
      "Types",
      report.variant,
      groupedBy(parameters, (tensor) => tensor.dtype),
      show,
    ),
    breakdown(
      "Sharding",
      parameters.some((tensor) => tensor.partition) ? "mesh axis of each dimension" : "on disk",
      groupedBy(parameters, layout),
      show,
      shardGlyph,
    ),
    breakdown(
      "Optimizer state",
      about,
      groupedBy(
        tensors.filter((tensor) => tensor.is_state),
        slot,
      ),
      show,
    ),
  ];
  container.append(...cards.filter(Boolean));
  container.hidden = !container.children.length;
}
