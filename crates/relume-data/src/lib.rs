//! The data that users bring: files of prompts, of examples and of their results, and robot datasets.
//! Nothing here knows of tokens or models.

mod datasets;
mod demonstrations;
mod file;
#[cfg(feature = "parquet")]
mod parquet;
mod picture;
mod results;
mod rows;
mod tfrecord;

pub use datasets::{
    Column, Dataset, DatasetInfo, Feature, FeatureKind, Pictures, Recording, Split, is_dataset, set_bundled_ffmpeg,
};
pub use demonstrations::{ArrayStatistics, CameraKey, Demonstrations, Keys, Normalization};
pub use picture::{PICTURE_BYTES, decode_picture};
pub use results::{ColumnKind, Journal, ResultColumn, Results, TableOutput};
pub use rows::{Cell, Columns, InputRow, InputTable, Record, Rows};
pub use tfrecord::tfrecord;
