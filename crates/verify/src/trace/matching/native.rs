//! The values that a built-in family expects.

use std::collections::BTreeSet;

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::{Graph, Op, Stage, StageKind, gguf};
use bloomery_runtime::internal::{Activations, Loader, Matrix, Pass, reference};

use super::{Expected, Reference, Survey};
use crate::trace::{BoundTrace, Trace};
use crate::{Result, columns};

impl Reference for Model {
    fn survey(&self, trace: &Trace, tokens: &[usize]) -> Result<Survey> {
        let (graph, loader) =
            (Graph::new(&self.settings, false), Loader::new(self, Activations::Float)?);
        let bound = BoundTrace::of_any(trace, &graph, self)?;
        let count = tokens.last().map_or(0, |last| last + 1);
        let pass = Pass { ids: &trace.ids[..count], ..trace.pass() };
        let (mut stages, mut misfits) = (Vec::new(), BTreeSet::new());
        let (mut outputs, last_uses) = (Vec::<Option<Matrix>>::new(), graph.last_uses());
        for (id, stage) in graph.stages[..bound.head()].iter().enumerate() {
            let own = if tokens.is_empty() {
                Matrix::zeros(0, stage.width)
            } else {
                let inputs: Vec<_> =
                    stage.inputs.iter().flat_map(|&input| &outputs[input]).collect();
                reference::eval(stage, &loader.load(&stage.op)?, &inputs, pass)
            };
            let recorded = match (tokens.is_empty(), trace.origin.is_capture()) {
                // Only a capture's names are in doubt, and reading each tensor takes time.
                (true, false) => bound.has(id).then(|| own.clone()),
                _ => bound.read(id, None).unwrap_or_else(|_| {
                    misfits.extend(bound.tensor(id).map(|name| trace.names[name].clone()));
                    None
                }),
            };
            // gpt-fast also has a `wqkv`, with its rows in another order than InternLM2's.
            let is_foreign = |name: &&str| {
                name.ends_with(".wqkv") && !self.naming.model_type().starts_with("intern")
            };
            let foreign = bound.tensor(id).filter(is_foreign).filter(|_| trace.origin.is_capture());
            misfits.extend(foreign.map(|name| trace.names[name].clone()));
            let recorded = recorded.filter(|_| foreign.is_none()).map(|rows| rows.piece(0..count));
            let has_pairs = matches!(
                stage.kind(),
                StageKind::Query
                    | StageKind::Key
                    | StageKind::QueryRope
                    | StageKind::KeyRope
                    | StageKind::KeyCache
                    | StageKind::QueryRotary
                    | StageKind::KeyRotary
                    | StageKind::RotaryCache
            );
            let is_cache = matches!(stage.kind(), StageKind::LatentCache | StageKind::RotaryCache);
            // One value for each token is as near to any column of the same sign.
            let can_be_told = stage.width > 1
                && (stage.op != Op::Copy || is_cache)
                && !is_expanded_latent(&graph, stage);
            if can_be_told || recorded.is_some() {
                stages.push(Expected {
                    names: stage.names().map(String::from).collect(),
                    values: columns::gather_rows(&own, tokens),
                    recorded: recorded.as_ref().map(|rows| columns::gather_rows(rows, tokens)),
                    head_dim: stage
                        .head_dim
                        .filter(|_| has_pairs && self.settings.rope().is_some()),
                    tiled: gguf::value_heads(self.naming.family, &self.settings, stage.place)
                        .filter(|_| trace.origin.captured().is_some_and(|own| own.is_ggml)),
                });
            }
            outputs.push(Some(recorded.filter(Matrix::is_finite).unwrap_or(own)));
            stage
                .inputs
                .iter()
                .filter(|&&input| last_uses[input] == id)
                .for_each(|&input| outputs[input] = None);
        }
        let unknown = bound
            .unknown
            .iter()
            .map(|name| trace.names[name].clone())
            .chain(misfits.iter().cloned());
        Ok(Survey {
            stages,
            unknown: unknown.collect(),
            misfits: misfits.into_iter().collect(),
            vocabulary: Some(self.settings.vocab_size),
        })
    }
}

/// Whether `stage` has the whole keys or values of latent attention. An engine may expand them for a
/// prompt, and use the same modules for other values when it decodes from the latents.
fn is_expanded_latent(graph: &Graph, stage: &Stage) -> bool {
    let own = if stage.op == Op::Cache { &graph.stages[stage.inputs[0]] } else { stage };
    matches!(own.kind(), StageKind::Keys | StageKind::Values)
}
