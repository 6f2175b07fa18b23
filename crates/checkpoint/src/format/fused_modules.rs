//! The modules into which vLLM and SGLang fuse stored ones. They match a quantization config against
//! the fused name, and give all the parts one scheme.

use std::collections::HashMap;

use super::output::is_presumed_quantized;
use crate::{Module, Role, StageKind};

/// The kinds that run as one Linear, and its name.
const FUSED: [(&[StageKind], &str); 6] = [
    (&StageKind::QKV, "qkv_proj"),
    (&StageKind::GATE_UP, "gate_up_proj"),
    (&StageKind::SHARED_GATE_UP, "gate_up_proj"),
    (&[StageKind::QueryDown, StageKind::KvDown], "fused_qkv_a_proj"),
    (&[StageKind::DeltaQkv, StageKind::DeltaGate], "in_proj_qkvz"),
    (&[StageKind::DeltaBeta, StageKind::DeltaDecay], "in_proj_ba"),
];

/// Projections that read one input, such as a layer's q, k and v, or all of a layer's experts.
pub struct FusedModule<'a> {
    pub name: String,
    pub parts: Vec<&'a Module>,
}

impl<'a> FusedModule<'a> {
    /// Those of the decoder, in order. `modules` have their stored names, so a module that is
    /// stored fused is a single part, and is left out.
    pub fn all(modules: impl IntoIterator<Item = &'a Module>) -> Vec<Self> {
        let (mut all, mut places) = (Vec::new(), HashMap::new());
        for module in modules {
            let Some(name) = fused_name(&module.role) else { continue };
            let place = *places.entry(name.clone()).or_insert_with(|| {
                all.push(Self { name, parts: Vec::new() });
                all.len() - 1
            });
            all[place].parts.push(module);
        }
        all.retain(|fused| fused.parts.len() > 1);
        all
    }

    /// The kinds that run as one Linear with `kind`, itself included. Empty if it runs alone.
    pub fn kinds(kind: StageKind) -> &'static [StageKind] {
        FUSED.iter().map(|fused| fused.0).find(|kinds| kinds.contains(&kind)).unwrap_or_default()
    }

    pub fn holds_experts(&self) -> bool {
        self.parts[0].role.place.expert.is_some()
    }

    /// What `describe` says of every part, if it says the same of each.
    pub fn shared<T: PartialEq>(&self, describe: impl Fn(&'a Module) -> T) -> Option<T> {
        let first = describe(self.parts[0]);
        self.parts.iter().all(|part| describe(part) == first).then_some(first)
    }
}

fn fused_name(role: &Role) -> Option<String> {
    let parent = role.name.rsplit_once('.').filter(|_| is_presumed_quantized(role))?.0;
    // The parent of a projection is one expert.
    if role.place.expert.is_some() {
        return Some(parent.rsplit_once('.')?.0.into());
    }
    let (_, fused) = FUSED.iter().find(|fused| fused.0.contains(&role.kind()))?;
    Some(format!("{parent}.{fused}"))
}
