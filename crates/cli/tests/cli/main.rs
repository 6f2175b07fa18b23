//! The programs, tested as users run them. One binary, as each takes long to link.

mod cuda;
mod expectations;
mod formats;
mod gguf;
mod real_files;
mod sentencepiece;
mod support;
