"""The first inputs of each target: pieces of the fixtures, and files that are nearly all structure."""

import base64
import gzip
import io
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content | trim }}{% else %}"
    "{{ bos_token + m['content'][:3] * 2 ~ loop.index }}{{ m | tojson(indent=1) }}{% endif %}{% endfor %}"
    "{% set n = namespace(a=[1]) %}{% macro f(x) %}{{ x.split(' ') | join('-') }}{% endmacro %}{{ f('a b') }}"
    "{% generation %}{{ strftime_now('%d %b %Y') }}{% endgeneration %}{{ range(3) | list }}"
)


def folder(files: dict[str, object]) -> bytes:
    """The form that src/folder.rs unpacks."""

    def encode(content: object) -> bytes:
        if isinstance(content, bytes):
            return content
        return (content if isinstance(content, str) else json.dumps(content, separators=(",", ":"))).encode()

    return b"\n>>>".join(name.encode() + b"\n" + encode(content) for name, content in files.items())


def gguf_value(value: object) -> tuple[int, bytes]:
    match value:
        case bool():
            return 7, bytes([value])
        case int():
            return 4, struct.pack("<I", value)
        case float():
            return 6, struct.pack("<f", value)
        case list():
            items = [gguf_value(item) for item in value]
            return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    return 8, struct.pack("<Q", len(text := str(value).encode())) + text


def gguf_file(keys: dict[str, object], tensors: dict[str, list[int]], kind: int = 0) -> bytes:
    out = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    for key, value in keys.items():
        number, data = gguf_value(value)
        out += gguf_value(key)[1] + struct.pack("<I", number) + data
    for index, (name, shape) in enumerate(tensors.items()):
        out += gguf_value(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, 64 * index)
    return out + bytes(-len(out) % 32 + 64 * len(tensors) + 256)


def gguf() -> Iterator[bytes]:
    layers = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    tensors = {"token_embd.weight": [4, 4], "output_norm.weight": [4]}
    tensors |= {f"blk.0.{name}.weight": [4, 4] for name in layers}
    tensors |= {f"blk.0.{name}_norm.weight": [4] for name in ("attn", "ffn")}
    sizes: dict[str, object] = {"block_count": 1, "embedding_length": 4, "feed_forward_length": 4, "context_length": 8}
    sizes |= {"attention.head_count": 2, "attention.head_count_kv": 2, "rope.dimension_count": 2}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 1e4}
    for family in "llama", "qwen2", "phi2", "phi3":
        keys = {"general.architecture": family, **{f"{family}.{key}": value for key, value in sizes.items()}}
        yield folder({"m.gguf": gguf_file(keys, tensors)})
    for model, space in ("llama", "▁"), ("t5", "▁"), ("gpt2", "Ġ"):
        tokens = ["<unk>", "</s>", space, "a", "b", "ab", "<0x09>"]
        vocabulary: dict[str, object] = {
            "model": model,
            "pre": "smollm",
            "tokens": tokens,
            "token_type": [2, 3, 1, 1, 1, 1, 6],
        }
        vocabulary |= {"scores": [-1.0] * 7, "merges": ["a b"], "eos_token_id": 1, "add_bos_token": True}
        keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        yield folder({"m.gguf": gguf_file({**keys, "tokenizer.chat_template": "{{ messages[0] }}"}, {"w": [2]})})
    for kind in 1, 2, 3, 6, 7, 8, 12, 13, 14, 30:
        yield folder({"m.gguf": gguf_file({"general.alignment": 32}, {"w": [256 if 12 <= kind <= 14 else 32]}, kind)})
    split = [{"split.count": 2, "split.no": number, "split.tensors.count": 2} for number in (0, 1)]
    yield folder({f"m-0000{n + 1}-of-00002.gguf": gguf_file({**split[n]}, {f"w{n}": [2]}) for n in (0, 1)})


def pytorch() -> Iterator[bytes]:
    def text(word: str) -> bytes:
        return b"X" + struct.pack("<I", len(word)) + word.encode()

    storage = b"(" + text("storage") + b"ctorch\nFloatStorage\n" + text("0") + text("cpu") + b"K\x06NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\nq\x01(" + storage + b"K\x01K\x02K\x02\x86K\x01K\x02\x86\x89}tRq\x02"
    parameter = b"ctorch._utils\n_rebuild_parameter\nh\x02\x88}\x87R"
    ordered = b"\x8c\x0bcollections\x8c\x0bOrderedDict\x93\x94)R"
    states = [
        b"}" + text("w") + tensor + b"s",
        ordered + b"(" + text("a") + tensor + text("b") + parameter + b"u}" + text("_metadata") + b"Nsb",
        b"}(" + text("model") + b"}" + text("w") + tensor + b"s" + text("optimizer") + b"](h\x02G" + bytes(8) + b"eu",
    ]
    for state in states:
        pickles = [b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", b"M\xe9\x03", b"}", state, text("0") + b"\x85"]
        yield b"".join(b"\x80\x02" + pickle + b"." for pickle in pickles) + struct.pack("<Q", 6) + bytes(24)
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for name, content in (
                ("data.pkl", b"\x80\x02" + state + b"."),
                ("byteorder", b"little"),
                ("data/0", bytes(24)),
            ):
                archive.writestr(f"m/{name}", content)
        yield packed.getvalue()


def pack(value: object) -> bytes:
    """MessagePack, in which a tuple is an array's shape, type and bytes."""
    match value:
        case bool():
            return bytes([0xC2 + value])
        case int():
            return bytes([value])
        case bytes():
            return bytes([0xC4, len(value)]) + value
        case tuple():
            return bytes([0xC7, len(payload := pack(list(value))), 1]) + payload
        case list():
            return bytes([0x90 + len(value)]) + b"".join(map(pack, value))
        case dict():
            return bytes([0x80 + len(value)]) + b"".join(pack(key) + pack(item) for key, item in value.items())
    return bytes([0xA0 + len(text := str(value).encode())]) + text


ARRAY = ([2], "float32", bytes(8))
ZARRAY = {"chunks": [2, 2], "dtype": "<f2", "fill_value": 0, "order": "C", "shape": [3, 2], "zarr_format": 2}


def msgpack() -> Iterator[bytes]:
    chunked = {"__msgpack_chunked_array__": True, "shape": {"0": 4}, "chunks": {"0": ARRAY, "1": ARRAY}}
    yield folder({"flax_model.msgpack": pack({"a": {"b": ARRAY, "c": [([], "bfloat16", bytes(2))]}, "d": chunked})})
    metadata = {"shape": [3, 2], "chunks": [2, 2]}
    spec = {"driver": "zarr", "dtype": "float16", "kvstore": {"path": "w"}, "metadata": metadata}
    target = {"token_embedder": {"embedding": spec}, "encoder": {"encoder_norm": {"scale": ARRAY}}}
    tree = pack({"version": 3, "optimizer": {"state": {"step": 5}, "target": target}})
    for step in "", "checkpoint_5/":
        files: dict[str, object] = {"checkpoint": tree, "w/.zarray": ZARRAY, "w/0.0": bytes(8), "w/1.0": bytes(8)}
        yield folder({step + name: content for name, content in files.items()})


def orbax() -> Iterator[bytes]:
    def listing(**aggregated: bool) -> object:
        return {
            "tree_metadata": {
                key: {
                    "key_metadata": [{"key": key}],
                    "value_metadata": {"value_type": "scalar", "skip_deserialize": it},
                }
                for key, it in aggregated.items()
            }
        }

    sharding = {"dw==": json.dumps({"partition_spec": [None, ["x", "y"]]})}
    yield folder({"_METADATA": listing(w=False), "_sharding": sharding, "w/.zarray": ZARRAY, "w/0.0": bytes(8)})
    yield folder({"7/default/_METADATA": listing(a=True), "7/default/checkpoint": pack({"a": ARRAY}), "8/x": ""})
    compressed = {"w/.zarray": {**ZARRAY, "compressor": {"id": "gzip"}}, "w/0.0": gzip.compress(bytes(8), mtime=0)}
    yield folder({"checkpoint": pack({"w": "PLACEHOLDER://w", "a": ARRAY}), **compressed})
    for place, index in ("end", (0, 2, 2, 2)), ("start", (32, 2, 2**64 - 1, 2**64 - 1)):
        inner = {"chunk_shape": [1, 2], "codecs": ["bytes"], "index_codecs": ["bytes"], "index_location": place}
        header = {"zarr_format": 3, "node_type": "array", "shape": [3, 1], "data_type": "int4", "fill_value": 0}
        header["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": [2, 2]}}
        header["chunk_key_encoding"] = {"name": "default"}
        header["codecs"] = [{"name": "sharding_indexed", "configuration": inner}]
        shard = bytes(4 * (place == "end")) + struct.pack("<4Q", *index) + bytes(4 * (place == "start"))
        yield folder({"_METADATA": listing(w=False), "w/zarr.json": header, "w/c/0/0": shard})
    for array in "store-orbax-zarr3-sharded/model/mask", "store-orbax-legacy-steps/model/9/default/mask":
        files = [path for path in (FIXTURES / array).rglob("*") if path.is_file()]
        real = {f"w/{path.relative_to(FIXTURES / array)}": path.read_bytes() for path in files}
        yield folder({"_METADATA": listing(w=False), **real})


def ocdbt() -> Iterator[bytes]:
    """Bodies without their envelopes, which targets/ocdbt.rs adds. Every node is 400 bytes long."""

    def numbers(*values: int) -> bytes:
        return b"".join(bytes([value] if value < 128 else [value & 127 | 128, value >> 7]) for value in values)

    def strings(items: Sequence[bytes], marked: bool = True) -> bytes:
        count = len(items)
        return numbers(count, *[0] * (count - 1), *map(len, items), *[0] * (count * marked)) + b"".join(items)

    def manifest(root: bytes, height: int) -> bytes:
        return bytes(18) + numbers(0, 100, 100, 4, 0) + strings([root]) + numbers(1, 1, height, 0, 0, 400, 2)

    header = json.dumps(ZARRAY).encode()
    leaf = bytes(3) + strings([b"d/v"]) + strings([b"w/.zarray", b"w/0.0"], marked=False)
    leaf += numbers(len(header), 8, 0, 1, 0, 2) + header
    branch = numbers(0, 0, 1) + strings([b"d/0"]) + strings([b"w/"]) + numbers(0, 0, 400)
    data: dict[str, object] = {"d/0": leaf, "d/v": bytes(12)}
    yield folder({"manifest.ocdbt": manifest(b"d/0", 0), **data})
    yield folder({"manifest.ocdbt": manifest(b"d/1", 1), "d/1": branch, **data})
    yield folder({"manifest.ocdbt": manifest(b"", 0)[:23], "manifest.0000000000000001": manifest(b"d/0", 0), **data})
    real = (FIXTURES / "store-orbax-ocdbt-deep/model/manifest.ocdbt").read_bytes()
    yield folder({"manifest.ocdbt": real[12:-4]})


def safetensors_header(path: Path) -> dict[str, dict[str, list[int]]]:
    data = path.read_bytes()
    return dict(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]))


def ncnn() -> Iterator[bytes]:
    """Each output of the fixtures' graphs, with the layers that it needs, if those are few."""
    for path in FIXTURES / "ncnn-layers/model/layers.param", FIXTURES / "ncnn-chains/model/net.param":
        shapes = safetensors_header(path.parent.parent / "inputs.safetensors")
        needs: dict[str, dict[str, None]] = {}
        ends: dict[str, None] = {}
        for line in path.read_text().splitlines()[2:]:
            kind, _, bottoms, tops, *words = line.split()
            read, made = words[: int(bottoms)], words[int(bottoms) :][: int(tops)]
            if kind == "Input":
                shape = shapes[made[0]]["shape"][::-1]
                keys = [0, 1, 11, 2] if len(shape) == 4 else [0, 1, 2]
                line = f"Input i 0 1 {made[0]} " + " ".join(f"{k}={n}" for k, n in zip(keys, shape, strict=False))
            lines = {earlier: None for blob in read for earlier in needs[blob]} | {line: None}
            needs |= dict.fromkeys(made, lines)
            ends = {blob: None for blob in [*ends, made[0]] if blob not in read}
        for lines in (needs[blob] for blob in ends if len(needs[blob]) <= 10):
            yield folder({"net.param": f"7767517\n{len(lines)} 99\n" + "\n".join(lines)})
    words_ = [7767517, 2, 2, 16, 0, 1, 0, 0, 2, -233, 15, 1, 1, 0, 1, 0, 1, 2, 2, -23310, 1, 0, -23401 - 5, 0, -233]
    for tag, size in (0x01306B47, 4), (0x000D4B38, 4), (7, 1028):
        weights = struct.pack("<I", tag) + bytes(size)
        yield folder({"net.param": struct.pack(f"<{len(words_)}i", *words_), "net.bin": weights})


def manifests() -> Iterator[bytes]:
    model = FIXTURES / "t5-x-scanned/model"
    lines = [re.sub(" +", " ", line) for line in (model / "model-info.txt").read_text().splitlines()]
    info = "\n".join([line for line in lines if line.startswith("Variable") and "param_states" not in line])
    info += "\n" + next(line for line in lines if line.startswith("Total")) + "\n"
    gin = "\n".join(line for line in (model / "config.gin").read_text().splitlines() if line and line[0] != "#")
    small = "Variable w size 2 shape (a=2) partition spec ('model',)\nTotal number of parameters: 2\n"
    yield folder({"model-info.txt": info, "config.gin": "\n".join(re.findall(".*T5Config.*", gin))})
    yield folder({"model-info.txt@": "t5-x-scanned/model/model-info.txt", "config.gin": gin})
    values = (
        "import a.b as c\nM = {'a': (1, -2.5e3), \"b\": [None, True, r'\\n']}\ns/f.x = \\\n  %M\nf:\n  y = @s/g()\n"
    )
    yield folder({"model-info.txt": small, "config.gin": values})
    leaf = '{"tree_metadata": {"w": {"key_metadata": [{"key": "w"}], "value_metadata": {"value_type": "jax.Array"}}}}'
    for text in (
        small,
        leaf,
        '{"all_checkpoint_keys": ["model.layers.0.mlp.fc1.weight"]}',
        "7767517\n1 1\nInput i 0 1 x",
    ):
        yield folder({"pasted.txt": f"Files and versions\nraw\n{text}\nTerms"})


def families() -> Iterator[bytes]:
    """One side file of a fixture at a time, beside references to its other files."""
    for model in sorted(FIXTURES.glob("*/model")):
        files = [path for path in sorted(model.rglob("*")) if path.is_file() and path.name != "_METADATA"]
        if len(files) > 8 or sum(path.stat().st_size for path in files) > 450_000:
            continue
        for chosen in (path for path in files if path.suffix == ".json"):
            others = {f"{it.relative_to(model)}@": str(it.relative_to(FIXTURES)) for it in files if it != chosen}
            yield folder({chosen.name: json.loads(chosen.read_text()), **others})


def tokenizer() -> Iterator[bytes]:
    text = " ab Abc\t12 é日</s><extra_id_0>"
    config = {"bos_token": {"content": "</s>"}, "eos_token": "</s>", "add_bos_token": True, "legacy": False}
    config["added_tokens_decoder"] = {"1": {"content": "</s>", "special": True, "lstrip": True}}
    # A character map whose one rule turns `A` into `a`.
    units = [0] * 256
    units[0], units[64], units[2] = 1 << 10, 66 << 10 | 0x100 | 65, 1 << 31
    character_map = struct.pack("<257I", 1024, *units) + b"a\0"
    pieces = [("<unk>", 2), ("</s>", 3), ("▁", 1), ("a", 1), ("b", 1), ("ab", 1), ("<0x09>", 6), ("12", 4)]
    listed = b""
    for piece, kind in pieces:
        body = bytes([10, len(piece.encode())]) + piece.encode() + b"\x15" + struct.pack("<f", -1) + bytes([24, kind])
        listed += bytes([10, len(body)]) + body
    normalizer = b"\x1a\x89\x08\x12\x86\x08" + character_map
    yield folder({"t5": text, "spiece.model": (FIXTURES / "spiece.model").read_bytes()})
    yield folder({"t5": text, "spiece.model": listed + b"\x12\x02\x18\x01" + normalizer})
    bpe = listed + b"\x12\x02\x18\x02\x1a\x02\x20\x00"
    yield folder({"causal": text, "tokenizer.model": bpe, "tokenizer_config.json": config})
    yield folder({"causal": text, "tokenizer.model": bpe, "chat_template.jinja": TEMPLATE})
    ids = {piece: index for index, (piece, _) in enumerate(pieces)} | {"Ġ": 8}
    sides = {"added_tokens.json": {"<x>": 9}, "special_tokens_map.json": {"eos_token": "</s>"}}
    yield folder({"causal": text, "vocab.json": ids, "merges.txt": "#version: 0.2\na b\n", **sides})
    yield folder({"causal": text, "rwkv_vocab.txt": "1 ' ' 1\n2 b'\\xc3' 1\n3 \"a\\u00e9\" 3\n4 '\\t' 1\n"})

    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    replace = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
    precompiled = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(character_map).decode()}
    split = {"type": "Split", "pattern": {"Regex": "\\s+(?!\\S)|[0-9]"}, "behavior": "Isolated", "invert": False}
    merging = {"type": "BPE", "vocab": ids, "merges": [["a", "b"]], "byte_fallback": True, "unk_token": "<unk>"}
    unigram = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1] for piece, _ in pieces]}
    single = [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "</s>"}}]
    common = {
        "added_tokens": [{"id": 1, "content": "</s>", "special": True, "normalized": True}],
        "post_processor": {"type": "TemplateProcessing", "single": single, "special_tokens": {"</s>": {"ids": [1]}}},
    }
    digits = {"type": "Digits", "individual_digits": True}
    for style, model, normalizers, cutters, decoder in [
        ("t5", unigram, [precompiled, replace], [metaspace], metaspace),
        ("causal", merging, [{"type": "NFC"}], [split, digits, byte_level], byte_level),
        ("causal", merging, [{"type": "Prepend", "prepend": "▁"}, {"type": "Lowercase"}], [metaspace], metaspace),
    ]:
        stages = {"normalizer": {"type": "Sequence", "normalizers": normalizers}, "decoder": decoder}
        stages["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": cutters}
        yield folder({style: text, "tokenizer.json": {**common, **stages, "model": model}})


def records() -> Iterator[bytes]:
    table = 'Title\r\n\r\nInput;Target\r\n"a;""b""\nc";d\r\n;\r\n'
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        yield folder({"a.csv": table.encode(encoding)})
    yield folder({"a.csv": "sep=,\nprompt,answer\nx,y\n"})
    yield folder({"a.tsv": "x\ty\nz\tw\n", "2": "", "1": ""})
    yield folder({"a.jsonl": '{"prompt": "a", "target": 1}\n\n"b"\n'})
    yield folder({"a": '[{"Q": "a\\u00e9", "A": null},\n{"Q": "b"}]', "q": ""})
    yield folder({"a.txt": "one\rtwo\r"})


def wire() -> Iterator[bytes]:
    picture = {b"__ndarray__": True, b"data": bytes(3), b"dtype": "|u1", b"shape": [1, 1, 3]}
    state = {b"__ndarray__": True, b"data": bytes(8), b"dtype": "<f4", b"shape": [2]}
    yield pack({"observation": {"image": picture, "state": state}, "goal": {"wrist": picture}, "prompt": "a"})
    encoded = {"__numpy__": "AAAA", "dtype": "|u1", "shape": [1, 1, 3]}
    observation = {"image": encoded, "wrist_image": [[[1, 2, 3]]], "state": [0.5], "episode": "a", "chunk": True}
    sampling = {"max_tokens": 1, "n": 2, "temperature": 0.5, "top_p": 1, "top_k": -1, "seed": 1, "stop": ["a"]}
    parts = [{"type": "text", "text": "a"}]
    bodies: list[object] = [
        observation,
        {"encoded": json.dumps(observation)},
        {"prompt": [[1], [2]], "logprobs": 1, "echo": True, "logit_bias": {"1": 5}, **sampling},
        {"messages": [{"role": "user", "content": parts}], "stream": True, "stream_options": {"include_usage": True}},
        {"input": ["a"], "encoding_format": "base64", "dimensions": 3},
    ]
    yield from (json.dumps(body).encode() for body in bodies)


def adapters() -> Iterator[bytes]:
    """An adapter's config beside references to its factors and its base, and then its factors too."""
    for case in sorted(FIXTURES.glob("lora-*")):
        model = (case / json.loads((case / "case.json").read_text())["model"]).resolve()
        base = {f"{path.name}@": str(path.relative_to(FIXTURES)) for path in model.iterdir()}
        config = json.loads((case / "adapter/adapter_config.json").read_text())
        factors = case / "adapter/adapter_model.safetensors"
        yield folder({"adapter_config.json": config, f"{factors.name}@": str(factors.relative_to(FIXTURES)), **base})
        yield folder({"adapter_config.json": config, factors.name: factors.read_bytes(), **base})


def rlds() -> Iterator[bytes]:
    """One record of two steps, in each encoding. targets/rlds.rs frames it."""

    def field(tag: int, data: bytes) -> bytes:
        size = len(data)
        return bytes([tag << 3 | 2, size] if size < 128 else [tag << 3 | 2, size & 127 | 128, size >> 7]) + data

    def tensor(dtype: str, shape: list[int], encoding: str) -> object:
        return {"tensor": {"shape": {"dimensions": shape}, "dtype": dtype, "encoding": encoding}}

    splits = [{"name": "train", "shardLengths": ["1"], "filepathTemplate": "shard"}]
    for described, values in [
        (tensor("float32", [2], "none"), field(2, field(1, bytes(16)))),
        (tensor("int64", [1], "none"), field(3, field(1, b"\x01\x02"))),
        (tensor("float16", [2], "bytes"), field(1, field(1, bytes(4)) * 2)),
        (tensor("float64", [1], "zlib"), field(1, field(1, zlib.compress(bytes(8))) * 2)),
    ]:
        step = {"action": described, "task": {"text": {}}, "image": tensor("uint8", [1, 1, 3], "bytes")}
        features = {"steps": {"sequence": {"feature": {"featuresDict": {"features": step}}}}}
        lists = {"action": values, "task": field(1, field(1, b"go") * 2), "image": field(1, field(1, bytes(3)) * 2)}
        entries = [field(1, field(1, f"steps/{key}".encode()) + field(2, it)) for key, it in lists.items()]
        description: dict[str, object] = {"dataset_info.json": {"name": "a", "splits": splits}}
        description["features.json"] = {"featuresDict": {"features": features}}
        yield folder({**description, "record": field(1, b"".join(entries))})


def lerobot() -> Iterator[bytes]:
    import pyarrow
    import pyarrow.parquet

    def table(**columns: Sequence[object]) -> bytes:
        pyarrow.parquet.write_table(pyarrow.table(columns), out := io.BytesIO(), store_schema=False, compression="none")
        return out.getvalue()

    features = {"action": {"dtype": "float32", "shape": [2]}, "top": {"dtype": "video", "shape": [2, 2, 3]}}
    info = {"fps": 1, "features": features, "data_path": "rows", "video_path": "{video_key}.mp4"}
    rows = table(action=[[0.0, 1.0], [2.0, 3.0]], timestamp=[0.0, 1.0], episode_index=[0, 0], task_index=[0, 0])
    movie = struct.pack(">I4sI4s12xII", 36, b"moov", 28, b"mvhd", 1, 2)
    v2: dict[str, object] = {"meta/episodes.jsonl": {"episode_index": 0, "length": 2}}
    v2["meta/tasks.jsonl"] = {"task_index": 0, "task": "go"}
    places = {f"{file}/{name}": [0] for file in ("data", "videos/top") for name in ("chunk_index", "file_index")}
    places |= {"episode_index": [0], "length": [2], "videos/top/from_timestamp": [0]}
    v3: dict[str, object] = {"meta/episodes/c/f.parquet": table(**places)}
    v3["meta/tasks.parquet"] = table(task_index=[0], task=["go"])
    for version, meta in ("v2.1", v2), ("v3.0", v3):
        yield folder({"meta/info.json": {"codebase_version": version, **info}, **meta, "rows": rows, "top.mp4": movie})


SEEDS: dict[str, Callable[[], Iterator[bytes]]] = {
    seeds.__name__: seeds
    for seeds in (
        *(gguf, pytorch, msgpack, orbax, ocdbt, ncnn, manifests, families, adapters),
        *(tokenizer, records, rlds, lerobot, wire),
    )
}
