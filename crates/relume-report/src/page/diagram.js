// The architecture, from top to bottom, with each run of equal layers drawn once.

function drawDiagram(section, columns, show) {
  const [NODE, NORM, GAP, BRANCH_GAP, MARGIN, GUTTER] = [{ w: 216, h: 46 }, { w: 104, h: 22 }, 15, 12, 36, 22];
  const [sheets, wires, nodes, ends, links] = [[], [], [], [], []];
  const wire = (d, kind = "") => wires.push(svg(`path.wire.${kind}`, { d }));
  const arrow = (x, from, to) => wire(`M${x} ${from}V${to}m-3.5 -5l3.5 4.5l3.5 -4.5`);
  const label = (selector, x, y, content, anchor = "middle") =>
    svg(`text.${selector}`, { x, y, "text-anchor": anchor }, content);
  const span = (item) =>
    item.steps
      ? largest(item.steps.map(span))
      : item.branches
        ? item.branches.length * (NODE.w + BRANCH_GAP) - BRANCH_GAP
        : NODE.w;

  /** Each of these draws around `x` from `y` on, and returns where it ends. */
  function drawStep(item, x, y, times) {
    const { w, h } = item.kind === "norm" ? NORM : NODE;
    const size = item.tied ? "shared" : count(item.elements / times);
    const describe = () =>
      `${item.title}\n${item.tied ? "uses the embedding's weights" : `${whole(item.elements)} parameters${times > 1 ? ` in ${times} layers` : ""}`}`;
    const left = x - w / 2;
    const words =
      item.kind === "norm"
        ? [label("small", x, y + 15, item.title)]
        : [
            label("title", left + 11, y + 19, item.title, "start"),
            label("small", left + w - 10, y + 19, size, "end"),
            label("small", left + 11, y + 36, clipped(item.detail, 38), "start"),
          ];
    const events = { ...pressable(() => show(item.title, item.tensors)), ...tip(describe), role: "button" };
    nodes.push(
      svg(
        `g.node.${item.kind}`,
        events,
        svg("rect", { x: left, y, width: w, height: h, rx: h > NORM.h ? 9 : 11 }),
        words,
      ),
    );
    if (item.from.length) links.push({ from: item.from, x: left, y: y + h / 2 });
    return y + h;
  }

  function drawResidual(item, x, y, times) {
    const [width, top] = [
      span(item),
      drawStep(item.before, x, y + 6, times) + GAP + (item.branches.length > 1 ? 8 : 0),
    ];
    const end = item.after ? drawStep(item.after, x, top + NODE.h + GAP, times) : top + NODE.h;
    const [joint, side] = [end + 20, x + width / 2 + 16];
    wire(`M${x} ${y - 2}V${y + 6}`);
    item.branches.forEach((branch, index) => {
      const middle = x - width / 2 + NODE.w / 2 + index * (NODE.w + BRANCH_GAP);
      wire(`M${x} ${y + 6 + NORM.h}V${top - 14}H${middle}M${middle} ${top + NODE.h}v6H${x}V${joint}`);
      arrow(middle, top - 14, top);
      drawStep(branch, middle, top, times);
    });
    wire(`M${x} ${y - 2}H${side - 8}q8 0 8 8V${joint - 8}q0 8 -8 8H${x}`);
    nodes.push(
      svg("circle.sum", { cx: x, cy: joint, r: 7.5 }),
      svg("path.wire", { d: `M${x - 4} ${joint}h8m-4 -4v8` }),
    );
    return joint + 7.5;
  }

  function drawRepeated(item, x, y) {
    const [width, end] = [span(item) + 2 * MARGIN - 14, drawSteps(item.steps, x, y + 14, item.times) + 12];
    const left = x - width / 2;
    for (const shift of [8, 4, 0].slice(-Math.min(3, item.times))) {
      sheets.push(svg("rect.sheet", { x: left + shift, y: y + shift, width, height: end - y, rx: 13 }));
    }
    wire(`M${x} ${y}v14M${x} ${end - 12}V${end + 6}`);
    nodes.push(
      svg(
        "g.badge",
        {},
        svg("rect", { x: left + 10, y: y - 10, width: 46, height: 21, rx: 10.5 }),
        label("title", left + 33, y + 5, `× ${item.times}`),
      ),
    );
    return end + 6;
  }

  function drawSteps(steps, x, y, times) {
    steps.forEach((item, index) => {
      if (index && item.kind) arrow(x, y, (y += GAP));
      else if (index) wire(`M${x} ${y}V${(y += GAP)}`);
      y = (item.steps ? drawRepeated : item.branches ? drawResidual : drawStep)(item, x, y, times);
    });
    return y;
  }

  let [left, bottom] = [0, 0];
  for (const column of columns) {
    const width = span(column) + (column.steps.some((item) => item.steps) ? 2 * MARGIN : 4);
    const x = left + width / 2;
    let y = drawSteps(column.steps, x, 36, 1);
    if (column.input) (nodes.push(label("small", x, 12, clipped(column.input, 38))), arrow(x, 19, 36));
    if (column.output) (arrow(x, y, (y += GAP)), nodes.push(label("small", x, (y += 13), column.output)));
    ends.push({ x, y, left });
    [left, bottom] = [left + width + GUTTER, Math.max(bottom, y + 6)];
  }
  // A column that feeds another is led below its neighbours, and up the gutter.
  for (const { from, x, y } of links) {
    const [below, gutter] = [largest(from.map((index) => ends[index].y)) + 22, ends[from.at(-1) + 1].left - GUTTER / 2];
    for (const start of from.map((index) => ends[index]))
      wire(`M${start.x} ${start.y}V${below - 8}q0 8 8 8H${gutter - 8}`, "cross");
    wire(`M${gutter - 8} ${below}q8 0 8 -8V${y + 8}q0 -8 8 -8H${x}m-5 -3.5l4.5 3.5l-4.5 3.5`, "cross");
    bottom = Math.max(bottom, below + 4);
  }
  // Any smaller and its words could not be read, so a narrow screen scrolls.
  const width = left - GUTTER + 4;
  const size = { width, viewBox: `0 0 ${width} ${bottom}`, style: `min-width:${0.92 * width}px` };
  section.append(
    heading("Architecture", "Parameters per layer. Click a block for its tensors."),
    text("div.scroll", svg("svg", size, sheets, wires, nodes)),
  );
}
