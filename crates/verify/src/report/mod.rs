//! Builds the report, and renders it as text, HTML or JUnit.

pub mod builder;
mod findings;
mod html;
mod joining;
pub mod junit;
mod text;
pub mod wording;
