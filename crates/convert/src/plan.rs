//! Decides what becomes of each module before anything is written, and refuses any loss that the
//! user has not consented to.

use std::collections::BTreeMap;

use bloomery_checkpoint::container::Spec;
use bloomery_checkpoint::format::{Activations, Format};
use bloomery_checkpoint::json::Object;
use bloomery_checkpoint::{
    Class, Code, Encoding, FloatType, Granularity, Model, Module, Role, Scheme, Settings, Targets,
    Tensor, some_of,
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
    /// Its tensors in the output, the bias last. A tied head has none.
    pub(crate) specs: Vec<Spec>,
    /// What the quantizer is to make, before the format restates it.
    pub(crate) quantizer: Option<Scheme>,
}

impl Step {
    /// Its size in the output.
    pub fn bytes(&self) -> usize {
        self.specs.iter().map(Spec::bytes).sum()
    }
}

#[derive(Debug)]
#[non_exhaustive]
pub struct Plan {
    pub format: Format,
    pub steps: Vec<Step>,
    /// What `allow_lossy` has allowed.
    pub losses: Vec<String>,
    pub warnings: Vec<String>,
    pub(crate) settings: Settings,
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
        plan.write_config(source, dtype.unwrap_or(source.float_type()))?;
        Ok(plan)
    }

    /// For each module, the preset to quantize it with.
    fn choose(&mut self, source: &Model, options: &Options) -> Result<Vec<Option<Preset>>> {
        let Some(preset) = options.quantize else { return Ok(vec![None; source.modules().len()]) };
        let matches = |targets: &Targets, module: &Module| {
            // A tied head is stored as the embedding, but does not answer to that name.
            let stored = if source.settings.tied { &module.role.name } else { &module.stored_as };
            let names = [module.role.name.as_str(), stored];
            Ok::<_, Error>(
                module.role.class != Class::Norm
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
            let by_default = module.role.class == Class::Linear && module.role.name != Role::HEAD;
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
                    code: Code::Int(4),
                    granularity: Granularity::Group(group_size),
                    scale_type: dtype.unwrap_or(source.float_type()),
                    zero_point: preset == Preset::W4A16Asym,
                    group_index: false,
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
        let mut specs = self.format.specs(&target);
        let bias = |dtype: FloatType| {
            Spec::new(format!("{}.bias", module.role.name), dtype.dtype(), &module.role.shape[..1])
        };
        specs.extend(target.bias_type.map(bias));
        Ok(Step {
            source: module.clone(),
            target,
            action,
            specs,
            quantizer: chosen.filter(|_| action == Action::Quantize),
        })
    }

    /// Loaders can share only a float embedding, so a pair that is anything else is written twice.
    fn tie(&mut self) {
        let [embedding, .., head] = &mut self.steps[..] else { return };
        if !self.settings.tied {
            return;
        }
        if embedding.target.encoding == head.target.encoding
            && head.target.encoding.scheme().is_none()
        {
            head.specs.clear();
        } else {
            self.settings.tied = false;
            self.warnings.push(
                "the head is no longer tied to the embedding, as one of them is quantized".into(),
            );
        }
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
        source.family.write_config(&self.settings, &mut self.config);
        for key in ["dtype", "torch_dtype"] {
            self.config.insert(key.into(), dtype.torch_name().into());
        }
        let modules: Vec<_> = self.steps.iter().map(|step| step.target.clone()).collect();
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
