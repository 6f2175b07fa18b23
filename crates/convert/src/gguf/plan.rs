//! Chooses each tensor's type, and finds what a GGUF file would lose.

use std::collections::{BTreeMap, HashMap};

use bloomery_checkpoint::family::Naming;
use bloomery_checkpoint::format::{Activations, Format, Output};
use bloomery_checkpoint::gguf::{Description, Layout, Type};
use bloomery_checkpoint::{Encoding, FloatType, Model, Module, Role, Targets, Vision, some_of};

use super::codes::{self, INTEGERS};
use super::write::recode;
use crate::write::{differences, read_finite};
use crate::{Action, Error, Options, Plan, Preset, Result, Step};

/// What becomes of the modules that share one tensor.
#[derive(Clone)]
struct Choice {
    kind: Type,
    action: Action,
    /// Why it cannot be exact, where nobody asked for rounding.
    loss: Option<String>,
}

impl Choice {
    fn of(kind: Type, action: Action) -> Self {
        Self { kind, action, loss: None }
    }
}

/// Whether `--to gguf` would lose nothing. It reads scales and zero points, and decodes no weight.
pub fn is_exact(source: &Model) -> bool {
    Planner::new(source, &Options::default()).is_ok_and(|planner| {
        let mut choices = planner.tensors().into_values().map(|modules| planner.choose(&modules));
        planner.description.losses.is_empty()
            && choices.all(|choice| choice.is_ok_and(|choice| choice.loss.is_none()))
    })
}

/// The plan, whatever it loses.
pub fn plan(source: &Model, options: &Options) -> Result<Plan> {
    let planner = Planner::new(source, options)?;
    let choose = |(name, modules): (String, Vec<_>)| Ok((name, planner.choose(&modules)?));
    let choices: HashMap<_, _> =
        planner.tensors().into_iter().map(choose).collect::<Result<_>>()?;
    let (mut steps, mut changed) = (Vec::new(), BTreeMap::<_, [usize; 2]>::new());
    for module in planner.modules() {
        let choice = &choices[&planner.layout.tensor(&module.role)];
        let step = planner.step(module, choice);
        if let Some(why) = choice.loss.as_ref().filter(|_| step.bytes > 0) {
            let (old, _) = read_finite(source, module)?;
            let [count, total] = changed.entry(why).or_default();
            *count +=
                differences(&old, &recode(&old, &step)).iter().map(|row| row.0).sum::<usize>();
            *total += module.role.shape[0] * module.role.shape[1];
        }
        steps.push(step);
    }
    let mut warnings = planner.warnings(&steps)?;
    let Description { metadata, settings, losses, warnings: more, .. } = planner.description;
    warnings.extend(more);
    let changed = changed
        .into_iter()
        .map(|(why, [count, total])| format!("{count} of {total} weights change: {why}"));
    let losses: Vec<_> = changed.chain(losses).collect();
    Ok(Plan {
        format: Format::Gguf,
        steps,
        losses,
        warnings,
        naming: Naming::of(source.naming.family.written_as()),
        settings,
        config: metadata,
        output: Output::new(Format::Gguf, &[], None),
        stored: Vec::new(),
        activation_scales: BTreeMap::new(),
        shard_bytes: usize::MAX,
    })
}

struct Planner<'a> {
    source: &'a Model,
    options: &'a Options,
    description: Description,
    layout: Layout,
    /// The type that `--quantize` asks for.
    asked: Option<Type>,
    targets: [Targets; 2],
}

impl<'a> Planner<'a> {
    fn new(source: &'a Model, options: &'a Options) -> Result<Self> {
        let asked = match options.quantize {
            None => None,
            Some(Preset::Q8_0) => Some(Type::Q8_0),
            Some(Preset::Q4_0) => Some(Type::Q4_0),
            Some(_) => {
                return Err(Error::refused(
                    "that `--quantize` scheme is not one of GGUF's",
                    "choose Q8_0 or Q4_0, or quantize to a folder and convert that",
                ));
            }
        };
        let mut description = Description::new(source)?;
        let dropped: Vec<_> = source.activation_scales()?.into_keys().collect();
        if !dropped.is_empty() {
            description.losses.push(format!(
                "calibrated activation scales are dropped: {}",
                some_of(&dropped, 2)
            ));
        }
        let layout = Layout::new(source, &description.settings)?;
        let targets = [Targets::of(&options.targets)?, Targets::of(&options.ignore)?];
        Ok(Self { source, options, description, layout, asked, targets })
    }

    fn modules(&self) -> impl Iterator<Item = &'a Module> {
        self.source.modules().iter().filter(|module| !Vision::owns(&module.role.name))
    }

    fn tensors(&self) -> BTreeMap<String, Vec<&'a Module>> {
        let mut tensors = BTreeMap::<_, Vec<_>>::new();
        self.modules().for_each(|module| {
            tensors.entry(self.layout.tensor(&module.role)).or_default().push(module)
        });
        tensors
    }

    /// Whether `--quantize` takes the tensor of these modules.
    fn is_targeted(&self, modules: &[&Module]) -> Result<bool> {
        let mut found = [self.options.targets.is_empty(), false];
        for Module { role, .. } in modules {
            let stored = self.source.naming.locate(role, &self.source.settings).0.name;
            for (found, targets) in found.iter_mut().zip(&self.targets) {
                *found |= targets.find(&[&role.name, &stored], role.class)?.is_some();
            }
        }
        Ok(is_matrix(&modules[0].role) && found == [true, false])
    }

    fn choose(&self, modules: &[&Module]) -> Result<Choice> {
        let Module { role, encoding, .. } = modules[0];
        let in_blocks = role.shape[1].is_multiple_of(Type::Q8_0.block_len());
        let alike = modules.iter().all(|module| module.encoding == *encoding);
        if let Some(kind) = self.asked.filter(|_| in_blocks)
            && self.is_targeted(modules)?
        {
            // As in llama.cpp, the head keeps more bits than the rest.
            let is_head = modules.iter().any(|module| module.role.name == Role::HEAD);
            let kind = if is_head { Type::Q8_0 } else { kind };
            let action =
                if alike && *encoding == kind.encoding() { Action::Copy } else { Action::Quantize };
            return Ok(Choice::of(kind, action));
        }
        if !is_matrix(role)
            || !in_blocks
            || modules.iter().any(|module| module.encoding.scheme().is_none())
        {
            let own = if alike && encoding.scheme().is_none() {
                encoding.float_type()
            } else {
                FloatType::F32
            };
            // llama.cpp takes norms and routers in f32 alone.
            let dtype =
                if is_matrix(role) { self.options.dtype.unwrap_or(own) } else { FloatType::F32 };
            let action = match dtype {
                _ if alike && *encoding == Encoding::Dense(dtype) => Action::Copy,
                FloatType::F32 => Action::Widen,
                _ => Action::Round,
            };
            return Ok(Choice::of(dtype.into(), action));
        }
        match Type::of(*encoding).filter(|_| alike) {
            Some(own) => Ok(Choice::of(own, Action::Copy)),
            None => self.move_codes(modules),
        }
    }

    fn move_codes(&self, modules: &[&Module]) -> Result<Choice> {
        let requantize =
            |why| Ok(Choice { loss: Some(why), ..Choice::of(Type::Q8_0, Action::Quantize) });
        let (mut widest, mut exact) = (None::<Type>, true);
        for module in modules {
            let weight = self.source.weight(&module.role.name)?;
            let weight = weight.quantized().expect("floats are chosen for before this");
            let kind = match codes::holder(weight) {
                Ok(kind) => kind,
                Err(why) => return requantize(why),
            };
            let both = [kind, widest.unwrap_or(kind)];
            if both[0] != both[1] && !both.iter().all(|kind| INTEGERS.contains(kind)) {
                return requantize("modules that share a GGUF tensor have unlike codes".into());
            }
            widest = both.into_iter().max_by_key(|kind| kind.row_bytes(weight.shape[1]));
            exact &= codes::keeps_scales(weight, kind);
        }
        let action = if exact { Action::Copy } else { Action::Rescale };
        let loss = (!exact).then(|| "GGUF rounds scales to f16".into());
        Ok(Choice { kind: widest.expect("a tensor has a module"), action, loss })
    }

    fn step(&self, module: &Module, choice: &Choice) -> Step {
        let role @ Role { shape: [rows, columns], .. } = &module.role;
        let target = Module {
            encoding: choice.kind.encoding(),
            bias_type: module.bias_type.map(|_| FloatType::F32),
            activations: Activations::default(),
            stored_as: self.layout.tensor(role),
            ..module.clone()
        };
        let bytes = match self.description.settings.tied && role.name == Role::HEAD {
            true => 0,
            false => {
                rows * choice.kind.row_bytes(*columns)
                    + usize::from(role.bias) * Type::F32.row_bytes(*rows)
            }
        };
        Step { source: module.clone(), target, action: choice.action, bytes, quantizer: None }
    }

    fn warnings(&self, steps: &[Step]) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        if self.asked.is_some() && steps.iter().all(|step| step.target.encoding.scheme().is_none())
        {
            let hint = "GGUF quantizes rows whose length is a multiple of 32; check `--targets` and `--ignore`";
            return Err(Error::refused("there is nothing to quantize", hint));
        }
        let is_ragged = |step: &&Step| {
            let wanted = self.asked.is_some() || step.source.encoding.scheme().is_some();
            wanted
                && is_matrix(&step.source.role)
                && !step.source.role.shape[1].is_multiple_of(Type::Q8_0.block_len())
        };
        let ragged: Vec<_> =
            steps.iter().filter(is_ragged).map(|step| &step.source.role.name).collect();
        if !ragged.is_empty() {
            warnings.push(format!(
                "rows that are not whole blocks of 32 are written as floats: {}",
                some_of(&ragged, 2)
            ));
        }
        if self.asked.is_some()
            && steps.iter().any(|step| {
                step.action == Action::Quantize && step.source.encoding.scheme().is_some()
            })
        {
            warnings.push(
                "the source is already quantized, so its error and the new one add up".into(),
            );
        }
        if self.source.kv_cache_scheme().is_some()
            || self.modules().any(|module| !module.activations.is_empty())
        {
            warnings.push(
                "the source says how engines should quantize activations, and GGUF cannot".into(),
            );
        }
        Ok(warnings)
    }
}

/// Whether it is the embedding, the head or a projection, and not a norm or a router.
fn is_matrix(role: &Role) -> bool {
    role.is_projection() || [Role::EMBEDDING, Role::HEAD].contains(&role.name.as_str())
}
