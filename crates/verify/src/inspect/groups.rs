//! Sorts a model's modules into groups that have the same format, and adds up the size of each.

use bloomery_checkpoint::Model;
use bloomery_checkpoint::internal::{Class, Module, Role, StageKind};

use super::report::Group;
use crate::phrase;

/// The modules with tensors of their own: a tied head that is not stored is left out.
pub fn stored(model: &Model) -> impl Iterator<Item = &Module> {
    let shared = model.shares_embedding();
    model.modules().iter().filter(move |module| !(shared && module.role.kind() == StageKind::Head))
}

pub fn of(model: &Model) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    for module in stored(model) {
        let role = &module.role;
        let new = Group {
            part: part(role),
            encoding: phrase::encoding(model, module),
            activations: activations(module),
            config_group: module.group.clone(),
            modules: 0,
            weights: 0,
            bytes: 0,
            bits_per_weight: 0.0,
        };
        let alike = |old: &Group| {
            (old.part, &old.encoding, &old.activations, &old.config_group)
                == (new.part, &new.encoding, &new.activations, &new.config_group)
        };
        let index = groups.iter().position(alike).unwrap_or(groups.len());
        groups.extend((index == groups.len()).then_some(new));
        let group = &mut groups[index];
        group.modules += 1;
        group.weights += role.shape[0] * role.shape[1] + usize::from(role.bias) * role.outputs();
        group.bytes += model.ledger.bytes.get(&role.name).unwrap_or(&0);
        group.bits_per_weight = 8.0 * group.bytes as f64 / group.weights as f64;
    }
    groups.sort_by_key(|group| PARTS.iter().position(|&part| part == group.part));
    groups
}

const PARTS: [&str; 8] =
    ["vision", "embedding", "attention", "routers", "experts", "mlp", "norms", "head"];

fn part(role: &Role) -> &'static str {
    use StageKind::*;
    match role.kind() {
        _ if role.place.in_tower => "vision",
        _ if role.class == Class::Embedding => "embedding",
        _ if role.class == Class::Norm => "norms",
        _ if role.place.expert.is_some() => "experts",
        Head => "head",
        Router => "routers",
        Gate | Up | Down => "mlp",
        _ => "attention",
    }
}

fn activations(module: &Module) -> Option<String> {
    let input = module.activations.input.as_ref()?;
    let kind = if input["type"] == "float" { "fp" } else { "int" };
    let fixed = input["dynamic"].is_null() || input["dynamic"] == false;
    let bits = input["num_bits"].as_u64().unwrap_or(8);
    Some(format!("{} {kind}{bits}", if fixed { "static" } else { "dynamic" }))
}
