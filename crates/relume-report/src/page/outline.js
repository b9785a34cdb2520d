// Which tensors belong to each block of the diagram that the family gives.

const NAME_KINDS = [
  [/norm|\bln/i, "norm"],
  [/att/i, "attention"],
  [/mlp|ffn|dense|fc\d/i, "mlp"],
  [/conv/i, "convolution"],
  [/emb|wte/i, "embedding"],
  [/head|logits/i, "head"],
];

/** The family's columns, or none. Each step learns its tensors and its size, and each tensor its kind and parameter. */
function outline() {
  const leaves = (item) =>
    (item.steps ?? (item.branches && [item.before, ...item.branches, item.after ?? []].flat()))?.flatMap(leaves) ?? [item];
  const blocks = DATA.outline.flatMap(leaves).map((leaf) => Object.assign(leaf, { elements: 0, tensors: new Set() }));
  for (const [name, shape, stored] of DATA.parameters) {
    if (byName.has(stored)) byName.get(stored).parameter ??= name;
    const general = name.replace(/(^|\.)\d+(?=\.)/, "$1#");
    const fit = (block) => largest([0, ...block.parameters.filter((start) => general.startsWith(start)).map((start) => start.length)]);
    const longest = largest([1, ...blocks.map(fit)]);
    for (const block of blocks.filter((block) => fit(block) === longest)) {
      block.elements += product(shape);
      const tensor = byName.get(stored);
      if (tensor) (block.tensors.add(tensor), (tensor.kind ??= block.kind));
    }
  }
  for (const layer of layers)
    for (const name of layer.tensors) if (byName.has(name)) byName.get(name).kind ??= kindOfLayer(layer);
  for (const tensor of tensors)
    tensor.kind ??= tensor.is_state
      ? "state"
      : (NAME_KINDS.find(([pattern]) => pattern.test(tensor.name))?.[1] ?? "other");
  return DATA.outline;
}
