//! Decides what becomes of each module before anything is written, and refuses any loss that the
//! user has not consented to.

use std::collections::BTreeMap;
use std::ops::Range;

use bloomery_checkpoint::container::Spec;
use bloomery_checkpoint::family::Naming;
use bloomery_checkpoint::format::{Activations, Format};
use bloomery_checkpoint::json::Object;
use bloomery_checkpoint::{
    Code, Encoding, FloatType, Granularity, Model, Module, Role, Scheme, Settings, Targets, Tensor,
    some_of,
};
use serde::Serialize;

use crate::{Error, Options, Preset, Result};

/// The shard size that the hub's tools have long used.
const SHARD_BYTES: usize = 5_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Action {
    /// The floats or codes move as they are.
    Copy,
    /// The values are decoded, and stored in a float type that holds every one of them.
    Widen,
    /// The values are rounded to a float type.
    Round,
    /// The codes move as they are, but their scales are rounded.
    Rescale,
    Quantize,
}

impl Action {
    /// Whether the decoded weights are sure to be the same, bit for bit.
    pub fn is_exact(self) -> bool {
        matches!(self, Self::Copy | Self::Widen)
    }
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Step {
    pub source: Module,
    pub target: Module,
    pub action: Action,
    /// Its share of the output. A tied head has none.
    pub bytes: usize,
    /// What the quantizer is to make, before the format restates it.
    pub(crate) quantizer: Option<Scheme>,
}

/// A module of the output, which may fuse several roles.
#[derive(Debug)]
pub(crate) struct Stored {
    /// With its stored name and whole shape.
    pub module: Module,
    /// The steps that make its rows.
    pub steps: Range<usize>,
    /// Its tensors, the bias last. A tied head has none.
    pub specs: Vec<Spec>,
}

impl Stored {
    pub fn bytes(&self) -> usize {
        self.specs.iter().map(Spec::bytes).sum()
    }
}

#[non_exhaustive]
pub struct Plan {
    pub format: Format,
    pub steps: Vec<Step>,
    /// What `allow_lossy` has allowed.
    pub losses: Vec<String>,
    pub warnings: Vec<String>,
    pub(crate) settings: Settings,
    pub(crate) naming: Naming,
    pub(crate) stored: Vec<Stored>,
    pub(crate) activation_scales: BTreeMap<String, Tensor>,
    pub(crate) config: Object,
    pub(crate) shard_bytes: usize,
}

impl Plan {
    pub fn new(source: &Model, options: &Options) -> Result<Self> {
        let format = match (options.to, options.quantize, source.format) {
            (Some(Format::Dense), Some(_), _) => {
                return Err(Error::refused(
                    "`--to dense` cannot hold what `--quantize` makes",
                    "leave one of them out",
                ));
            }
            (Some(format), ..) => format,
            (None, Some(_), Format::Dense) => Format::CompressedTensors,
            (None, _, format) => format,
        };
        let mut plan = Self {
            format,
            steps: Vec::new(),
            losses: Vec::new(),
            warnings: Vec::new(),
            settings: source.settings.clone(),
            naming: source.naming.written(&source.settings),
            stored: Vec::new(),
            activation_scales: source.activation_scales()?,
            config: source.config.clone(),
            shard_bytes: SHARD_BYTES,
        };
        let chosen = plan.choose(source, options)?;
        // Dequantized weights are f32, and a checkpoint is loaded in one type.
        let dequantizing = format == Format::Dense
            && source.modules().iter().any(|m| m.encoding.scheme().is_some());
        let dtype = options.dtype.or(dequantizing.then_some(FloatType::F32));
        for (module, quantize) in source.modules().iter().zip(chosen) {
            let step = plan.step(
                source,
                module,
                dtype,
                quantize.map(|preset| (preset, options.group_size)),
            )?;
            plan.steps.push(step);
        }
        if format != Format::Dense && source.format == Format::Dense && options.quantize.is_none() {
            let problem = format!("`--to {format}` stores quantized weights, and these are floats");
            return Err(Error::refused(problem, "add `--quantize W4A16_ASYM`"));
        }
        plan.tie();
        plan.find_losses(source)?;
        if let (Some(loss), false) = (plan.losses.first(), options.allow_lossy) {
            let hint =
                "`--to compressed-tensors` keeps everything; `--allow-lossy` accepts the loss";
            return Err(Error::refused(
                format!("converting to {format} would not be exact: {loss}"),
                hint,
            ));
        }
        plan.lay_out()?;
        plan.write_config(source, dtype.unwrap_or(source.float_type()))?;
        Ok(plan)
    }

    /// For each module, the preset to quantize it with.
    fn choose(&mut self, source: &Model, options: &Options) -> Result<Vec<Option<Preset>>> {
        let Some(preset) = options.quantize else { return Ok(vec![None; source.modules().len()]) };
        let matches = |targets: &Targets, module: &Module| {
            let stored = source.naming.locate(&module.role, &source.settings).0.name;
            let names = [module.role.name.as_str(), &stored];
            Ok::<_, Error>(
                module.role.class.is_quantizable()
                    && targets.find(&names, module.role.class)?.is_some(),
            )
        };
        for target in options.targets.iter().chain(&options.ignore) {
            let alone = Targets::of(std::slice::from_ref(target))?;
            let found = source
                .modules()
                .iter()
                .map(|module| matches(&alone, module))
                .collect::<Result<Vec<_>>>()?;
            if !found.contains(&true) {
                self.warnings.push(format!("`{target}` matches no Linear or Embedding"));
            }
        }
        let (targets, ignore) = (Targets::of(&options.targets)?, Targets::of(&options.ignore)?);
        let mut chosen = Vec::new();
        for module in source.modules() {
            let by_default = module.role.is_projection();
            let targeted =
                if options.targets.is_empty() { by_default } else { matches(&targets, module)? };
            chosen.push((targeted && !matches(&ignore, module)?).then_some(preset));
        }
        let quantized = || {
            source
                .modules()
                .iter()
                .zip(&chosen)
                .filter_map(|(module, chosen)| chosen.map(|_| module))
        };
        if quantized().next().is_none() {
            let hint = "a target is a full module name, a class (`Linear`, `Embedding`), or a regex that \
                        matches from the start of the name, such as `re:.*q_proj`";
            return Err(Error::refused(
                "`--targets` and `--ignore` leave nothing to quantize",
                hint,
            ));
        }
        if quantized().any(|module| module.encoding.scheme().is_some()) {
            self.warnings.push(
                "the source is already quantized, so its error and the new one add up".into(),
            );
        }
        check_group_size(
            &quantized().map(|module| &module.role).collect::<Vec<_>>(),
            options.group_size,
        )?;
        Ok(chosen)
    }

    fn step(
        &self,
        source: &Model,
        module: &Module,
        dtype: Option<FloatType>,
        quantize: Option<(Preset, usize)>,
    ) -> Result<Step> {
        let adapt = |scheme| {
            self.format.adapt(&module.role, scheme).map_err(|reason| {
                let problem =
                    format!("`{}` cannot be stored as {}: {reason}", module.role.name, self.format);
                Error::refused(
                    problem,
                    "`--to compressed-tensors` and `--to dense` hold it exactly",
                )
            })
        };
        let mut target = Module {
            bias_type: module.bias_type.map(|own| dtype.unwrap_or(own)),
            ..module.clone()
        };
        let mut action = Action::Copy;
        match (quantize, module.encoding, dtype) {
            (Some((preset, group_size)), ..) => {
                let scheme = Scheme {
                    zero_point: preset == Preset::W4A16Asym,
                    ..Scheme::new(
                        Code::Int(4),
                        Granularity::Group(group_size),
                        dtype.unwrap_or(source.float_type()),
                    )
                };
                (target.encoding, target.activations) =
                    (Encoding::Quantized(scheme), Activations::default());
                action = Action::Quantize;
            }
            (None, Encoding::Quantized(_), _) if self.format != Format::Dense => {}
            (None, encoding, Some(dtype)) if encoding != Encoding::Dense(dtype) => {
                target.encoding = Encoding::Dense(dtype);
                action = if dtype == FloatType::F32 { Action::Widen } else { Action::Round };
            }
            _ => {}
        }
        let chosen = target.encoding.scheme();
        if let Some(scheme) = chosen {
            target.encoding = Encoding::Quantized(adapt(scheme)?);
        }
        if self.format != Format::CompressedTensors {
            target.activations = Activations::default();
        }
        Ok(Step {
            source: module.clone(),
            target,
            action,
            bytes: 0,
            quantizer: chosen.filter(|_| action == Action::Quantize),
        })
    }

    /// Loaders can share only a float embedding, so a pair that is anything else is written twice.
    fn tie(&mut self) {
        let encoding = |name| {
            self.steps
                .iter()
                .find(|step| step.target.role.name == name)
                .map(|step| step.target.encoding)
        };
        let (embedding, head) = (encoding(Role::EMBEDDING), encoding(Role::HEAD));
        if self.settings.tied && (embedding != head || head.and_then(Encoding::scheme).is_some()) {
            self.settings.tied = false;
            self.warnings.push(
                "the head is no longer tied to the embedding, as one of them is quantized".into(),
            );
        }
    }

    /// Gives each role its stored name, and joins those that the output's family fuses.
    fn lay_out(&mut self) -> Result<()> {
        for (index, step) in self.steps.iter_mut().enumerate() {
            let (role, _) = self.naming.locate(&step.target.role, &self.settings);
            let module = Module { stored_as: role.name.clone(), role, ..step.target.clone() };
            step.target.stored_as = module.stored_as.clone();
            match self.stored.last_mut().filter(|last| last.module.role == module.role) {
                Some(last)
                    if (last.module.encoding, &last.module.activations)
                        == (module.encoding, &module.activations) =>
                {
                    last.steps.end += 1
                }
                Some(_) => {
                    let problem = format!(
                        "`{}` is one module, but its parts would be stored differently",
                        module.role.name
                    );
                    return Err(Error::refused(problem, "target or ignore it whole, by that name"));
                }
                None => {
                    let bias = |dtype: FloatType| {
                        Spec::new(
                            format!("{}.bias", module.role.name),
                            dtype.dtype(),
                            &[module.role.outputs()],
                        )
                    };
                    let mut specs: Vec<_> = self
                        .format
                        .specs(&module)
                        .into_iter()
                        .chain(module.bias_type.map(bias))
                        .collect();
                    specs.retain(|_| !(self.settings.tied && step.target.role.name == Role::HEAD));
                    self.stored.push(Stored { module, steps: index..index + 1, specs });
                }
            }
            let whole = self.stored.last().expect("added above");
            step.bytes = whole.bytes() * step.target.role.shape[0] / whole.module.role.shape[0];
        }
        Ok(())
    }

    /// The static activation scales, under their stored names.
    pub(crate) fn stored_scales(&self) -> BTreeMap<String, &Tensor> {
        let name = |role: &str| {
            let (owner, suffix) = role.rsplit_once('.').unwrap_or_default();
            let module = self.steps.iter().find(|step| step.target.role.name == owner);
            format!(
                "{}.{suffix}",
                module
                    .map_or_else(|| self.naming.spell(owner), |step| step.target.stored_as.clone())
            )
        };
        self.activation_scales.iter().map(|(role, tensor)| (name(role), tensor)).collect()
    }

    fn find_losses(&mut self, source: &Model) -> Result<()> {
        let (mut changed, mut total) = (0, 0);
        for step in self.steps.iter_mut().filter(|step| step.action == Action::Copy) {
            let scale_type = step.target.encoding.float_type();
            if scale_type == step.source.encoding.float_type() {
                continue;
            }
            let weight = source.weight(&step.source.role.name)?;
            let scales = weight.quantized().map_or(&[][..], |weight| weight.scales());
            let rounded = scales
                .iter()
                .filter(|&&scale| !scale.is_nan() && scale_type.round(scale) != scale)
                .count();
            (changed, total) = (changed + rounded, total + scales.len());
            if rounded > 0 {
                step.action = Action::Rescale;
            }
        }
        if changed > 0 {
            self.losses.push(format!("{changed} of {total} scales change when rounded to f16"));
        }

        let stripped =
            self.steps.iter().filter(|step| step.source.activations != step.target.activations);
        let stripped: Vec<_> = stripped.map(|step| step.source.role.name.as_str()).collect();
        let keeps_cache = self.format == Format::CompressedTensors;
        let is_dropped = |name: &str| {
            !keeps_cache
                || name.rsplit_once('.').is_some_and(|(module, _)| stripped.contains(&module))
        };
        let dropped: Vec<_> =
            self.activation_scales.keys().filter(|name| is_dropped(name)).cloned().collect();
        self.activation_scales.retain(|name, _| !dropped.contains(name));
        if !dropped.is_empty() {
            self.losses.push(format!(
                "calibrated activation scales are dropped: {}",
                some_of(&dropped, 2)
            ));
        } else if !stripped.is_empty() || (!keeps_cache && source.kv_cache_scheme().is_some()) {
            self.warnings.push("the source asks engines to quantize activations on the fly, and the output does not".into());
        }
        Ok(())
    }

    fn write_config(&mut self, source: &Model, dtype: FloatType) -> Result<()> {
        let state_dtype = |config: &mut Object| {
            config
                .extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.torch_name().into())))
        };
        state_dtype(&mut self.config);
        self.config =
            source.naming.write_config(&self.settings, std::mem::take(&mut self.config))?;
        state_dtype(&mut self.config);
        let modules: Vec<_> = self.stored.iter().map(|stored| stored.module.clone()).collect();
        let old = self.config.shift_remove("quantization_config");
        let Some(mut block) = self.format.config(&modules, source.kv_cache_scheme())? else {
            return Ok(());
        };
        if source.format == self.format {
            // A tool's notes stay with the format that they describe.
            let notes = source
                .ledger
                .unknown_keys
                .iter()
                .filter_map(|key| key.strip_prefix("quantization_config."));
            block.extend(
                notes.filter_map(|key| Some((key.to_owned(), old.as_ref()?.get(key)?.clone()))),
            );
        }
        self.config.insert("quantization_config".into(), block.into());
        Ok(())
    }
}

/// Engines' kernels need whole groups.
fn check_group_size(roles: &[&Role], size: usize) -> Result<()> {
    let misfit = |size: usize| roles.iter().find(|role| !role.shape[1].is_multiple_of(size));
    let Some(role) = misfit(size) else { return Ok(()) };
    let fitting: Vec<_> =
        [128, 64, 32, 16].into_iter().filter(|&size| misfit(size).is_none()).collect();
    let hint = match fitting.split_first() {
        Some((best, [])) => format!("`--group-size {best}` fits this model"),
        Some((best, rest)) => {
            let rest: Vec<_> = rest.iter().map(usize::to_string).collect();
            format!("`--group-size {best}` fits this model, as does {}", rest.join(" or "))
        }
        None => "no usual group size fits; leave such modules in floats with `--ignore`".into(),
    };
    Err(Error::refused(
        format!(
            "group size {size} does not divide the {} inputs of `{}`",
            role.shape[1], role.name
        ),
        hint,
    ))
}
