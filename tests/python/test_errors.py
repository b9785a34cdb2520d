"""Bad input gets one exception of the right class, which names the Python keyword."""

import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

import relume
from cases import load_t5, path_of, trainable

# Each is given a T5.
FAULTS: list[tuple[Callable[[Any], object], type[Exception], str]] = [
    (lambda _: relume.open("/no/such--folder"), relume.FileError, "/no/such--folder: there is no such file"),
    (lambda _: relume.open("nobody/nothing"), relume.HubError, "nobody/nothing"),
    (lambda _: relume.open(path_of("t5-train-v11"), revision="main"), relume.InputError, "revision= is for hub"),
    (lambda _: relume.load(path_of("t5-mt5"), threads=0), relume.InputError, "threads must be from 1"),
    (lambda _: relume.load(path_of("t5-mt5"), device="tpu"), relume.InputError, "no device"),
    (lambda _: relume.load(path_of("t5-mt5"), exact=True, bf16=True), relume.InputError, "and bf16= rounds them"),
    (lambda _: relume.load(trainable(), step=7), TypeError, "no option step"),
    (lambda _: relume.load(path_of("ncnn-chains")).generate("a"), relume.InputError, "use forward"),
    (lambda _: relume.diff("a", "b", tolerance=float("nan")), relume.InputError, "tolerance"),
    (lambda t5: t5.generate(""), relume.InputError, "the prompt is empty"),
    (lambda t5: t5.generate(["the", "in", ""]), relume.InputError, "item 2: the prompt is empty"),
    (lambda t5: t5.generate("ja " * 9000), relume.ContextFullError, 'overrides={"context": N}'),
    (lambda t5: t5.generate([5, -1]), relume.InputError, "a token id is out of range"),
    (lambda t5: t5.generate([5, 10**6]), relume.InputError, "outside the model's vocabulary"),
    (lambda t5: t5.generate([1.5]), TypeError, "a token id"),
    (lambda t5: t5.generate(b"the"), TypeError, "not bytes"),
    (lambda t5: t5.generate(None), TypeError, "not NoneType"),
    (lambda t5: t5.generate([{"role": "user"}]), relume.InputError, "a message is"),
    (lambda t5: t5.generate(["ja", [{"role": "user", "content": "ja"}]]), relume.InputError, "either all"),
    (lambda t5: t5.generate("ja", max_new_tokens=3), TypeError, "no option max_new_tokens here; there are max_tokens"),
    (lambda t5: t5.generate("ja", max_tokens=0), relume.InputError, "max_tokens= must be at least 1"),
    (lambda t5: t5.generate("ja", max_tokens=-1), relume.InputError, "max_tokens is out of range"),
    (lambda t5: t5.generate("ja", top_p="high"), TypeError, "top_p: "),
    (lambda t5: t5.generate("ja", batch=0), relume.InputError, "batch is out of range"),
    (lambda t5: t5.stream(["ja", "on"]), relume.InputError, "one prompt"),
    (lambda t5: t5.stream([10**6]), relume.InputError, "the prompt has the id"),
    (lambda t5: t5.embed([[5, 1], []]), relume.InputError, "item 1: the prompt is empty"),
    (lambda t5: t5.decode([5, 10**6]), relume.InputError, "what is to be decoded has the id"),
    (lambda t5: t5.chat(), relume.InputError, "use Model.generate"),
    (lambda t5: t5.score([5, 6, 1]), relume.InputError, "need a target"),
    (lambda t5: t5.score([{"role": "user", "content": "ja"}], "on"), relume.InputError, "score takes texts or ids"),
    (lambda t5: t5.score("ja"), relume.InputError, "target="),
    (lambda t5: t5.score(["ja", "on"], ["a", "b", "c"]), relume.InputError, "3 targets for 2 texts"),
    (lambda t5: t5.embed("ja", pooling="max"), relume.InputError, "pooling"),
    (lambda t5: t5.forward({"input_ids": [[5, 1]]}), relume.InputError, "one axis"),
    (lambda t5: t5.forward({"input_ids": "text"}), relume.InputError, "input_ids holds"),
    (lambda t5: t5.forward({"input_ids": [1]}, dataset="arm"), relume.InputError, "robot policies"),
    (lambda t5: t5.episode("wave"), relume.InputError, "not a robot policy"),
    (pickle.dumps, TypeError, "send its path"),
]


@pytest.mark.parametrize(("call", "kind", "words"), FAULTS, ids=[words for _, _, words in FAULTS])
def test_a_fault_is_named(
    call: Callable[[Any], object], kind: type[Exception], words: str, capfd: pytest.CaptureFixture[str]
) -> None:
    with pytest.raises(kind, match=re.escape(words)) as caught:
        call(load_t5())
    assert repr(pickle.loads(pickle.dumps(caught.value))) == repr(caught.value)
    assert capfd.readouterr().err == ""


def test_a_damaged_file_is_an_os_error(tmp_path: Path) -> None:
    path = tmp_path / "cut.safetensors"
    path.write_bytes((path_of("llama-3-tied") / "model.safetensors").read_bytes()[:3000])
    with pytest.raises(OSError, match="cut.safetensors") as caught:
        relume.load(path)
    assert isinstance(caught.value, relume.Error)


OPTIONS: list[tuple[Any, Callable[..., object]]] = [
    (relume.OpenOptions, lambda **options: relume.open(path_of("t5-mt5"), **options)),
    (relume.LoadOptions, lambda **options: relume.load(trainable(), **options)),
    (relume.GenerateOptions, lambda **options: load_t5().generate("ja", **options)),
    (relume.EpisodeOptions, lambda **options: relume.load(path_of("octo-mean-of-obs")).episode(**options)),
    (relume.ConvertOptions, lambda **options: relume.convert(trainable(), "out", **options)),
    (relume.TrainOptions, lambda **options: relume.train(trainable(), "data", "out", **options)),
]


@pytest.mark.parametrize(("declared", "call"), OPTIONS, ids=[kind.__name__ for kind, _ in OPTIONS])
def test_the_declared_options_are_those_that_are_taken(declared: type, call: Callable[..., object]) -> None:
    with pytest.raises(TypeError) as caught:
        call(unheard_of=1)
    assert set(str(caught.value).split("there are ")[1].split(", ")) == set(declared.__annotations__)
