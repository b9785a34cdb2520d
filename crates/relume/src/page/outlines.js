// Each family as columns of steps. A step's `match` picks its parameters, by the family's own names.

const step = (kind, title, detail, match, from) => ({ kind, title, detail, match: new RegExp(match), from });
const norm = (title, match) => step("norm", title, "", match);
/** The branches read the same input, and are added to it. */
const residual = (before, ...branches) => ({ before, branches });
const repeated = (times, ...steps) => ({ times, steps });
const heads = (number, size) => `${plural(number, "head")} of ${size}`;
const widths = (...sizes) => sizes.join(" → ");
const activationName = (name) => name.replace(/_.*/, "").toUpperCase().replace("RELU", "ReLU").replace("SILU", "SiLU");

function t5Layers(side, times, c, isGated, activation, ...between) {
  const scope = `^${side}\\.\\d+\\.`;
  const block = (name, branch) => residual(norm("RMS norm", `${scope}${name}\\.norm`), branch);
  const attention = `${heads(c.heads, c.head_size)}, relative positions`;
  const mlp = `${widths(c.width, c.hidden, c.width)}, ${activationName(activation)}`;
  return repeated(
    times,
    block(
      "attention",
      step(
        "attention",
        side === "encoder" ? "Self-attention" : "Causal attention",
        attention,
        `${scope}(attention\\.(?!norm)|position_bias)`,
      ),
    ),
    ...between.map((branch) => block("cross", branch)),
    block("mlp", step("mlp", isGated ? "Gated MLP" : "MLP", mlp, `${scope}mlp\\.w`)),
  );
}

function causal(c, isPhi) {
  const [normName, scope] = [isPhi ? "Layer norm" : "RMS norm", "^\\d+\\."];
  const grouped = c.key_value_heads === c.heads ? "" : `, ${c.key_value_heads} for keys`;
  const shape = `${heads(c.heads, c.head_size)}${grouped}, rotary${c.window ? `, window ${c.window}` : ""}`;
  const attention = step("attention", "Causal attention", shape, `${scope}(query|key|value|out)`);
  const mlp = step(
    "mlp",
    isPhi ? "MLP" : "Gated MLP",
    `${widths(c.width, c.hidden, c.width)}, ${activationName(c.activation)}`,
    `${scope}(gate|up|down)`,
  );
  const first = norm(normName, `${scope}norm`);
  const blocks = isPhi
    ? [residual(first, attention, mlp)]
    : [residual(first, attention), residual(norm(normName, `${scope}mlp_norm`), mlp)];
  return [
    {
      input: "tokens",
      output: "logits",
      steps: [embedding(c), repeated(c.layers, ...blocks), norm(normName, "^norm"), head(c)],
    },
  ];
}

const embedding = (c) => step("embedding", "Embedding", `${whole(c.vocabulary)} tokens × ${c.width}`, "^embedding$");
const head = (c) => ({ ...step("head", "Head", widths(c.width, whole(c.vocabulary)), "^head"), tied: c.tied });

const OUTLINES = {
  phi: (c) => causal(c, true),
  llama: (c) => causal(c, false),

  t5(c) {
    const side = (name, times, ...between) => [
      t5Layers(name, times, c, c.activations.length > 1, c.activations[0], ...between),
      norm("RMS norm", `^${name}\\.norm`),
    ];
    const encoder = { input: "input tokens", steps: [embedding(c), ...side("encoder", c.encoder_layers)] };
    if (!c.decoder_layers) return [{ ...encoder, output: "vectors" }];
    const cross = step(
      "cross",
      "Cross-attention",
      `${heads(c.heads, c.head_size)}, over the encoder`,
      "^decoder\\.\\d+\\.cross\\.(?!norm)",
      [0],
    );
    const steps = [{ ...embedding(c), tied: true }, ...side("decoder", c.decoder_layers, cross), head(c)];
    return [encoder, { input: "output so far", output: "logits", steps }];
  },

  rwkv6(c) {
    const block = (name, kind, title, detail) =>
      residual(norm("Layer norm", `^\\d+\\.${name}\\.norm`), step(kind, title, detail, `^\\d+\\.${name}\\.(?!norm)`));
    const time = block(
      "time",
      "attention",
      "Time mixing",
      `${heads(c.width / c.head_size, c.head_size)}, recurrent${c.key_clamp ? ", key clamp" : ""}`,
    );
    const channel = block("channel", "mlp", "Channel mixing", `${widths(c.width, c.hidden, c.width)}, ReLU²`);
    const start = [embedding(c), ...(c.embedding_norm ? [norm("Layer norm", "^embedding_norm")] : [])];
    return [
      {
        input: "token",
        output: "logits",
        steps: [...start, repeated(c.layers, time, channel), norm("Layer norm", "^norm"), head(c)],
      },
    ];
  },

  octo(c) {
    const literal = (name) => name.replace(/\W/g, "\\$&");
    const projection = (group, from) =>
      step(
        "embedding",
        "Projection",
        `${widths(from, c.width)}, with positions`,
        `^${literal(group)}\\.(projection|positions)`,
      );
    const inputs = c.observations.map(({ name, inputs, layers, features, type }) => {
      const stem =
        type === "stem" &&
        step(
          "convolution",
          "Convolutional stem",
          widths(...layers.map((layer) => layer.features), features),
          `^obs_${literal(name)}\\.stem`,
        );
      return {
        input: `${name}, ${shapeText(inputs[0]?.shape)}`,
        steps: [stem, projection(`obs_${name}`, features ?? "numbers")].filter(Boolean),
      };
    });
    if (c.language) {
      const { encoder, name, tokens } = c.language;
      const t5 = t5Layers("encoder", encoder.layers, encoder, encoder.gated, encoder.gated ? "gelu" : "relu");
      inputs.unshift({
        input: `instruction, ${tokens} tokens`,
        steps: [embedding(encoder), t5, norm("RMS norm", "^encoder\\.norm"), projection(`task_${name}`, encoder.width)],
      });
    }
    const block = (kind, title, detail) =>
      residual(
        norm("Layer norm", `^blocks\\.\\d+\\.${kind}\\.norm`),
        step(kind, title, detail, `^blocks\\.\\d+\\.${kind}\\.(?!norm)`),
      );
    const actions = `${c.horizon} actions of ${c.action_dim}`;
    const steps = [
      step(
        "embedding",
        "Sequence",
        `task, ${plural(c.window, "frame")} and readouts`,
        "^readout",
        inputs.map((_, index) => index),
      ),
      repeated(
        c.layers,
        block("attention", "Block attention", heads(c.heads, c.width / c.heads)),
        block("mlp", "MLP", `${widths(c.width, c.hidden, c.width)}, GELU`),
      ),
      norm("Layer norm", "^norm"),
      c.attention_pooling && step("cross", "Attention pooling", "over the readouts", "^pool"),
      c.diffusion
        ? step("head", "Diffusion head", `${c.diffusion.steps} steps, ${actions}`, "^diffusion")
        : step("head", "Regression head", actions, "^regression"),
    ];
    return [...inputs, { output: "actions", steps: steps.filter(Boolean) }];
  },
};

const NAME_KINDS = [
  [/norm|\bln/i, "norm"],
  [/att/i, "attention"],
  [/mlp|ffn|dense|fc\d/i, "mlp"],
  [/conv/i, "convolution"],
  [/emb|wte/i, "embedding"],
  [/head|logits/i, "head"],
];

/** The family's columns, or none. Each step learns its tensors and its size, and each tensor its kind. */
function outline() {
  const columns = DATA.parameters.length ? (OUTLINES[report.family]?.(report.config) ?? []) : [];
  const leaves = (item) =>
    (item.steps ?? (item.branches && [item.before, ...item.branches]))?.flatMap(leaves) ?? [item];
  for (const leaf of columns.flatMap(leaves)) {
    const own = DATA.parameters.filter(([name]) => leaf.match.test(name));
    leaf.elements = sum(own, ([, shape]) => product(shape));
    leaf.tensors = new Set(own.map(([, , stored]) => byName.get(stored)).filter(Boolean));
    for (const tensor of leaf.tensors) tensor.kind ??= leaf.kind;
  }
  for (const layer of layers)
    for (const name of layer.tensors) if (byName.has(name)) byName.get(name).kind ??= kindOfLayer(layer);
  for (const tensor of tensors)
    tensor.kind ??= tensor.is_state
      ? "state"
      : (NAME_KINDS.find(([pattern]) => pattern.test(tensor.name))?.[1] ?? "other");
  return columns;
}
