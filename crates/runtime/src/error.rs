//! Why a model cannot be run.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] bloomery_checkpoint::Error),

    #[error("cannot run on CUDA: {problem}\n\nhint: {hint}")]
    Cuda { problem: bloomery_kernels::Error, hint: &'static str },

    #[error("there are no tokens to run\n\nhint: give a prompt that is not empty")]
    NoTokens,

    #[error(
        "token id {id} is outside the model's vocabulary of {vocab_size}\n\n\
         hint: check that the ids, or the tokenizer, belong to this model"
    )]
    TokenId { id: u32, vocab_size: usize },

    #[error(
        "{tokens} tokens are more than the {limit} positions that this model has embeddings for\n\n\
         hint: use a shorter prompt or `--window`, or generate fewer tokens"
    )]
    Positions { tokens: usize, limit: usize },

    #[error("{tokens} tokens do not fit a session made for {capacity}")]
    Capacity { tokens: usize, capacity: usize },

    #[error(
        "the logits at position {position} are NaN\n\n\
         hint: record the pass with `-n 0 --trace FILE`, and `bloomery diff MODEL FILE` names the first such stage"
    )]
    NanLogits { position: usize },

    #[error("the image cannot be used: {problem}")]
    Image { problem: String },

    #[error("cannot set `{setting}`: {problem}")]
    Decision { setting: String, problem: String },
}
