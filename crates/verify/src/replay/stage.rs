//! What verdicts, findings and reports know of a model: a list of stages.

use std::collections::BTreeSet;

pub use bloomery_checkpoint::internal::Category;

/// A stage's index in [`super::Replayer::stages`].
pub type StageId = usize;

#[derive(Clone, Debug)]
pub struct StageInfo {
    pub name: String,
    pub category: Category,
    /// The stages whose outputs it reads.
    pub inputs: Vec<StageId>,
    /// The stored module behind it, which a tied head shares with the embedding.
    pub stored_as: Option<String>,
}

pub type Categories = BTreeSet<Category>;

/// The categories of the stages in `span` that a fault is likely to be in.
pub fn categories(stages: &[StageInfo], span: &[StageId]) -> Categories {
    let mut found: Categories = span.iter().map(|&id| stages[id].category).collect();
    if found.contains(&Category::Experts) {
        found.insert(Category::Projection);
    }
    // A stage that only moves or looks up values counts only if the span has nothing else.
    for passive in [Category::Copy, Category::Cache, Category::Residual, Category::Embedding] {
        if found.len() > 1 {
            found.remove(&passive);
        }
    }
    found
}

/// A way in which a correct engine's stage may differ from the model's, as later stages undo it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BasisChange {
    /// Each column has a factor of its own, as AWQ and SmoothQuant leave them.
    Scaled,
    /// The halves of each q and k head are interleaved, as in GGUF.
    Interleaved,
}
