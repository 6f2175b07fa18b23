//! The programs, tested as users run them. One binary, as each takes long to link.

mod cuda;
mod expectations;
mod gguf;
mod sentencepiece;
mod formats;
mod real_files;
mod support;
