//! Where in a span an edit goes.

use std::rc::Rc;

use bloomery_checkpoint::internal::{Category, Setting, StageKind};

use super::Edit;
use crate::replay::native::Step;

/// Some steps of one kind. They are known by name, so that an edit carries over to other layers.
#[derive(Clone)]
pub struct Sites {
    /// For a sentence, such as "q_proj and k_proj".
    pub name: String,
    pub first: Step,
    pick: fn(&Step) -> bool,
    /// Names or whole labels, each with its kind. With none, every step that `pick` takes.
    only: Vec<(String, StageKind)>,
}

impl Sites {
    /// All the steps that `pick` takes, then those that share an input, then each alone.
    pub fn of(steps: &[Step], plural: &str, pick: fn(&Step) -> bool) -> Vec<Self> {
        let picked: Vec<_> = steps.iter().filter(|step| pick(step)).collect();
        let key = |step: &&Step| match picked
            .iter()
            .filter(|other| other.name() == step.name())
            .count()
        {
            1 => (step.name().to_owned(), step.kind()),
            _ => (step.label().to_owned(), step.kind()),
        };
        let some = |group: &[&Step]| {
            let only: Vec<_> = group.iter().map(key).collect();
            let names: Vec<_> = only.iter().map(|(name, _)| name.as_str()).collect();
            Self { name: names.join(" and "), first: group[0].clone(), pick, only }
        };
        let mut sites = Vec::new();
        if let [first, rest @ ..] = &picked[..] {
            let name = if rest.is_empty() { first.name() } else { plural };
            sites.push(Self { name: name.into(), first: (*first).clone(), pick, only: Vec::new() });
        }
        if picked.len() > 1 {
            let together = |a: &&Step, b: &&Step| {
                a.stage.inputs == b.stage.inputs
                    || (a.stage.head_dim.is_some()
                        && a.stage.head_dim == b.stage.head_dim
                        && a.id + 1 == b.id)
            };
            let groups =
                picked.chunk_by(together).filter(|group| (2..picked.len()).contains(&group.len()));
            sites.extend(groups.chain(picked.chunks(1)).map(some));
        }
        sites
    }

    pub fn only(step: &Step) -> Self {
        Self {
            name: step.name().into(),
            first: step.clone(),
            pick: |_| true,
            only: vec![(step.label().into(), step.kind())],
        }
    }

    /// Whether these are all the steps of their kind in the span.
    pub fn is_all(&self) -> bool {
        self.only.is_empty()
    }

    pub fn is_single(&self) -> bool {
        self.only.len() == 1 || self.name == self.first.name()
    }

    /// `change` gives `None` for a step that it does not apply to, and then must not touch it.
    pub fn edit<'a>(&self, change: impl Fn(&mut Step) -> Option<()> + 'a) -> Edit<'a> {
        let (pick, only) = (self.pick, self.only.clone());
        Rc::new(move |step| {
            let is_it = |(key, kind): &(String, StageKind)| {
                *kind == step.kind() && (key == step.name() || key == step.label())
            };
            let named = only.is_empty() || only.iter().any(is_it);
            (pick(step) && named).then(|| change(step)).flatten()
        })
    }

    /// An edit that applies to every one of these steps.
    pub fn each<'a>(&self, change: impl Fn(&mut Step) + 'a) -> Edit<'a> {
        self.edit(move |step| {
            change(step);
            Some(())
        })
    }
}

pub fn is_linear(step: &Step) -> bool {
    step.is_linear()
}

/// A projection, or a whole mixture of experts.
pub fn is_product(step: &Step) -> bool {
    step.stage.op.is_product()
}

pub fn has_codes(step: &Step) -> bool {
    step.operands.weights.iter().any(|weight| weight.quantized().is_some())
}

/// A norm with a gain.
pub fn is_norm(step: &Step) -> bool {
    is_any_norm(step) && !step.operands.weights.is_empty()
}

pub fn is_any_norm(step: &Step) -> bool {
    step.stage.op.settings().iter().any(|setting| matches!(setting, Setting::NormEps(_)))
}

pub fn is_rope(step: &Step) -> bool {
    step.stage.op.category() == Category::Rope
}

pub fn is_attention(step: &Step) -> bool {
    step.stage.op.category() == Category::Attention
}

/// The decoder's attention, which has a mask and a cache.
pub fn is_causal(step: &Step) -> bool {
    is_attention(step) && step.stage.per_tile.is_none()
}

pub fn is_experts(step: &Step) -> bool {
    step.stage.op.category() == Category::Experts
}

pub fn is_recurrence(step: &Step) -> bool {
    step.stage.op.category() == Category::Recurrence
}

pub fn is_convolution(step: &Step) -> bool {
    step.stage.op.category() == Category::Convolution
}
