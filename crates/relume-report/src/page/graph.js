// An ncnn graph in ranks. A Split is only a fork in a wire, and a constant is shown with the layer that reads it.

const GRAPH = { w: 148, h: 38, gap: 14, rank: 62 };

function graphNodes() {
  const [makers, nodes, read] = [new Map(), [], new Set(layers.flatMap((layer) => layer.bottoms))];
  const add = (layer, inputs) => {
    const constants = inputs.filter((input) => input.isConstant);
    const node = {
      layer,
      above: [...new Set(inputs)].filter((input) => !input.isConstant),
      tensors: [layer, ...constants.map((input) => input.layer)].flatMap((own) => own.tensors),
      w: GRAPH.w,
    };
    node.isConstant = layer.kind === "MemoryData" && read.has(layer.tops[0]);
    if (!node.isConstant) nodes.push(node);
    return node;
  };
  for (const layer of layers) {
    const inputs = layer.bottoms.map((blob) => makers.get(blob));
    const node = layer.kind === "Split" && inputs.length === 1 ? inputs[0] : add(layer, inputs);
    for (const blob of layer.tops) {
      makers.set(blob, node);
      if (!read.has(blob))
        add({ kind: "Output", name: blob, bottoms: [blob], tops: [], options: "", tensors: [] }, [node]);
    }
  }
  return nodes;
}

/** Gives each node a rank and a place, and returns the wires, each a list of points. */
function layOutGraph(nodes) {
  for (const node of nodes)
    Object.assign(node, {
      rank: largest(node.above.map((input) => input.rank + 1)),
      up: [],
      down: [],
      latest: Infinity,
    });
  // An input waits until it is needed.
  for (const node of nodes.toReversed()) {
    if (node.latest < Infinity && !node.above.length) node.rank = node.latest;
    for (const input of node.above) input.latest = Math.min(input.latest, node.rank - 1);
  }
  const ranks = [];
  const put = (node) => ((ranks[node.rank] ??= []).push(node), node);
  const wires = nodes.map(put).flatMap((node) =>
    node.above.map((input) => {
      const bends = Array.from({ length: Math.min(node.rank - input.rank - 1, 400) }, (_, index) =>
        put({ rank: input.rank + 1 + index, w: 6, up: [], down: [] }),
      );
      const points = [input, ...bends, node];
      points.slice(1).forEach((point, index) => (point.up.push(points[index]), points[index].down.push(point)));
      return points;
    }),
  );

  // Each rank moves towards its neighbours. Nodes that would overlap move as one block.
  const settle = (rank, neighbours) => {
    for (const node of rank)
      node.wish = neighbours(node).length
        ? sum(neighbours(node), (other) => other.x ?? 0) / neighbours(node).length
        : (node.x ?? 0);
    const blocks = [];
    for (const node of rank.sort((a, b) => a.wish - b.wish)) {
      let block = { nodes: [node], width: node.w + GRAPH.gap, left: node.wish - (node.w + GRAPH.gap) / 2 };
      while (blocks.length && blocks.at(-1).left + blocks.at(-1).width > block.left) {
        const before = blocks.pop();
        const left =
          (before.left * before.nodes.length + (block.left - before.width) * block.nodes.length) /
          (before.nodes.length + block.nodes.length);
        block = { nodes: [...before.nodes, ...block.nodes], width: before.width + block.width, left };
      }
      blocks.push(block);
    }
    for (let { nodes, left } of blocks)
      for (const node of nodes) [node.x, left] = [left + (node.w + GRAPH.gap) / 2, left + node.w + GRAPH.gap];
  };
  for (let round = 0; round < 4; round++) {
    ranks.forEach((rank) => settle(rank, (node) => node.up));
    ranks.toReversed().forEach((rank) => rank && settle(rank, (node) => node.down));
  }
  for (let round = 0; round < 24; round++) {
    ranks.forEach((rank) => settle(rank, (node) => [...node.up, ...node.down]));
    // Left alone, a long graph drifts sideways.
    for (const rank of ranks.filter(Boolean)) {
      const middle = (rank[0].x + rank.at(-1).x) / 2;
      for (const node of rank) node.x -= middle / 4;
    }
  }
  return wires;
}

function drawGraph(section) {
  if (!layers.length) return;
  const nodes = graphNodes();
  const blobShapes = new Map([...report.graph.inputs, ...report.graph.outputs].map(({ name, shape }) => [name, shape]));
  const blobShape = (layer) => blobShapes.get(layer.tops[0] ?? layer.name);
  const [wires, aside] = [layOutGraph(nodes), text("aside")];
  const reach =
    largest(
      wires
        .flat()
        .concat(nodes)
        .map((node) => Math.abs(node.x) + node.w / 2),
    ) + 24;
  const [top, height] = [
    (node) => 20 + node.rank * GRAPH.rank,
    largest(nodes.map((node) => node.rank)) * GRAPH.rank + GRAPH.h + 40,
  ];
  const path = ([first, ...rest]) => {
    let [x, y] = [first.x, top(first) + GRAPH.h];
    return (
      `M${x} ${y}` +
      rest
        .map((point, index) => {
          // Between two bends a wire runs straight, which keeps a long one from wriggling.
          const middle = (y + top(point)) / 2;
          const reach =
            index && !point.layer
              ? `L${point.x} ${top(point) + GRAPH.h / 2}`
              : `C${x} ${middle} ${point.x} ${middle} ${point.x} ${top(point)}`;
          const isLastBend = rest[index + 1]?.layer;
          [x, y] = [point.x, top(point) + GRAPH.h];
          return reach + (point.layer ? "m-3.5 -5l3.5 4.5l3.5 -4.5" : isLastBend ? `V${y}` : "");
        })
        .join("")
    );
  };

  function choose(node) {
    const { kind, name, bottoms, tops } = node.layer;
    for (const other of nodes) other.element.classList.toggle("chosen", other === node);
    const weights = node.tensors
      .map((name) => byName.get(name))
      .filter(Boolean)
      .map((tensor) => text("div", text("code", tensor.name), tensorDetail(tensor, 288)));
    aside.replaceChildren(
      text("h2", kind),
      pairs([
        ["Name", name],
        ["Reads", bottoms.join(", ")],
        ["Makes", tops.join(", ")],
        ["Shape", shapeText(blobShape(node.layer))],
        ...optionsOf(node.layer),
      ]),
      ...weights,
    );
  }
  for (const node of nodes) {
    const [{ layer, x }, weights] = [node, byName.get(node.tensors[0])?.shape];
    const line = (selector, y, content) =>
      svg(`text.${selector}`, { x, y: top(node) + y, "text-anchor": "middle" }, content);
    const box = svg("rect", {
      x: x - GRAPH.w / 2,
      y: top(node),
      width: GRAPH.w,
      height: GRAPH.h,
      rx: /put$/.test(layer.kind) ? 19 : 8,
    });
    const detail = weights ? shapeText(weights) : `${layer.tops[0] ?? layer.name}  ${shapeText(blobShape(layer))}`;
    node.element = svg(
      `g.node.${layer.kind === "Output" ? "embedding" : kindOfLayer(layer)}`,
      pressable(() => choose(node)),
      box,
      line("title", 16, clipped(titleOf(layer), 19)),
      line("small", 30, clipped(detail, 23)),
    );
  }

  const picture = svg(
    "svg",
    { width: 2 * reach, viewBox: `${-reach} 0 ${2 * reach} ${height}` },
    wires.map((wire) => svg("path.wire", { d: path(wire) })),
    nodes.map((node) => node.element),
  );
  const scroll = html(
    "div.scroll",
    {
      onpointermove: (event) =>
        event.buttons && event.pointerType === "mouse" && scroll.scrollBy(-event.movementX, -event.movementY),
    },
    picture,
  );
  const zoom = (factor) => {
    const middle = (scroll.scrollTop + scroll.clientHeight / 2) / scroll.scrollHeight;
    picture.setAttribute("width", Math.min(8 * reach, Math.max(reach / 8, picture.getAttribute("width") * factor)));
    scroll.scrollTo(
      (scroll.scrollWidth - scroll.clientWidth) / 2,
      middle * scroll.scrollHeight - scroll.clientHeight / 2,
    );
  };
  const searched = ({ layer, tensors }) => {
    const shapes = [...tensors.map((name) => byName.get(name)?.shape), blobShape(layer)];
    return [layer.name, layer.kind, titleOf(layer), ...layer.tops, ...shapes.map(searchableShape)].join(" ");
  };
  const finder = searchBox(
    "Find a layer, a blob or a shape",
    (isMatch) => nodes.filter((node) => isMatch(searched(node))),
    (node) => (choose(node), node.element.scrollIntoView({ block: "center", inline: "center", container: "nearest" })),
  );
  const tools = [
    finder.element,
    html("button", { onclick: () => zoom(1 / 1.4), "aria-label": "Zoom out" }, "−"),
    html("button", { onclick: () => zoom(1.4), "aria-label": "Zoom in" }, "+"),
  ];
  section.append(
    heading("Graph", `${plural(layers.length, "layer")}. Click one for its options and weights.`, tools),
    text("div.stage", scroll, aside),
  );
  zoom(Math.min(1, Math.max(0.6, (scroll.clientWidth - 20) / (2 * reach))));
  scroll.scrollTop = 0;
  choose(nodes.find((node) => node.tensors.length && node.above.length) ?? nodes[0]);
}
