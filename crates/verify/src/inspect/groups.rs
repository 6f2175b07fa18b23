//! Sorts a model's modules into groups that have the same format, and adds up the size of each.

use bloomery_checkpoint::internal::generic::{Kind, holds_experts};
use bloomery_checkpoint::internal::{Class, Entry, Module, Of, Role, StageKind, Weights};

use super::report::Group;
use crate::phrase;

/// The modules with tensors of their own: a tied head that is not stored is left out.
pub fn stored(model: Weights<'_>) -> impl Iterator<Item = &Module> {
    let shared = model.model().is_some_and(|model| model.shares_embedding());
    model.modules().iter().filter(move |module| !(shared && module.role.kind() == StageKind::Head))
}

pub fn of(model: Weights) -> Vec<Group> {
    let of_module = |module: &Module| {
        let role = &module.role;
        let (part, encoding) = match model.of {
            Of::Known(model) => (part(role), phrase::encoding(model, module)),
            Of::Generic(all) => (part_of_kind(role, all.kind(module)), module.encoding.to_string()),
        };
        Group {
            part,
            encoding,
            activations: activations(module),
            config_group: module.group.clone(),
            modules: 1,
            weights: role.shape[0] * role.shape[1] + usize::from(role.bias) * role.outputs(),
            bytes: model.bytes(&role.name),
            bits_per_weight: 0.0,
        }
    };
    let others = if let Of::Generic(all) = model.of { &all.others[..] } else { &[] };
    let others = others.iter().filter(|entry| entry.bytes > 0).map(|entry| of_tensor(entry));
    let mut groups: Vec<Group> = Vec::new();
    for new in stored(model).map(of_module).chain(others) {
        let alike = |old: &Group| {
            (old.part, &old.encoding, &old.activations, &old.config_group)
                == (new.part, &new.encoding, &new.activations, &new.config_group)
        };
        match groups.iter().position(alike).map(|index| &mut groups[index]) {
            Some(group) => {
                group.modules += 1;
                group.weights += new.weights;
                group.bytes += new.bytes;
            }
            None => groups.push(new),
        }
    }
    for group in &mut groups {
        group.bits_per_weight = 8.0 * group.bytes as f64 / group.weights as f64;
    }
    groups.sort_by_key(|group| PARTS.iter().position(|&part| part == group.part));
    groups
}

const PARTS: [&str; 11] = [
    "vision",
    "towers",
    "embedding",
    "attention",
    "linear",
    "routers",
    "experts",
    "mlp",
    "norms",
    "head",
    "other",
];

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

/// With no family, names and shapes tell fewer parts apart.
fn part_of_kind(role: &Role, kind: Kind) -> &'static str {
    match kind {
        _ if role.place.in_tower => "towers",
        _ if role.place.expert.is_some() => "experts",
        Kind::Linear | Kind::StateSpace | Kind::Conv1D | Kind::Entangled => "linear",
        Kind::Embedding => "embedding",
        Kind::Router => "routers",
        Kind::Head => "head",
        Kind::Other | Kind::Doubtful => "other",
    }
}

fn of_tensor(entry: &Entry) -> Group {
    Group {
        part: if holds_experts(entry) { "experts" } else { "other" },
        encoding: entry.describe(),
        activations: None,
        config_group: None,
        modules: 1,
        weights: entry.shape.iter().product(),
        bytes: entry.bytes,
        bits_per_weight: 0.0,
    }
}

fn activations(module: &Module) -> Option<String> {
    let input = module.activations.input.as_ref()?;
    let kind = if input["type"] == "float" { "fp" } else { "int" };
    let fixed = input["dynamic"].is_null() || input["dynamic"] == false;
    let bits = input["num_bits"].as_u64().unwrap_or(8);
    Some(format!("{} {kind}{bits}", if fixed { "static" } else { "dynamic" }))
}
