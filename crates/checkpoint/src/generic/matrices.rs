//! The matrices of a checkpoint with no family, as the modules that formats and quantizers take.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::kinds::{self, Classes, Evidence, Kind};
use super::stacked::{Slice, Stack};
use super::{Entry, Generic};
use crate::{
    Class, Dense, Encoding, Error, FloatType, FloatTypeExt, Module, Place, Result, Role, StageKind,
    Weight,
};

pub struct Matrices<'a> {
    pub generic: &'a Generic,
    pub classes: Option<&'a Classes>,
    /// The tensors that are none of the modules' weights. Biases are among them.
    pub others: Vec<&'a Entry>,
    modules: Vec<Module>,
    locations: HashMap<String, Location<'a>>,
    /// By module, the stored bytes of its weight.
    pub(crate) bytes: BTreeMap<String, usize>,
}

struct Location<'a> {
    kind: Kind,
    entry: &'a Entry,
    slice: Option<Slice>,
}

impl<'a> Matrices<'a> {
    /// Each expert of `stacks` counts as three modules. Other stacked experts are no modules.
    pub fn new(generic: &'a Generic, classes: Option<&'a Classes>, stacks: &[Stack<'a>]) -> Self {
        let (others, modules, locations, bytes) = Default::default();
        let mut all = Self { generic, classes, others, modules, locations, bytes };
        let evidence = Evidence::of(generic, classes);
        let split: BTreeSet<_> = stacks.iter().map(|stack| &stack.down.name).collect();
        for entry in generic.entries().iter().filter(|entry| !split.contains(&entry.name)) {
            if let Some(stack) = stacks.iter().find(|stack| stack.gate_up.name == entry.name) {
                for (name, shape, entry, slice) in stack.matrices() {
                    let location = Location { kind: Kind::Linear, entry, slice: Some(slice) };
                    all.add(&name, shape, location);
                }
                continue;
            }
            let is_readable = FloatType::of(entry.dtype).is_some() && !entry.shape.contains(&0);
            let module = entry.name.strip_suffix(".weight").filter(|_| is_readable);
            let (Some(module), &[rows, columns]) = (module, &entry.shape[..]) else {
                all.others.push(entry);
                continue;
            };
            match evidence.kind(module, entry) {
                Kind::Other if entry.activations.is_empty() => all.others.push(entry),
                kind => {
                    let shape = if entry.transposed { [columns, rows] } else { [rows, columns] };
                    all.add(module, shape, Location { kind, entry, slice: None });
                }
            }
        }
        // A model that is all tower, such as a vision transformer, is its own decoder.
        if !all.modules.iter().any(|module| module.role.is_projection()) {
            all.modules.iter_mut().for_each(|module| module.role.place.in_tower = false);
        }
        all
    }

    fn add(&mut self, name: &str, shape: [usize; 2], location: Location<'a>) {
        let Location { kind, entry, .. } = location;
        let role = role(name, kind, shape);
        let is_transposed = kind == Kind::Conv1D && entry.scheme.is_some();
        let encoding = match (entry.scheme, &location.slice) {
            (Some(scheme), Some(slice)) => {
                Encoding::Quantized(scheme.of_rows(std::slice::from_ref(&slice.rows)))
            }
            (Some(scheme), None) => Encoding::Quantized(scheme),
            (None, _) => Encoding::Dense(FloatType::of(entry.dtype).expect("modules hold floats")),
        };
        let share = (shape[0] * shape[1]) as f64 / entry.shape.iter().product::<usize>() as f64;
        self.bytes.insert(name.into(), (entry.bytes as f64 * share).round() as usize);
        self.modules.push(Module {
            role: if is_transposed { role.into_transposed() } else { role },
            encoding,
            bias_type: None,
            activations: entry.activations.clone(),
            stored_as: if location.slice.is_some() { entry.name.clone() } else { name.into() },
            group: entry.group.clone(),
        });
        self.locations.insert(name.into(), location);
    }

    pub fn modules(&self) -> &[Module] {
        &self.modules
    }

    pub fn kind(&self, module: &Module) -> Kind {
        self.locations[&module.role.name].kind
    }

    /// Whether `module` is cut from a tensor of stacked experts.
    pub fn is_stacked(&self, module: &Module) -> bool {
        self.locations[&module.role.name].slice.is_some()
    }

    /// The name that transformers gives `module` once it is loaded, as far as that is known.
    pub fn loaded_name(&self, module: &str) -> String {
        let Some(classes) = self.classes else { return super::open::loaded_name(module) };
        let owner = classes.owners.get(&format!("{module}.weight"));
        let owner = owner.filter(|owner| owner.is_linear || owner.is_embedding);
        owner.map_or(module, |owner| &owner.path).into()
    }

    pub fn weight(&self, module: &str) -> Result<Weight> {
        let missing = || Error::tensor(module, "is not a module of this model");
        let Location { entry, slice, .. } = self.locations.get(module).ok_or_else(missing)?;
        let whole = self.generic.matrix(&entry.name)?;
        let Some(Slice { expert, rows, transposed }) = slice else { return Ok(whole) };
        let first = expert * entry.shape[1];
        Ok(match whole {
            Weight::Dense(Dense { dtype, data, shape: [_, columns] }) if *transposed => {
                let (height, stride) = (entry.shape[1], columns * dtype.bytes());
                let own = rows.start * dtype.bytes()..rows.end * dtype.bytes();
                let pieces = (first..first + height).map(|row| &data[row * stride..][own.clone()]);
                let data = pieces.collect::<Vec<_>>().concat().into();
                Weight::Dense(Dense { shape: [height, rows.len()], dtype, data }.transposed())
            }
            whole => {
                let own = first + rows.start..first + rows.end;
                whole.select_rows(std::slice::from_ref(&own))
            }
        })
    }
}

/// A role for the matrix `name`. Engines fuse projections by their names, so those give its place.
pub fn role(name: &str, kind: Kind, shape: [usize; 2]) -> Role {
    let stage = match (kind, kinds::last_segment(name)) {
        (Kind::Embedding, _) => StageKind::Embedding,
        (Kind::Head, _) => StageKind::Head,
        (Kind::Router, _) => StageKind::Router,
        (_, "q_proj" | "query" | "wq") => StageKind::Query,
        (_, "k_proj" | "key" | "wk") => StageKind::Key,
        (_, "v_proj" | "value" | "wv") => StageKind::Value,
        (_, "gate_proj" | "w1") => StageKind::Gate,
        (_, "up_proj" | "w3") => StageKind::Up,
        _ => StageKind::Ffn,
    };
    let place = Place {
        in_tower: kinds::tower_of(name).is_some(),
        layer: kinds::layer_of(name).filter(|_| kind != Kind::Head),
        expert: kinds::expert_of(name),
        kind: stage,
    };
    let class = if kind == Kind::Embedding { Class::Embedding } else { Class::Linear };
    Role::new(name.into(), place, class, shape)
}
