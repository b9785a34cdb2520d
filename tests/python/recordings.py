"""Made-up demonstrations, written as RLDS and as LeRobot datasets."""

import json
import struct
import subprocess
import zlib
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray

Episode = dict[str, Any]
FPS, HEIGHT, WIDTH = 10, 32, 48
CAMERA = "observation.images.front"
SHARD = "arm/1.0.0/arm-train.tfrecord-00000-of-00001"


def episodes(numbers: int = 3, lengths: tuple[int, ...] = (5, 7, 4)) -> list[Episode]:
    """Each picture is one colour, which survives a video codec and tells the frames apart."""
    random = np.random.default_rng(0)
    return [
        {
            "action": random.normal(size=(length, numbers)).astype(np.float32),
            "state": random.normal(size=(length, numbers)).astype(np.float32),
            "image": np.tile(random.integers(40, 216, (length, 1, 1, 3), np.uint8), (1, HEIGHT, WIDTH, 1)),
            "task": ["on the", "ja in"][number % 2],
        }
        for number, length in enumerate(lengths)
    ]


def png(picture: NDArray[np.uint8]) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", picture.shape[1], picture.shape[0], 8, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in picture))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def _varint(number: int) -> bytes:
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(tag: int, data: bytes) -> bytes:
    return bytes([tag << 3 | 2]) + _varint(len(data)) + data


def _checksum(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _record(number: int, episode: Episode) -> bytes:
    def texts(values: list[bytes]) -> bytes:
        return _field(1, b"".join(_field(1, value) for value in values))

    lists = {
        "steps/action": _field(2, _field(1, episode["action"].tobytes())),
        "steps/observation/state": texts([zlib.compress(step.astype("<f8").tobytes()) for step in episode["state"]]),
        "steps/observation/image": texts([png(picture) for picture in episode["image"]]),
        "steps/language_instruction": texts([episode["task"].encode()] * len(episode["image"])),
        "episode_metadata/offset": _field(3, _field(1, _varint(-number))),
    }
    data = _field(1, b"".join(_field(1, _field(1, key.encode()) + _field(2, it)) for key, it in lists.items()))
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def write_rlds(root: Path, recorded: list[Episode]) -> Path:
    def group(**features: object) -> object:
        return {"featuresDict": {"features": features}}

    def array(dtype: str, *shape: int, encoding: str = "none") -> object:
        return {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}

    numbers = recorded[0]["action"].shape[1]
    state = {"tensor": array("float64", numbers, encoding="zlib")}
    seen = group(state=state, image={"image": array("uint8", HEIGHT, WIDTH, 3)})
    step = group(action={"tensor": array("float32", numbers)}, observation=seen, language_instruction={"text": {}})
    metadata = group(offset={"tensor": array("int32")})
    splits = [{"name": "train", "shardLengths": [str(len(recorded))]}]

    folder = (root / SHARD).parent
    folder.mkdir(parents=True)
    (folder / "dataset_info.json").write_text(json.dumps({"name": "arm", "version": "1.0.0", "splits": splits}))
    features = group(steps={"sequence": {"feature": step, "length": "-1"}}, episode_metadata=metadata)
    (folder / "features.json").write_text(json.dumps(features))
    (root / SHARD).write_bytes(b"".join(_record(*numbered) for numbered in enumerate(recorded)))
    return root


def _write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        # Episodes start and end within row groups.
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=3)


def write_video(path: Path, pictures: NDArray[np.uint8], codec: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    source = f"-y -v error -f rawvideo -pix_fmt rgb24 -s {WIDTH}x{HEIGHT} -r {FPS} -i -"
    speed = "-cpu-used 8" if codec == "libaom-av1" else "-preset veryfast"
    flags = f"{source} -c:v {codec} {speed} -crf 4 -g 4 -pix_fmt yuv420p".split()
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), *flags, path], input=pictures.tobytes(), check=True)


def write_lerobot(root: Path, recorded: list[Episode], version: str, codec: str | None = None) -> Path:
    """In v3.0 the first two episodes share their files. Without a codec, the pictures are in the rows."""
    is_v3, tasks = version == "v3.0", list(dict.fromkeys(episode["task"] for episode in recorded))
    name = "file-{file_index:03d}" if is_v3 else "episode_{episode_index:06d}"
    data_path, video_path = f"data/{name}.parquet", f"videos/{{video_key}}/{name}.mp4"
    files: dict[int, list[dict[str, Any]]] = {}
    pictures: dict[int, list[NDArray[np.uint8]]] = {}
    listed = []
    for number, episode in enumerate(recorded):
        file = number // 2 if is_v3 else number
        rows = files.setdefault(file, [])
        place = {"data/chunk_index": 0, "data/file_index": file, f"videos/{CAMERA}/chunk_index": 0}
        place |= {f"videos/{CAMERA}/file_index": file}
        start = {f"videos/{CAMERA}/from_timestamp": len(rows) / FPS}
        listed.append({"episode_index": number, "length": len(episode["image"]), **place, **start})
        pictures.setdefault(file, []).extend(episode["image"])
        for step, picture in enumerate(episode["image"]):
            row = {"action": episode["action"][step], "observation.state": episode["state"][step]}
            row |= {"timestamp": step / FPS, "episode_index": number, "task_index": tasks.index(episode["task"])}
            rows.append(row if codec else {**row, CAMERA: {"bytes": png(picture), "path": "frame.png"}})
    for file, rows in files.items():
        fields = {"file_index": file, "episode_index": file, "video_key": CAMERA}
        _write_table(root / data_path.format(**fields), rows)
        if codec:
            write_video(root / video_path.format(**fields), np.stack(pictures[file]), codec)

    _write_table(root / ("meta/episodes/chunk-000/file-000.parquet" if is_v3 else "meta/episodes.jsonl"), listed)
    texts = [{"task_index": at, "__index_level_0__" if is_v3 else "task": task} for at, task in enumerate(tasks)]
    _write_table(root / ("meta/tasks.parquet" if is_v3 else "meta/tasks.jsonl"), texts)
    numbers = recorded[0]["action"].shape[1]
    joints = {"dtype": "float32", "shape": [numbers], "names": [f"joint_{at}" for at in range(numbers)]}
    camera = {"dtype": "video" if codec else "image", "shape": [HEIGHT, WIDTH, 3]}
    info = {"codebase_version": version, "fps": FPS, "data_path": data_path, "video_path": video_path}
    features = {"action": joints, "observation.state": joints, CAMERA: camera}
    (root / "meta/info.json").write_text(json.dumps({**info, "features": features}))
    return root
