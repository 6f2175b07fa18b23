//! The programs, tested as users run them. One binary, as each takes long to link.

mod convert;
mod cuda;
mod diff;
mod expectations;
mod formats;
mod gguf;
mod hub;
mod internvl;
mod real_files;
mod real_model;
mod refusals;
mod run;
mod sentencepiece;
mod support;
