//! The fields of `sentencepiece_model.proto` that matter for encoding.

use prost::Message;

pub(crate) const UNIGRAM: i32 = 1;
pub(crate) const BPE: i32 = 2;

#[derive(Message)]
pub(crate) struct ModelProto {
    #[prost(message, repeated, tag = 1)]
    pub pieces: Vec<Piece>,
    #[prost(message, optional, tag = 2)]
    pub trainer_spec: Option<TrainerSpec>,
    #[prost(message, optional, tag = 3)]
    pub normalizer_spec: Option<NormalizerSpec>,
}

#[derive(Message)]
pub(crate) struct Piece {
    #[prost(string, tag = 1)]
    pub piece: String,
    #[prost(float, tag = 2)]
    pub score: f32,
    #[prost(uint64, optional, tag = 3, default = 1)]
    pub kind: Option<u64>,
}

#[derive(Message)]
pub(crate) struct TrainerSpec {
    #[prost(int32, optional, tag = 3, default = 1)]
    pub model_type: Option<i32>,
    #[prost(bool, tag = 24)]
    pub treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = 35)]
    pub byte_fallback: bool,
}

#[derive(Message)]
pub(crate) struct NormalizerSpec {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(bytes = "vec", tag = 2)]
    pub precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = 3, default = true)]
    pub add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = 4, default = true)]
    pub remove_extra_whitespaces: Option<bool>,
    #[prost(bool, optional, tag = 5, default = true)]
    pub escape_whitespaces: Option<bool>,
}
