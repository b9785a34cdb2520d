// The parameters as nested rectangles, by the parts of their names.

const KIND_NAMES = {
  embedding: "Embeddings",
  attention: "Attention",
  cross: "Cross-attention",
  mlp: "MLP",
  convolution: "Convolution",
  head: "Head",
  norm: "Norms",
  other: "Other",
};

/** A graph's names are flat, so its tensors go by the family's names for them, or else by the words of their own. */
function nameParts({ name, parameter }) {
  if (!layers.length) return name.split(/(?<=[/.])/);
  return parameter?.split(/(?<=\.)/) ?? name.split(/(?<=[/._])/);
}

function nameTree(listed) {
  const root = { name: "", children: new Map() };
  for (const tensor of listed) {
    let node = root;
    for (const name of nameParts(tensor)) {
      if (!node.children.has(name)) node.children.set(name, { name, children: new Map() });
      node = node.children.get(name);
    }
    node.tensor = tensor;
  }
  // A node with one child joins it.
  const finish = ({ name, children, tensor }) => {
    const own = tensor
      ? [{ name: children.size ? name : "", tensor, size: tensor.elements, kind: tensor.kind, height: 0 }]
      : [];
    const parts = [...own, ...[...children.values()].map(finish)].sort(
      (a, b) => b.size - a.size || collator.compare(a.name, b.name),
    );
    if (parts.length === 1) return { ...parts[0], name: name + parts[0].name };
    return {
      name,
      parts,
      size: sum(parts, (part) => part.size),
      kind: parts[0].kind,
      height: 1 + largest(parts.map((part) => part.height)),
    };
  };
  return finish(root);
}

/** Bruls, Huizing and van Wijk's layout: a strip takes parts for as long as that makes them squarer. */
function squarify(parts, { x, y, w, h }) {
  const [placed, scale] = [[], (w * h) / sum(parts, (part) => part.size)];
  for (let start = 0; start < parts.length;) {
    const side = Math.min(w, h);
    const worst = (area, last) =>
      Math.max(
        (side * side * parts[start].size * scale) / (area * area),
        (area * area) / (side * side * parts[last].size * scale),
      );
    let [end, area] = [start + 1, parts[start].size * scale];
    while (end < parts.length && worst(area + parts[end].size * scale, end) <= worst(area, end - 1))
      area += parts[end++].size * scale;
    const depth = area / side;
    let along = 0;
    for (const part of parts.slice(start, end)) {
      const length = (part.size * scale) / depth;
      placed.push([part, w >= h ? { x, y: y + along, w: depth, h: length } : { x: x + along, y, w: length, h: depth }]);
      along += length;
    }
    if (w >= h) [x, w] = [x + depth, w - depth];
    else [y, h] = [y + depth, h - depth];
    start = end;
  }
  return placed;
}

function drawTreemap(section, show) {
  const listed = parameters.filter((tensor) => tensor.elements > 0);
  if (!listed.length) return;
  const [map, trail] = [text("div.map"), [nameTree(listed)]];
  const total = trail[0].size;
  const leaves = (node) => (node.tensor ? [node.tensor] : node.parts.flatMap(leaves));
  const shortName = (node) => node.name.replace(/[/._]$/, "");
  const moduleName = (path) =>
    path
      .replace(/[/.](weight|kernel|embedding|scale|data|b)?$/, "")
      .split(/[/.]/)
      .at(-1);
  const back = html("button", { onclick: () => (trail.pop(), draw()) });

  function place(node, box, path, depth = 0) {
    const at = ({ x, y, w, h }) => `left:${x}px;top:${y}px;width:${w}px;height:${h}px`;
    const describe = tip(
      () =>
        `${node.tensor?.name ?? path}\n${node.tensor ? `${shapeText(node.tensor.shape)}: ` : ""}${whole(node.size)} parameters, ${percent(node.size / total)}`,
    );
    if (node.tensor || box.w * box.h < 120) {
      if (box.w < 1.5 || box.h < 1.5) return;
      const hasRoom = box.w > 46 && box.h > 22;
      const attributes = {
        style: at({ ...box, w: box.w - 1, h: box.h - 1 }),
        onclick: () => show(path, new Set(leaves(node))),
        ...describe,
      };
      return map.append(
        html(
          `div.cell.${node.kind}.${hasRoom ? "labelled" : ""}`,
          attributes,
          hasRoom && moduleName(path),
          hasRoom && box.h > 40 && text("small", count(node.size)),
        ),
      );
    }
    // Each name takes room from what it names, so the innermost groups go without.
    const isNamed = depth > 2 ? node.height > 2 : depth > 0 && (node.height > 1 || node.parts.length > 2);
    if (isNamed && box.w > 48 && box.h > 48) {
      map.append(
        html(
          "div.group",
          {
            style: at({ ...box, h: 17 }),
            ...pressable(() => (trail.push({ ...node, name: path }), draw())),
            ...describe,
          },
          shortName(node),
        ),
      );
      box = { x: box.x, y: box.y + 17, w: box.w - 2, h: box.h - 19 };
    }
    for (const [part, inner] of squarify(node.parts, box)) place(part, inner, path + part.name, depth + 1);
  }

  function draw() {
    map.replaceChildren();
    [back.hidden, back.textContent] = [trail.length === 1, `← ${clipped(shortName(trail.at(-1)), 40)}`];
    if (map.clientWidth)
      place(trail.at(-1), { x: 0, y: 0, w: map.clientWidth, h: map.clientHeight }, trail.at(-1).name);
  }

  const shares = Object.entries(KIND_NAMES).map(([kind, name]) => [
    kind,
    name,
    sum(
      listed.filter((tensor) => tensor.kind === kind),
      (tensor) => tensor.elements,
    ) / total,
  ]);
  const legend = shares
    .filter(([, , share]) => share)
    .map(([kind, name, share]) => text("span", text(`i.dot.${kind}`), `${name} `, text("span.faint", percent(share))));
  section.append(
    heading("Parameters", "Area is size. Click a name to zoom in.", back),
    map,
    text("div.legend", legend),
  );
  draw();
  new ResizeObserver(draw).observe(map);
}
