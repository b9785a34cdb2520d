"""Opens a checkpoint exactly as its framework saved it, says what it is, and runs it fast.

    import relume

    model = relume.load("google/flan-t5-small")
    print(model.generate("Translate English to German: The house is wonderful.").text)

Every call releases the GIL and answers Ctrl-C. Notes and warnings go to the logger "relume".
"""

from ._cache import CachedModel, cached_models, pull, remove_cached
from ._checkpoint import Checkpoint, open
from ._converting import convert, diff, init, save
from ._datasets import ActionErrors, Dataset, DatasetReport, NumberError, Replay, evaluate_policy
from ._errors import (
    ComputeError,
    ContextFullError,
    Error,
    FileError,
    ForkError,
    HubError,
    InputError,
    InternalError,
)
from ._images import prepare_image, restore_image
from ._jobs import ChangedRow, Job, JobSummary, LabelScores, TextEvaluation, TextMetrics, TextScores, text_metrics
from ._model import Model, devices, load
from ._native import __version__
from ._options import (
    ConvertOptions,
    DatasetKeys,
    EpisodeOptions,
    EvalOptions,
    Framing,
    GenerateOptions,
    JobOptions,
    LoadOptions,
    OpenOptions,
    TrainOptions,
)
from ._policy import Episode, EpisodeBatch
from ._results import (
    Actions,
    Classification,
    Comparison,
    Completion,
    Delta,
    Device,
    Evaluation,
    Hypothesis,
    Logprob,
    Report,
    Score,
    TensorInfo,
    ToolCall,
    ToolCallDelta,
    TrainStep,
)
from ._rollout import Rollout
from ._streaming import Chat, Stream
from ._training import train

__all__ = [
    "ActionErrors",
    "Actions",
    "CachedModel",
    "ChangedRow",
    "Chat",
    "Checkpoint",
    "Classification",
    "Comparison",
    "Completion",
    "ComputeError",
    "ContextFullError",
    "ConvertOptions",
    "Dataset",
    "DatasetKeys",
    "DatasetReport",
    "Delta",
    "Device",
    "Episode",
    "EpisodeBatch",
    "EpisodeOptions",
    "Error",
    "EvalOptions",
    "Evaluation",
    "FileError",
    "ForkError",
    "Framing",
    "GenerateOptions",
    "HubError",
    "Hypothesis",
    "InputError",
    "InternalError",
    "Job",
    "JobOptions",
    "JobSummary",
    "LabelScores",
    "LoadOptions",
    "Logprob",
    "Model",
    "NumberError",
    "OpenOptions",
    "Replay",
    "Report",
    "Rollout",
    "Score",
    "Stream",
    "TensorInfo",
    "TextEvaluation",
    "TextMetrics",
    "TextScores",
    "ToolCall",
    "ToolCallDelta",
    "TrainOptions",
    "TrainStep",
    "__version__",
    "cached_models",
    "convert",
    "devices",
    "diff",
    "evaluate_policy",
    "init",
    "load",
    "open",
    "pull",
    "remove_cached",
    "text_metrics",
    "prepare_image",
    "restore_image",
    "save",
    "train",
]
