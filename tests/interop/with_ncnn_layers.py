"""Single layers with random weights give what they give in ncnn.

As a script, it writes them as one graph into a fixture's folder: with_ncnn_layers.py ../fixtures/ncnn-rare-layers
"""

import json
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ncnn
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from support import FLOAT, Arrays, Case, read, relume


class Layer(NamedTuple):
    """`bottoms` are shapes, or the values themselves.

    In `weights`, T12 is a tagged array of 12 floats, I12 one of bytes, R12 a raw one, and S12 one of scales.
    """

    line: str
    bottoms: Sequence[tuple[int, ...] | NDArray[Any]]
    weights: str = ""
    tops: int = 1


def floats(*values: float) -> NDArray[Any]:
    return np.array(values, np.float32)


def priors(count: int) -> NDArray[Any]:
    corners = np.random.default_rng(0).random((count, 2), np.float32) * 0.7
    return np.stack([np.hstack([corners, corners + 0.3]).ravel(), np.tile(floats(0.1, 0.1, 0.2, 0.2), count)])


IMAGE, VOLUME, REGION = (4, 6, 7), (2, 4, 5, 4), floats(1.2, 0.7, 10.4, 8.9)
CONFIDENCES = np.random.default_rng(0).dirichlet(np.ones(3), 20).astype(np.float32)
ANCHORS = "-23304=8,10.0,14.0,23.0,27.0,37.0,58.0,81.0,82.0"
ATTENTION = "T64 R8 " * 4
INT8_ATTENTION = "I64 R8 " * 4 + "S8 S8 S8 S1"

LAYERS = [
    Layer("PriorBox -23300=1,30.0 -23301=1,60.0 -23302=2,2.0,3.0 9=-233 10=-233 13=0.5", [(1, 2, 3), (1, 10, 12)]),
    Layer("PriorBox -23300=2,3.0,5.0 -23302=1,2.0 7=0 8=1 9=20 10=22 13=0.5 14=1 15=1", [(1, 2, 3), (1, 2, 2)]),
    Layer("PriorBox -23300=2,0.2,0.3 -23302=3,1.0,2.0,0.5 9=-233 10=-233 13=0.5", [(1, 2, 3)]),
    Layer("DetectionOutput 0=3 1=0.45 2=10 3=12 4=0.25", [(80,), CONFIDENCES.ravel(), priors(20)]),
    Layer(
        "DetectionOutput 0=-233 1=0.45 2=10 3=12 4=0.25", [(80,), CONFIDENCES.T.copy(), priors(20)[0].reshape(20, 4)]
    ),
    Layer(f"YoloDetectionOutput 0=2 1=4 2=0.3 3=0.45 {ANCHORS.replace('.0', '.0e-1')}", [(28, 3, 2)]),
    Layer(
        f"Yolov3DetectionOutput 0=2 1=2 2=0.3 {ANCHORS} -23305=4,2.0,3.0,0.0,1.0 -23306=2,32.0,16.0",
        [(14, 2, 2), (14, 4, 4)],
    ),
    Layer("Proposal 0=16 1=16 2=50 3=8 4=0.7 5=16", [(18, 3, 4), (36, 3, 4), floats(48, 64, 1)], tops=2),
    Layer("ROIPooling 0=2 1=3 2=0.5", [IMAGE, REGION]),
    Layer("PSROIPooling 0=2 1=2 2=0.5 3=2", [(8, 6, 7), REGION]),
    Layer("ROIAlign 0=2 1=3 2=0.5", [IMAGE, REGION]),
    Layer("ROIAlign 0=3 1=2 2=0.7 3=2 4=1 5=1", [IMAGE, REGION]),
    Layer("LRN 0=0 1=3 2=0.5 3=0.75", [IMAGE]),
    Layer("LRN 0=1 1=3 2=0.5 3=0.6 4=2.0", [IMAGE]),
    Layer("MVN 0=1", [IMAGE]),
    Layer("MVN 0=1 1=1", [IMAGE]),
    Layer("Bias 0=4", [IMAGE], "R4"),
    Layer("StatisticsPooling 0=1", [IMAGE]),
    *(Layer(line, [(3, 5)]) for line in ["BNLL", "SELU", "CELU 0=0.7", "Threshold 0=0.2", "Shrink 0=0.1 1=0.4"]),
    *(Layer(f"BinaryOp 0={number}", [(3, 5), (3, 5)]) for number in [12, 13, 17, 18]),
    Layer("Flip -23300=2,0,-1", [IMAGE]),
    Layer("Flip -23300=2,1,2", [VOLUME]),
    Layer("CumulativeSum 0=1", [IMAGE]),
    Layer("Diag 0=1", [(4,)]),
    Layer("Diag 0=-1", [(4, 5)]),
    Layer("CopyTo 0=1 1=2 2=1", [IMAGE, (2, 3, 4)]),
    Layer("CopyTo -23309=1,-3 -23311=1,1", [IMAGE, (4, 2, 7)]),
    *(
        Layer(f"Einsum -23300={len(equation)},{','.join(map(str, equation.encode()))}", shapes)
        for equation, shapes in {
            "ik,kj->ij": [(3, 4), (4, 5)],
            "ijl,ikl->ijk": [(2, 3, 4), (2, 5, 4)],
            "ik,kl,jl->ij": [(2, 3), (3, 4), (5, 4)],
            "ji->ij": [(3, 4)],
            "ii": [(3, 3)],
        }.items()
    ),
    Layer("Unfold 1=3 11=2 2=2 3=2 4=1", [IMAGE]),
    Layer("Fold 1=3 11=2 3=2 4=1 20=7 21=6", [(12, 16)]),
    *(
        Layer(f"GridSample 0={kind} 1={outside} 2={(kind + outside) % 2}", [IMAGE, (3, 4, 2)])
        for kind in (1, 2, 3)
        for outside in (1, 2, 3)
    ),
    Layer("GridSample 3=1", [VOLUME, (3, 2, 3, 2)]),
    Layer("DeformableConv2D 0=3 1=2 3=2 4=1 5=1 6=48 9=1", [IMAGE, (8, 4, 4), (4, 4, 4)], "T48 R3"),
    Layer("Convolution3D 0=3 1=2 21=3 3=2 4=1 5=1 6=72", [VOLUME], "T72 R3"),
    Layer("ConvolutionDepthWise3D 0=4 1=2 4=-233 6=32 7=2", [VOLUME], "T32"),
    Layer("Deconvolution3D 0=1 1=3 3=2 4=1 5=1 6=54 18=1", [(2, 2, 3, 2)], "T54 R1"),
    Layer("DeconvolutionDepthWise3D 0=2 1=2 6=16 7=2", [VOLUME], "T16"),
    Layer("Pooling3D 0=0 1=2 2=2 3=1", [VOLUME]),
    Layer("Pooling3D 0=1 1=3 2=2 3=1 5=1", [VOLUME]),
    Layer("Pooling3D 0=1 4=1", [VOLUME]),
    Layer("Pooling3D 0=1 7=1 8=3", [VOLUME]),
    Layer("Convolution 3=2 4=1 5=1 19=1", [IMAGE, (3, 4, 3, 2), (3,)]),
    Layer("ConvolutionDepthWise 7=4 19=1", [IMAGE, (4, 1, 3, 3)]),
    Layer("Convolution1D 4=1 19=1", [(4, 9), (3, 4, 3)]),
    Layer("Deconvolution 3=2 4=1 5=1 28=1", [(4, 3, 3), (4, 2, 3, 3), (2,)]),
    Layer("DeconvolutionDepthWise1D 3=2 7=2 28=1", [(4, 5), (4, 3, 2)]),
    Layer("Spectrogram 0=8 1=0 2=3 3=6 4=1", [(20,)]),
    Layer("Spectrogram 0=8 1=1 2=2 4=2 5=0 7=2 8=0", [(20,)]),
    Layer("Spectrogram 0=8 1=2 6=1 7=1", [(20,)]),
    Layer("InverseSpectrogram 0=8 1=1 2=2 4=1", [(5, 6, 2)]),
    Layer("InverseSpectrogram 0=8 1=0 2=3 4=2 5=0 7=1", [(8, 4, 2)]),
    Layer('Interp 0=1 9="*(0w,2),max(sqrt(0h),3)"', [IMAGE]),
    Layer("Convolution 0=5 1=3 3=2 4=1 5=1 6=180 8=1 9=1", [IMAGE], "I180 R5 S5 S1"),
    Layer("Convolution 0=5 1=2 2=2 6=80 8=1", [IMAGE], "T80 S5 S1"),
    Layer("ConvolutionDepthWise 0=4 1=3 4=1 5=1 6=36 7=4 8=1", [IMAGE], "I36 R4 S4 S1"),
    Layer("ConvolutionDepthWise 0=6 1=2 6=48 7=2 8=2", [IMAGE], "I48 S1 S1"),
    Layer("InnerProduct 0=3 1=1 2=21 8=1", [(4, 7)], "I21 R3 S3 S1"),
    Layer("Embed 0=4 1=5 2=1 3=20 18=2", [np.array([4, 0, 2], np.int32)], "I20 R4 S1"),
    Layer("Gemm 3=1 5=1 6=1 8=5 9=8 10=4 18=2", [(3, 8)], "I40 T5 S1"),
    Layer("Gemm 4=1 7=3 9=8 18=2", [(8, 5)], "I24 S3"),
    Layer("Gemm 18=2", [(3, 8), (8, 5)]),
    Layer("RNN 0=4 1=24 8=2", [(3, 6)], "I24 T4 I16 S4 S4"),
    Layer("GRU 0=4 1=144 2=2 8=2", [(3, 6)], "I144 T32 I96 S24 S24"),
    Layer("LSTM 0=4 1=96 8=2", [(3, 6)], "I96 T16 I64 S16 S16"),
    Layer("MultiHeadAttention 0=8 1=2 2=64 18=2", [(3, 8)], INT8_ATTENTION),
    Layer("SDPA 18=2", [(2, 3, 8), (2, 4, 8), (2, 4, 8)]),
]
CACHING = [
    Layer("MultiHeadAttention 0=8 1=2 2=64 7=1", [(2, 8), (1,), (1,)], ATTENTION, tops=3),
    Layer("SDPA 7=1", [(4, 2, 8), (2, 2, 8), (2, 2, 8), (1,), (1,)], tops=3),
]


def array(code: str, random: np.random.Generator) -> bytes:
    kind, count = code[0], int(code[1:])
    if kind == "I":
        return bytes.fromhex("384b0d00") + random.integers(-127, 128, count, np.int8).tobytes() + bytes(-count % 4)
    values = random.uniform(60, 120, count) if kind == "S" else random.normal(0, 0.4, count)
    return bytes(4 * (kind == "T")) + values.astype(np.float32).tobytes()


def write(layers: Sequence[Layer], graph: Path) -> tuple[Arrays, list[str]]:
    """Writes the layers side by side, and returns their inputs and the names of their outputs."""
    lines, weights, inputs, outputs = [], b"", {}, []
    for index, layer in enumerate(layers):
        random = np.random.default_rng(zlib.crc32(layer.line.encode()))
        kind, _, parameters = layer.line.partition(" ")
        bottoms = [f"in{index}_{place}" for place in range(len(layer.bottoms))]
        tops = [f"{kind}{index}_{place}" for place in range(layer.tops)]
        for name, given in zip(bottoms, layer.bottoms, strict=True):
            inputs[name] = random.uniform(-1.2, 1.2, given).astype(np.float32) if isinstance(given, tuple) else given
            lines.append(f"Input {name} 0 1 {name}")
        lines.append(f"{kind} layer{index} {len(bottoms)} {len(tops)} {' '.join(bottoms + tops)} {parameters}")
        weights += b"".join(array(code, random) for code in layer.weights.split())
        outputs += tops
    graph.write_text("\n".join(["7767517", f"{len(lines)} {len(inputs) + len(outputs)}", *lines, ""]))
    graph.with_suffix(".bin").write_bytes(weights)
    return inputs, outputs


def load(graph: Path) -> ncnn.Net:
    net = ncnn.Net()
    for option in ["fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "packing_layout"]:
        setattr(net.opt, f"use_{option}", False)
    assert net.load_param(str(graph)) == 0
    assert net.load_model(str(graph.with_suffix(".bin"))) == 0
    return net


def extract(graph: Path, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
    net = load(graph)
    with net.create_extractor() as extractor:
        for name, values in inputs.items():
            extractor.input(name, ncnn.Mat(values).clone())
        return {name: np.array(extractor.extract(name)[1]) for name in outputs}


def portable(inputs: Arrays) -> Arrays:
    return {name: own.astype(np.int64) if own.dtype == np.int32 else own for name, own in inputs.items()}


class Layers(Case):
    def test_each_layer(self) -> None:
        for layer in LAYERS:
            with self.subTest(layer.line):
                graph, given, made = self.scratch("net.param"), self.scratch(), self.scratch()
                inputs, outputs = write([layer], graph)
                save_file(portable(inputs), given)
                relume("forward", graph, "--inputs", given, "--outputs", made)
                got = read(made)
                for name, wanted in extract(graph, inputs, outputs).items():
                    self.assert_close(got[name], wanted, FLOAT)

    def test_attention_goes_on_from_its_cache(self) -> None:
        """The layout of ncnn's caches is private, so each side is given its own."""
        for layer in CACHING:
            with self.subTest(layer.line):
                graph = self.scratch("net.param")
                inputs, (result, *new_caches) = write([layer], graph)
                caches = list(inputs)[-2:]
                inputs = {name: values for name, values in inputs.items() if name not in caches}
                net, ours, theirs = load(graph), dict[str, NDArray[Any]](), dict.fromkeys(caches, ncnn.Mat())
                for scale in np.float32([1, -0.7, 0.4]):
                    step, given, made = (
                        {name: own * scale for name, own in inputs.items()},
                        self.scratch(),
                        self.scratch(),
                    )
                    save_file(step | ours, given)
                    relume("forward", graph, "--inputs", given, "--outputs", made)
                    ours = {name: read(made)[new] for name, new in zip(caches, new_caches, strict=True)}
                    with net.create_extractor() as extractor:
                        for name, values in (
                            {name: ncnn.Mat(own).clone() for name, own in step.items()} | theirs
                        ).items():
                            extractor.input(name, values)
                        self.assert_close(read(made)[result], np.array(extractor.extract(result)[1]), FLOAT)
                        theirs = {
                            name: extractor.extract(new, 1)[1] for name, new in zip(caches, new_caches, strict=True)
                        }


def write_fixture(folder: Path) -> None:
    graph = folder / "model" / "net.param"
    graph.parent.mkdir(parents=True, exist_ok=True)
    inputs, outputs = write(LAYERS, graph)
    save_file(portable(inputs), folder / "inputs.safetensors")
    save_file(extract(graph, inputs, outputs), folder / "expected.safetensors")
    case = {
        "about": "Detection heads, volumes, sampling, spectra and quantised layers, side by side",
        "made_by": f"tests/interop/with_ncnn_layers.py, random weights; expected: ncnn {ncnn.__version__}",
        "model": "model/net.param",
        "args": [],
        "tolerance": FLOAT,
    }
    (folder / "case.json").write_text(json.dumps(case, indent=1) + "\n")


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
