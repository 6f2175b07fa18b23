//! The modules into which vLLM and SGLang fuse stored ones. They match a quantization config against
//! the fused name, and give all the parts one scheme.

use std::collections::HashMap;

use crate::{Module, Role, StageKind};

/// A layer's q, k and v, its gate and up, or all of its experts.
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
    let parent = role.name.rsplit_once('.').filter(|_| role.is_projection())?.0;
    match role.kind() {
        // The parent of a projection is one expert.
        _ if role.place.expert.is_some() => Some(parent.rsplit_once('.')?.0.into()),
        kind if StageKind::QKV.contains(&kind) => Some(format!("{parent}.qkv_proj")),
        kind if StageKind::GATE_UP.contains(&kind) => Some(format!("{parent}.gate_up_proj")),
        _ => None,
    }
}
