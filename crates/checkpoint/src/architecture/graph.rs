//! A model as a list of stages. A stage has one name in code, traces and reports.

use super::builder::Builder;
use super::{Op, Place, Settings, StageKind};

/// A stage's index in [`Graph::stages`].
pub type StageId = usize;

/// Stages in the order that they run. The last gives the logits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub stages: Vec<Stage>,
}

/// One operation, whose output is `[tokens, width]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    /// `None` for a value that only a fusion creates. Such a stage is never recorded.
    pub name: Option<String>,
    /// Other names that a trace may have for the same tensor, in order of preference.
    pub aliases: Vec<String>,
    pub place: Place,
    pub op: Op,
    pub inputs: Vec<StageId>,
    pub width: usize,
    /// Set where the output is a row of heads.
    pub head_dim: Option<usize>,
    /// Set in the vision tower, whose stages have this many rows for each tile of the image, and
    /// run only in the first pass.
    pub per_tile: Option<usize>,
}

impl Stage {
    /// An operation outside any model, for running it alone.
    pub fn alone(op: Op, width: usize) -> Self {
        let (aliases, inputs, place) = (Vec::new(), Vec::new(), Place::outer(StageKind::Head));
        Self { name: None, aliases, place, op, inputs, width, head_dim: None, per_tile: None }
    }

    /// The name, or "" for a stage without one.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    /// Its name, and then its aliases.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.name.iter().chain(&self.aliases).map(String::as_str)
    }

    pub fn kind(&self) -> StageKind {
        self.place.kind
    }
}

impl Graph {
    /// The plain graph, in which every stage is named and each Linear is one module with its bias.
    /// With `image`, and a model that takes one, the vision tower comes first.
    pub fn new(settings: &Settings, image: bool) -> Self {
        let takes_image = settings.vision.as_ref().is_some_and(|v| v.image_token.is_some());
        Builder::of(settings, image && takes_image).graph
    }

    pub fn add(&mut self, stage: Stage) -> StageId {
        self.stages.push(stage);
        self.stages.len() - 1
    }

    /// The stage that a trace may call `name`.
    pub fn named(&self, name: &str) -> Option<StageId> {
        self.stages.iter().position(|stage| stage.names().any(|own| own == name))
    }

    pub fn at(&self, place: Place) -> Option<StageId> {
        self.stages.iter().position(|stage| stage.place == place)
    }

    /// The index after the decoder's embedding, and after each of its layers. Besides the residual
    /// stream, only caches that later layers share and the layers' own inputs cross these.
    pub fn layer_ends(&self) -> Vec<StageId> {
        let is_start = |stage: &Stage| stage.place.layer.is_some() && !stage.place.in_tower;
        let is_end = |stage: &Stage| stage.kind() == StageKind::Layer && !stage.place.in_tower;
        let ends = (1..).zip(&self.stages).filter(|(_, stage)| is_end(stage)).map(|(end, _)| end);
        self.stages.iter().position(is_start).into_iter().chain(ends).collect()
    }

    /// For each stage, the last stage that reads it, or itself if none does.
    pub fn last_uses(&self) -> Vec<StageId> {
        let mut last: Vec<_> = (0..self.stages.len()).collect();
        for (id, stage) in self.stages.iter().enumerate() {
            stage.inputs.iter().for_each(|&input| last[input] = id);
        }
        last
    }
}
