"""The keyword arguments. Each is named as the command's flag is, and None stands for its default."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypedDict

if TYPE_CHECKING:
    from ._checkpoint import Checkpoint

Path: TypeAlias = str | os.PathLike[str]


class OpenOptions(TypedDict, total=False):
    """How to find and understand a checkpoint."""

    step: int | None
    """The step of a training run, if not its newest finished one."""
    format: str | None
    """The container to read, where a folder holds several. The command calls it `--from`."""
    revision: str | None
    """A hub model's branch, tag or commit."""
    overrides: Mapping[str, object] | None
    """Fields of the report's `config`, and the values to use for them. The command calls it `--set`."""
    tokenizer: Path | Literal[False] | None
    """The path or hub name of a tokenizer, if not the checkpoint's own. With False, `load` looks for none."""
    adapter: Path | None
    """The path or hub name of a LoRA adapter to apply."""
    time_state: Path | None
    """A file with a tuned state, from which an RWKV then starts."""
    interpret: bool
    """Runs an ncnn graph layer by layer even if it is exactly a known model."""
    allow_absent_chunks: bool
    """Loads an old Orbax tree whose matrices lack chunks, and takes those for zeros."""
    optimizer_state: bool
    """Downloads a hub model's optimizer state too."""


class LoadOptions(TypedDict, total=False):
    """How a model is to run."""

    threads: int | None
    """By default, the physical cores that this process may use."""
    device: str | None
    """One of `relume.devices()`: "cpu", which is the default, "gpu" or "gpu:N"."""
    quantize: Literal["q8", "q4"] | None
    """Quantises the matrices as they are loaded. By default they keep their stored precision."""
    exact: bool
    """Keeps activations in f32 even where weights are quantised. Slow; for checking."""
    bf16: bool
    """Rounds float matrices, and the activations that they multiply, to bf16. Sums stay in f32."""
    draft: "Path | Checkpoint | None"
    """A smaller model of the same vocabulary, whose guesses speed decoding up. No answer changes."""
    lookup: bool
    """The same, with guesses from the text so far. It helps where text is copied."""


class OpenAndLoadOptions(OpenOptions, LoadOptions, total=False):
    """Both, for `relume.load`."""


class Framing(TypedDict, total=False):
    """What makes each text a user's message."""

    chat: bool
    """Puts it into the model's chat template. Each of the others implies this."""
    system: str | None
    """A system message before it."""
    prefill: str | None
    """The start of the answer, from which the model goes on."""
    chat_template_kwargs: Mapping[str, object] | None
    """Further variables of the template, such as `enable_thinking`."""


class JobOptions(Framing, total=False):
    """How a file of rows is read and run."""

    column: str | None
    """The column or key that holds the prompts."""
    template: str | None
    """Builds each prompt from columns, as in "Classify: {Message}"."""
    target_column: str | None
    """The column or key that holds the targets."""
    bad_rows: Literal["stop", "skip", "cut"] | None
    """By default a bad row keeps all from running. "cut" shortens long prompts, and skips other bad rows."""
    batch: int | None
    """How many rows run together. By default 16."""
    force: bool
    """Replaces an existing output, and the progress of a different job."""


class DatasetKeys(TypedDict, total=False):
    """Which keys of a robot dataset play which part. What is left out is matched by its usual names."""

    cameras: dict[str, str] | None
    """The key of each camera, as in `{"primary": "image_0"}`. The command calls it `--camera`."""
    action_key: str | None
    """The action's key, or its pieces, as in "delta(state[:6]),binarize(action[6])"."""
    proprio_key: str | None
    """The same for proprioception, or "none"."""
    instruction_key: str | None
    """The instruction's key, or "none"."""
    instruction: str | None
    """One instruction for every episode, in place of the dataset's."""
    standardize: Literal["bridge", "rt1", "none"] | None
    """One of Octo's standardisations."""
    action_mask: Sequence[int] | None
    """True for each number of the action that is normalised. By default all are."""
    held_out: float | None
    """The fraction of the training episodes to hold out. By default the `val` split, or else 0.05."""


class EvalOptions(DatasetKeys, LoadOptions, total=False):
    """How a policy is evaluated."""

    episodes: int | None
    """The most held-out episodes to use. By default 100."""
    goal: bool
    """Gives each episode's last frame as the goal, in place of its instruction."""
    dataset: str | None
    """Whose statistics give the units, where the checkpoint has several and none has the dataset's name."""
    seed: int | None
    """Of the noise of a head that samples."""


class GenerateOptions(TypedDict, total=False):
    """How to choose tokens, and when to stop. The default is greedy.

    The rules of the model's `generation_config.json` that need no sampling apply too. An option that is given
    overrules the model's.
    """

    max_tokens: int | None
    """The most tokens in an answer. By default 512, or the model's own limit if that is lower."""
    min_tokens: int | None
    """No end token comes before so many others."""
    stop: str | Sequence[str] | None
    """Texts that end an answer, and are left out of it."""
    ignore_eos: bool
    """Goes on past the end token."""
    temperature: float | None
    """Samples, with the logits divided by this. By default 0, which is greedy, or 1 with one of the next three."""
    top_k: int | None
    """Samples among so many of the likeliest tokens."""
    top_p: float | None
    """Samples among the likeliest tokens that have this much probability together."""
    min_p: float | None
    """Samples among the tokens that have this share of the likeliest one's probability."""
    repetition_penalty: float | None
    """Above 1, makes tokens that have occurred less likely, as in transformers."""
    no_repeat_ngram_size: int | None
    """No run of so many tokens comes twice. Zero allows all."""
    presence_penalty: float | None
    """Is taken off the logit of each token that the answer has."""
    frequency_penalty: float | None
    """The same, for each time that it has it."""
    logit_bias: dict[int, float] | None
    """Is added to the logits of these ids."""
    seed: int | None
    """Makes sampling repeatable. Of many prompts, number i draws as it would alone with `seed + i`."""
    beams: int | None
    """Above 1, searches with so many beams."""
    n_best: int | None
    """Gives so many of the search's answers, as `Completion.beams`."""
    length_penalty: float | None
    """A finished beam's log-likelihood is divided by its length to this power."""
    early_stopping: bool | Literal["never"] | None
    """When beam search ends, as in transformers."""
    ignore_generation_config: bool
    """Applies none of the model's own rules."""
    logprobs: int | None
    """Reports each token's log-probability, with so many of the likeliest alternatives."""
    prompt_logprobs: bool
    """Does so for the prompt too, from its second token. Not for T5."""
    json_schema: object
    """The answer is JSON that is valid under this schema: a dict, its text, or a Pydantic model."""
    regex: str | None
    """The answer is a text that this matches as a whole."""
    choices: Sequence[str] | None
    """The answer is one of these."""
    tools: Sequence[Mapping[str, object]] | None
    """The functions that the answer to messages may call, as OpenAI's API describes them."""
    tool_choice: str | None
    """Either "auto", which is the default, "none", "required", or the name of a function."""
    parallel_tool_calls: bool
    """Whether an answer may make several calls, as it may by default."""
    chat_template_kwargs: Mapping[str, object] | None
    """Further variables of the chat template, such as `enable_thinking`."""
    continue_final_message: bool
    """The last message is the assistant's, and the answer goes on from its end."""


class EpisodeOptions(TypedDict, total=False):
    """How a robot's episode is run."""

    dataset: str | None
    """Whose statistics give the units. It must be named if the checkpoint has several."""
    seed: int | None
    """Of a diffusion head's noise, as `jax.random.PRNGKey` takes it. By default 0."""
    execute: int | None
    """How many actions of a chunk are carried out before the model is asked again. By default 1."""
    ensemble: float | None
    """Averages what every chunk foresaw for a step. Chunk i, from the oldest, weighs `exp(-ensemble * i)`."""
    crop: bool
    """Whether pictures get the crop that training recorded, as they do by default. False suits frames that had it."""


class ConvertOptions(TypedDict, total=False):
    """What `convert` and `init` write."""

    to: Literal["hf", "gguf", "t5x", "ipex-low-bit", "ncnn", "orbax", "pytorch"] | None
    """By default as the output's extension says; or else "hf", and for `init` the family's own."""
    dtype: Literal["f32", "f16", "bf16"] | None
    """By default, one that changes no value."""
    quantize: str | None
    """Either "q4" or "q8", or a block type of GGUF's or IPEX-LLM's."""
    shard_size: int | None
    """The most bytes of weights in one file."""
    params_only: bool
    """Leaves optimizer state out."""
    force: bool
    """Replaces an earlier output."""


class Table(Protocol):
    """A DataFrame of pandas or Polars."""

    @property
    def columns(self) -> object: ...


Examples: TypeAlias = Path | Table | Iterable[str | Mapping[str, object] | Sequence[object]]
"""A file, a DataFrame, or rows: texts, dicts, `(prompt, answer)` pairs, or lists of messages."""


class TrainOptions(DatasetKeys, total=False):
    """How to train. What is not given comes from the run that is resumed or a T5X run's `config.gin`, or is usual."""

    steps: int | None
    """Ends so many steps past the model's own."""
    eval: Examples | None
    """Held-out examples, of the same kind as the data."""
    eval_every: int | None
    """Evaluates at multiples of this step. By default, whenever a checkpoint is due."""
    save_every: int | None
    """Saves at multiples of this step, and at the last. By default 100."""
    keep: int | None
    """How many of the newest checkpoints stay, besides the best on `eval`. By default 2."""
    threads: int | None
    """By default, the physical cores that this process may use."""
    lora: int | None
    """Trains a new adapter of this rank, over frozen weights."""
    adapter: Path | None
    """Carries on this adapter."""
    quantize: Literal["q8", "q4"] | None
    """Quantises the frozen matrices."""
    exact: bool
    """Keeps activations in f32 even where frozen weights are quantised."""
    optimizer: Literal["adafactor", "adamw"] | None
    """By default Adafactor for the whole of a T5, and else AdamW."""
    learning_rate: float | None
    """The rate, which is constant unless it is given a warm-up or a schedule."""
    warmup_steps: int | None
    """Raises the rate over so many steps."""
    schedule: Literal["constant", "cosine"] | None
    """What the rate does after the warm-up."""
    weight_decay: float | None
    """Takes this, times the rate, off every matrix at each step."""
    clip_norm: float | None
    """Scales a gradient down to this norm, unless it is 0. By default 1 for AdamW."""
    dropout: float | None
    """The share of values to drop: at T5's sites, or before a decoder's adapter. 0 turns off all dropout."""
    z_loss: float | None
    """The weight of the term that keeps the logits small."""
    label_smoothing: float | None
    """The share of each target to spread over the other tokens."""
    reset_optimizer: bool
    """Starts Adafactor from zeros, and not from the model's state."""
    seed: int | None
    """Decides the order of the data, its noise and the dropout."""
    column: str | None
    """The column or key that holds the inputs."""
    template: str | None
    """Builds each input from columns, as in "Classify: {Message}"."""
    target_column: str | None
    """The column or key that holds the targets."""
    chat: bool
    """Puts each input and its target into the model's chat template."""
    span_corruption: bool
    """Pre-trains a T5 on the inputs' text, as is done with a .txt file."""
    batch: int | None
    """The rows of a batch. By default 8, 16 for T5, and 32 for a policy."""
    input_length: int | None
    """The most tokens in a row's input."""
    target_length: int | None
    """The most tokens in a row's target."""
    pack: bool | None
    """Fills each row with as many examples as fit."""
    shuffle: bool | None
    """Gives each pass over the data a new order."""
    microbatch_tokens: int | None
    """Accumulates a batch's gradient over parts of so many tokens. By default 2048."""
    train: Literal["full", "head", "head-mlp"] | None
    """What learns in a policy. By default all but its language encoder."""
    head: Literal["diffusion", "l1", "mse", "discrete"] | None
    """Gives a policy another action head."""
    window: int | None
    """The frames that a policy sees at once."""
    horizon: int | None
    """The actions in a chunk."""
    image_sizes: Mapping[str, tuple[int, int]] | None
    """The height and the width that each camera's pictures are resized to."""
    modality: Literal["language", "image", "multimodal"] | None
    """What tells a policy its task. By default, all that it takes and the data has."""
    normalization: Literal["normal", "bounds"] | None
    """Of actions and proprioception."""
    augment: bool | None
    """Crops pictures and changes their colours at random. On by default."""


def for_opening(options: OpenOptions) -> dict[str, object]:
    """As the native half takes them."""
    fields = (options.get("overrides") or {}).items()
    overrides = [(field, value if isinstance(value, str) else json.dumps(value)) for field, value in fields]
    return {**options, "overrides": overrides, "tokenizer": options.get("tokenizer") or None}
