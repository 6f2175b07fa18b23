//! Binds a trace to a graph: which tensor, or which columns of a fused one, records each stage.

use std::collections::BTreeSet;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::family::{Part, fused_parts};
use bloomery_checkpoint::internal::{Graph, Role, Settings, Stage, StageId};
use bloomery_runtime::internal::Matrix;

use crate::Result;
use crate::tolerance::{measure, precision};
use crate::trace::{Trace, dump};

#[derive(Clone)]
struct Source {
    tensor: String,
    part: Option<Part>,
}

#[derive(Clone)]
pub struct BoundTrace<'a> {
    pub trace: &'a Trace,
    graph: &'a Graph,
    taps: Vec<Option<Source>>,
    /// The coarsest type that the engine's activations passed through.
    pub precision: FloatType,
    /// Tensors that record no stage.
    pub unknown: Vec<String>,
    /// The tokens that have logits, if not all do.
    logit_rows: Option<Vec<usize>>,
}

impl<'a> BoundTrace<'a> {
    pub fn new(trace: &'a Trace, graph: &'a Graph, settings: &Settings) -> Result<Self> {
        dump::check_bound(trace)?;
        trace.check_ids(settings)?;
        if let Some(image) = &trace.image {
            image.check(settings, &trace.ids[..trace.prefill()])?;
        }
        let mut known = BTreeSet::new();
        let mut taps = Vec::new();
        for stage in &graph.stages {
            let whole = stage.names().map(|name| Source { tensor: name.into(), part: None });
            let fused = fused_parts(stage.place, settings).into_iter();
            let fused =
                fused.map(|part| Source { tensor: part.beside(stage.label()), part: Some(part) });
            let found: Vec<_> = whole.chain(fused).filter(|tap| trace.has(&tap.tensor)).collect();
            known.extend(found.iter().map(|tap| tap.tensor.clone()));
            taps.push(found.into_iter().next());
        }
        let logit_rows = trace.has(Role::HEAD).then(|| trace.rows(Role::HEAD)).transpose()?;
        let logit_rows = logit_rows.filter(|rows| rows.len() < trace.ids.len());

        let unknown: Vec<_> =
            trace.stages().filter(|&name| !known.contains(name)).map(String::from).collect();
        if known.is_empty() {
            return Err(trace.nothing_to_compare());
        }
        let tapped = taps.iter().flatten().map(|tap| tap.tensor.as_str());
        // A stage with no inputs is copied from a weight or the image, and shows only that one's type.
        let copies = |(stage, _): &(&Stage, _)| stage.inputs.is_empty();
        let lookups: Vec<_> = graph
            .stages
            .iter()
            .zip(&taps)
            .filter(copies)
            .filter_map(|(_, tap)| Some(tap.as_ref()?.tensor.as_str()))
            .collect();
        let precision = trace.precision(tapped, &lookups)?;
        Ok(Self { trace, graph, taps, precision, unknown, logit_rows })
    }

    pub fn has(&self, stage: StageId) -> bool {
        self.taps[stage].is_some()
    }

    /// Whether `stage` has as many heads as there are tokens, so that its shape hides which axis is which.
    pub fn has_square_heads(&self, stage: StageId) -> bool {
        let Stage { width, head_dim, .. } = self.graph.stages[stage];
        head_dim.is_some_and(|d| width / d == self.trace.ids.len())
    }

    /// The same trace with only `stage` recorded.
    pub fn only(&self, stage: StageId) -> Self {
        let mut only = self.clone();
        only.taps
            .iter_mut()
            .enumerate()
            .filter(|(id, _)| *id != stage)
            .for_each(|(_, tap)| *tap = None);
        only
    }

    /// The unit roundoff of the type that `stage` is stored in, which for an FP8 or a quantized
    /// cache is far above that of the trace.
    pub fn storage_roundoff(&self, stage: StageId) -> Result<f32> {
        let mut names = self.graph.stages[stage].names();
        if let Some(&stated) = names.find_map(|name| self.trace.origin.roundoffs.get(name)) {
            return Ok(stated);
        }
        let Some(tap) = &self.taps[stage] else { return Ok(0.0) };
        Ok(precision::narrow_roundoff(self.trace.stored_dtype(&tap.tensor)?))
    }

    /// The name of the tensor that records `stage`.
    pub fn tensor(&self, stage: StageId) -> Option<&str> {
        self.taps[stage].as_ref().map(|tap| tap.tensor.as_str())
    }

    /// The tokens that `stage` has rows for, if not all. Only the logits may lack some.
    pub fn rows(&self, stage: StageId) -> Option<&[usize]> {
        self.logit_rows.as_deref().filter(|_| stage == self.taps.len() - 1)
    }

    /// The recorded output of `stage`. If its shape can be read in two ways, the one nearer to
    /// `expected` is taken. Logits may have another width than the model's, as vocabularies get
    /// padded.
    pub fn read(&self, stage: StageId, expected: Option<&Matrix>) -> Result<Option<Matrix>> {
        let Some(Source { tensor, part }) = &self.taps[stage] else { return Ok(None) };
        let mut readings = self.trace.readings(tensor)?;
        let found = readings[0].width();
        let width = part.as_ref().map_or(self.graph.stages[stage].width, |part| part.width);
        let padded = stage == self.taps.len() - 1 && measure::is_padding(found, width);
        if found != width && !padded {
            return Err(self.trace.error(
                format!(
                    "has {found} values for each token in `{tensor}`, where the model has {width}"
                ),
                "the trace must hold one sequence, from a model of the same shape",
            ));
        }
        let tiles = self.trace.image.as_ref().map_or(0, |image| image.tiles);
        if let Some(rows) =
            self.graph.stages[stage].per_tile.filter(|rows| rows * tiles != readings[0].tokens())
        {
            let problem = format!(
                "has {} rows in `{tensor}`, expected {rows} for each of {tiles} tiles",
                readings[0].tokens()
            );
            return Err(self
                .trace
                .error(problem, "the trace must come from a model of the same shape"));
        }
        if let Some(part) = part {
            readings = readings.iter().map(|whole| whole.columns(&part.ranges)).collect();
        }
        Ok(Some(measure::nearest(readings, expected)))
    }
}
