"""Opening, reading, converting and comparing."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

import relume
from cases import FIXTURES, ROOT, having, path_of, read_json


@pytest.mark.parametrize("case", having("weights.json"))
def test_every_tensor_is_what_its_framework_holds(case: str) -> None:
    checkpoint, expected = relume.open(path_of(case)), read_json(case, "weights.json")
    assert set(checkpoint) == set(expected)
    for name, array in checkpoint.items():
        assert list(array.shape) == expected[name]["shape"]
        values = np.abs(array) if np.iscomplexobj(array) else array.astype(np.float64)
        ramp = values.ravel() @ (np.arange(array.size) % 7 + 1)
        assert ramp == pytest.approx(expected[name]["ramp"], rel=2e-4, abs=2e-4), name


def test_it_is_a_mapping_of_arrays_that_the_caller_owns() -> None:
    checkpoint, name = relume.open(path_of("llama-3-tied")), "model.norm.weight"
    assert isinstance(checkpoint, Mapping)
    assert name in checkpoint and "absent" not in checkpoint and checkpoint.get("absent") is None
    with pytest.raises(KeyError):
        checkpoint["absent"]
    array = checkpoint[name]
    assert array.dtype == np.float16
    array[:] = 0
    assert checkpoint[name].any()


def test_types_that_numpy_lacks_are_widened_exactly_and_can_be_had_raw() -> None:
    checkpoint = relume.open(path_of("t5-hf-umt5-bf16"))
    name = next(name for name, info in checkpoint.tensors.items() if info.dtype == "bf16")
    widened = (checkpoint.raw(name).view("<u2").astype(np.uint32) << 16).view(np.float32)
    np.testing.assert_array_equal(checkpoint[name].ravel(), widened, strict=True)

    checkpoint = relume.open(path_of("llama-gguf-q8-0"))
    name = next(name for name, info in checkpoint.tensors.items() if info.dtype == "Q8_0")
    blocks = checkpoint.raw(name).view([("scale", "<f2"), ("codes", "i1", 32)])
    values = blocks["scale"].astype(np.float32)[:, None] * blocks["codes"]
    np.testing.assert_array_equal(checkpoint[name].ravel(), values.ravel(), strict=True)
    assert checkpoint[name].shape == checkpoint.tensors[name].shape


def test_optimizer_state_is_listed_as_such() -> None:
    checkpoint = relume.open(path_of("t5-train-v11"))
    assert checkpoint["state/step"] == checkpoint.report.step == 7
    assert sum(not info.is_state for info in checkpoint.tensors.values()) == checkpoint.report.tensors < len(checkpoint)


def test_a_manifest_has_names_and_says_that_it_has_no_data(tmp_path: Path) -> None:
    manifest = relume.open(shutil.copy(path_of("t5-train-v11") / "model-info.txt", tmp_path))
    name = "target/token_embedder/embedding"
    assert manifest.tensors[name].shape == relume.open(path_of("t5-train-v11"))[name].shape
    assert not manifest.report.runnable
    with pytest.raises(relume.FileError, match="model-info.txt"):
        manifest[name]
    with pytest.raises(relume.FileError):
        relume.load(manifest)


def test_the_report_is_that_of_the_command() -> None:
    path = path_of("octo-15-wrist-goal-padded")
    printed = subprocess.check_output([sys.executable, "-m", "relume", "inspect", path, "--json"])
    assert dataclasses.asdict(relume.open(path).report) == json.loads(printed.replace(b"--tokenizer", b"tokenizer="))


@pytest.mark.parametrize("case", having("case.json"))
def test_a_pickle_opens_the_same_from_another_folder(case: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(FIXTURES)
    checkpoint = relume.open(path_of(case).relative_to(FIXTURES))
    pickled = pickle.dumps(checkpoint)
    monkeypatch.chdir(ROOT)
    again = pickle.loads(pickled)
    assert (again.tensors, again.report.step) == (checkpoint.tensors, checkpoint.report.step)


def test_a_conversion_is_the_same_model_and_replaces_nothing(tmp_path: Path) -> None:
    source, out = path_of("t5-train-v11"), tmp_path / "hf"
    relume.convert(source, out, to="hf")
    assert relume.open(out).report.format == "safetensors"
    assert relume.diff(source, out).equal
    with pytest.raises(relume.FileError, match="force="):
        relume.convert(source, out, dtype="bf16")
    relume.convert(relume.open(source), out, dtype="bf16", force=True)
    assert relume.diff(source, out).tensors and not relume.diff(source, out).equal
    assert relume.diff(source, out, tolerance=0.01).equal


def test_a_raw_export_takes_only_its_own_options(tmp_path: Path) -> None:
    source, out = relume.open(path_of("t5-train-v11")), tmp_path / "raw.safetensors"
    with pytest.raises(TypeError, match="no option quantize"):
        relume.convert(source, out, raw=True, quantize="q8")
    relume.convert(source, out, raw=True, params_only=True)
    assert len(relume.open(out)) == source.report.tensors


@pytest.mark.parametrize("name", ["tree", "arrays.safetensors"])
def test_a_mapping_of_arrays_is_saved_and_opens_again(name: str, tmp_path: Path) -> None:
    arrays = {"params/dense/kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T, "params/count": np.int32([7])}
    relume.save(arrays, tmp_path / name, to="orbax" if name == "tree" else None)
    saved = relume.open(tmp_path / name)
    assert set(saved) == set(arrays)
    for key, array in arrays.items():
        np.testing.assert_array_equal(saved[key], array, strict=True)


def test_init_follows_its_seed(tmp_path: Path) -> None:
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        relume.init(path_of("llama-3-tied") / "config.json", tmp_path / name, seed=seed)
    assert relume.diff(tmp_path / "a", tmp_path / "b").equal
    assert not relume.diff(tmp_path / "a", tmp_path / "c").equal
