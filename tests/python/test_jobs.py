"""Files of rows, Parquet as pandas and Arrow write it, and metrics against the tools that define them."""

import datetime
import decimal
import json
import random
from pathlib import Path

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

import relume
from cases import TOKENIZER, load_chatting, load_t5, path_of, sentence, write_pairs

# What the tokenizers of BLEU and ROUGE treat specially, among plain words.
PIECES = [
    *"the The cat sat on mat a it's 3.14 1,000 5-6 e-mail U.S. (yes) no! &amp; &quot; <skipped> ... , . -".split(),  # noqa: SIM905
    *"Straße İstanbul naïve 你好 ٣ K".split(),  # noqa: SIM905
    *["\n", "-\n", "\t", "\u00a0", "\x1f", "\x85", ""],
]


@pytest.mark.parametrize("rows", [1, 2, 30])
def test_metrics_are_those_of_sacrebleu_and_rouge_score(rows: int) -> None:
    draw, scorer = random.Random(rows), RougeScorer(["rouge1", "rouge2", "rougeL"])
    for _ in range(300 // rows):
        words = [
            [draw.choice(PIECES) + draw.choice("  _").strip("_") for _ in range(draw.randrange(14))]
            for _ in range(rows)
        ]
        kept = draw.random()
        targets = ["".join(row) for row in words]
        answers = ["".join(it if draw.random() < kept else draw.choice(PIECES) + " " for it in row) for row in words]
        found = relume.text_metrics(answers, targets)
        assert found.bleu == pytest.approx(sacrebleu.corpus_bleu(answers, [targets]).score, abs=1e-9)
        assert found.chrf == pytest.approx(sacrebleu.corpus_chrf(answers, [targets]).score, abs=1e-9)
        each = [scorer.score(target, answer) for answer, target in zip(answers, targets, strict=True)]
        expected = [100 * np.mean([row[name].fmeasure for row in each]) for name in ("rouge1", "rouge2", "rougeL")]
        assert [found.rouge_1, found.rouge_2, found.rouge_l] == pytest.approx(expected, abs=1e-9)


def test_parquet_keeps_its_columns_and_their_types(tmp_path: Path) -> None:
    model, texts = load_t5(), [sentence(number) for number in range(1, 6)]
    columns = {
        "small": pyarrow.array([1, None, 3, 4, 5], pyarrow.int8()),
        "text": [*texts[:4], None],
        "ratio": pyarrow.array([0.1] * 5, pyarrow.float32()),
        "price": [decimal.Decimal("1.50")] * 5,
        "day": [datetime.date(2024, 2, 29)] * 5,
        "at": [datetime.datetime(2024, 2, 29, 12, 30, 1, 250, datetime.timezone.utc)] * 5,
        "tags": [["a", "b"], [], None, ["c"], []],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), source := tmp_path / "in.parquet", row_group_size=2)
    summary = relume.Job(source, tmp_path / "out.parquet", bad_rows="skip").embed(model)
    assert (summary.rows, summary.skipped, summary.columns) == (5, [5], ["embedding", "error"])
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert written.select(list(columns)).equals(pyarrow.parquet.read_table(source))
    *vectors, last = written["embedding"].to_pylist()
    np.testing.assert_array_equal(np.array(vectors, np.float32), model.embed(texts[:4]))
    assert last is None

    relume.Job(source, tmp_path / "out.jsonl", template="{text} {small}", bad_rows="skip").generate(model, max_tokens=2)
    first = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert [first[name] for name in ("small", "ratio", "price", "day", "tags")] == [
        1,
        0.1,
        "1.50",
        "2024-02-29",
        ["a", "b"],
    ]
    assert datetime.datetime.fromisoformat(first["at"].replace(" +", "+")) == columns["at"][0]
    assert first["response"] == model.generate(f"{texts[0]} 1", max_tokens=2).text


def test_each_format_reads_back_in_pandas(tmp_path: Path) -> None:
    frame = pandas.DataFrame({"n": [1, 2], "x": [0.5, 2], "ok": [True, False], "text": ['on, "in"', "is\nja"]})
    frame.to_json(source := tmp_path / "in.jsonl", orient="records", lines=True)
    model = load_t5()
    expected = [score.log_likelihood for score in model.score(frame["text"], "on")]
    readers = {
        "csv": pandas.read_csv,
        "tsv": pandas.read_table,
        "json": pandas.read_json,
        "parquet": pandas.read_parquet,
    }
    for extension, read in readers.items():
        summary = relume.Job(source, output := tmp_path / f"out.{extension}").score(model, "on")
        pandas.testing.assert_frame_equal(read(output)[frame.columns], frame)
        assert list(read(output)["log_likelihood"]) == pytest.approx(expected)
        assert summary.score and summary.score.log_likelihood == pytest.approx(sum(expected))
    with pytest.raises(relume.InputError, match="give the job an output"):
        relume.Job(source).embed(model)


def test_evaluation_scores_what_generate_gives(tmp_path: Path) -> None:
    model, other = load_t5(), relume.load(path_of("t5-flax-v11"), tokenizer=TOKENIZER)
    rows = pandas.read_json(data := write_pairs(tmp_path / "pairs.jsonl"), lines=True)
    found = relume.Job(data).evaluate(model, against=other, max_tokens=5)
    own, others = ([it.text or "" for it in each.generate(rows["input"], max_tokens=5)] for each in (model, other))
    assert found.rows == 21 and found.chrf == relume.text_metrics(own, rows["target"]).chrf
    assert found.against and found.against.chrf == relume.text_metrics(others, rows["target"]).chrf
    assert [(row.answer, row.against) for row in found.changed] == [
        pair for pair in zip(own, others, strict=True) if pair[0].strip() != pair[1].strip()
    ]


def test_a_label_starts_the_answer_of_a_chat(tmp_path: Path) -> None:
    model, labels = load_chatting(tmp_path), ["on", "ja in"]
    prompt = model.encode([{"role": "system", "content": "is"}, {"role": "user", "content": "the"}])
    targets = [model.encode(label) for label in labels]
    shares = np.exp([score.log_likelihood for score in model.score(prompt, targets)])
    found = model.classify("the", labels, system="is")
    assert list(found.probabilities.values()) == pytest.approx(shares / shares.sum(), abs=1e-5)
    assert found.label == labels[shares.argmax()]


def test_the_cache_is_listed_and_cleared(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--owner--name/snapshots/abc").mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    [model] = relume.cached_models()
    assert (model.name, model.bytes, model.revisions) == ("owner/name", 2, ["abc"])
    assert relume.remove_cached("owner/name") == [model] and not relume.cached_models()
    with pytest.raises(relume.InputError, match="local path"):
        relume.pull(str(tmp_path))
