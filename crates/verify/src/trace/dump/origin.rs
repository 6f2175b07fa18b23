//! What is known of the engine behind a trace, and what reading its dump showed.

use std::collections::HashMap;

use bloomery_checkpoint::internal::{Logits, Module, gguf};
use bloomery_runtime::internal::Quantizer;

use super::llama_cpp;
use crate::schema::{Finding, Healthy, Report, Untested};
use crate::trace::{Captured, IDS};

#[derive(Clone, Default)]
pub enum Kind {
    /// A trace in bloomery's own format.
    #[default]
    Trace,
    /// Named tensors, which need nothing but their ids.
    Tensors,
    LlamaState(llama_cpp::state::State),
    LlamaLogits,
    /// With the token that the engine sampled for each position, where it did.
    EdgeLlm(Vec<Option<u32>>),
    Vllm,
    Capture(Captured),
}

#[derive(Clone, Default)]
pub struct Origin {
    pub kind: Kind,
    /// The unit roundoff of each stage that the engine holds in a narrower type than the rest.
    pub roundoffs: HashMap<String, f32>,
    /// Whether the trace says that the input of quantized weights was rounded to 8 bits.
    pub int8_activations: bool,
    /// Whether the engine dumps the model's final logits, whatever it calls them.
    pub gives_final_logits: bool,
    /// Whether the final logits were recorded beside the head's output, and follow from it.
    pub final_logits_agree: bool,
    /// In bloomery's own run, what its model does to the head's output.
    pub logits: Option<Logits>,
    /// How llama.cpp's weights were shown to have been made from the model's.
    pub recipe: Option<llama_cpp::Recipe>,
    pub notes: Vec<String>,
    pub healthy: Vec<Healthy>,
    /// Set if the engine ran different tokens from those given.
    pub finding: Option<Finding>,
    /// What to try for a finding whose cause was not confirmed.
    pub hint: Option<&'static str>,
}

impl Origin {
    pub fn is_dump(&self) -> bool {
        !matches!(self.kind, Kind::Trace)
    }

    pub fn captured(&self) -> Option<&Captured> {
        if let Kind::Capture(captured) = &self.kind { Some(captured) } else { None }
    }

    pub fn is_capture(&self) -> bool {
        self.captured().is_some()
    }

    /// With `same_weights`, `module` is stored as the engine had it.
    pub fn input_quantizer(&self, module: &Module, same_weights: bool) -> Option<Quantizer> {
        if gguf::is_absorbed(module) {
            return None;
        }
        if self.int8_activations && (module.encoding.scheme().is_some() || !same_weights) {
            return Quantizer::int8_for(&module.role);
        }
        llama_cpp::input_quantizer(module).filter(|_| self.is_llama_cpp())
    }

    /// The unit roundoff of the attention that `module` gives keys and values to, if llama.cpp
    /// folds it in as a quantized weight.
    pub fn absorbed_roundoff(&self, module: &Module) -> Option<f32> {
        (self.is_llama_cpp() && gguf::is_absorbed(module)).then_some(llama_cpp::Q8_ROUNDOFF)
    }

    fn is_llama_cpp(&self) -> bool {
        matches!(self.kind, Kind::LlamaState(_) | Kind::LlamaLogits)
            || self.captured().is_some_and(|captured| captured.is_ggml)
    }

    pub fn annotate(&self, report: &mut Report) {
        report.notes.extend(self.notes.iter().cloned());
        let left_out = self.captured().and_then(|captured| captured.left_out.clone());
        report.untested.extend(left_out.map(|detail| Untested { id: "later-passes", detail }));
        let rounded = self.int8_activations.then(|| Healthy {
            id: "int8-activations",
            detail: "a trace says that the input of quantized weights was rounded to 8 bits".into(),
        });
        for healthy in self.healthy.iter().chain(&rounded) {
            if !report.healthy.contains(healthy) {
                report.healthy.push(healthy.clone());
            }
        }
        let unexplained = |finding: &&mut Finding| {
            !finding.span.is_empty() && finding.cause.as_ref().is_none_or(|cause| !cause.confirmed)
        };
        if let Some((finding, hint)) = report.findings.iter_mut().find(unexplained).zip(self.hint) {
            finding.hint = Some(hint.into());
        }
        if report.findings.iter().all(|finding| finding.stage != IDS) {
            report.findings.splice(..0, self.finding.clone());
        }
    }
}
