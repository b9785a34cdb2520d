// What ncnn's layers and their options are called, and the colours that they get.

const LAYER_KINDS = [
  [/Convolution|Deconvolution/, "convolution"],
  [/Gemm|InnerProduct|MatMul/, "mlp"],
  [/Attention|SDPA|LSTM|GRU|RNN|Pooling/, "attention"],
  [/Norm|Scale/, "norm"],
  [/Embed|Input|MemoryData/, "embedding"],
  [/ReLU|GELU|Swish|Sigmoid|TanH|Softmax|Mish|Clip|Exp/, "head"],
  [/Concat|Slice|Crop|Reshape|Permute|Interp|Flatten|Squeeze|Shuffle/, "cross"],
];
const kindOfLayer = (layer) => LAYER_KINDS.find(([pattern]) => pattern.test(layer.kind))?.[1] ?? "other";

/** ncnn numbers its options. These are the names of the common ones, by their numbers. */
const OPTION_NAMES = [
  [
    /onvolution/,
    {
      0: "outputs",
      1: "kernel",
      2: "dilation",
      3: "stride",
      4: "padding",
      5: "bias",
      6: "weights",
      7: "groups",
      9: "activation",
      11: "kernel h",
      12: "dilation h",
      13: "stride h",
      14: "padding top",
    },
  ],
  [
    /^Pooling/,
    {
      0: "mean",
      1: "kernel",
      2: "stride",
      3: "padding",
      4: "global",
      5: "padding mode",
      7: "adaptive",
      11: "kernel h",
      12: "stride h",
      13: "padding top",
    },
  ],
  [/^InnerProduct/, { 0: "outputs", 1: "bias", 2: "weights", 9: "activation" }],
  [
    /^Gemm/,
    {
      0: "alpha",
      1: "beta",
      2: "transpose A",
      3: "transpose B",
      4: "constant A",
      5: "constant B",
      6: "constant C",
      7: "M",
      8: "N",
      9: "K",
      10: "kind of C",
    },
  ],
  [/^(Input|MemoryData|Reshape)/, { 0: "w", 1: "h", 2: "c", 11: "d" }],
  [/^(Layer|RMS|Instance)Norm/, { 0: "size", 1: "epsilon", 2: "affine" }],
  [/^GroupNorm/, { 0: "groups", 1: "channels", 2: "epsilon", 3: "affine" }],
  [/^Embed/, { 0: "width", 1: "vocabulary", 2: "bias", 3: "weights" }],
  [/aryOp/, { 0: "operation", 1: "with scalar", 2: "scalar" }],
  [/^(Concat|Softmax)/, { 0: "axis" }],
];
const BINARY_NAMES = ["Add", "Subtract", "Multiply", "Divide", "Max", "Min", "Power"];

function optionsOf({ kind, options }) {
  const names = OPTION_NAMES.find(([pattern]) => pattern.test(kind))?.[1] ?? {};
  return [...options.matchAll(/(-?\d+)=(\S+)/g)].map(([, id, value]) => [names[id] ?? `option ${id}`, value]);
}

function titleOf(layer) {
  const operation = layer.kind === "BinaryOp" && BINARY_NAMES[Object.fromEntries(optionsOf(layer)).operation ?? 0];
  return operation || layer.kind.replace("ConvolutionDepthWise", "DepthWise");
}
