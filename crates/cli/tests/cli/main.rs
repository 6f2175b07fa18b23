//! The programs, tested as users run them. One binary, as each takes long to link.

mod bisect;
mod check;
mod convert;
mod cuda;
mod diff;
mod dumps;
mod eval;
mod expectations;
mod formats;
mod gauntlet;
mod gguf;
mod html;
mod hub;
mod inspect;
mod internvl;
mod quantize;
mod real_files;
mod real_model;
mod refusals;
mod run;
mod sentencepiece;
mod support;
mod text_io;
