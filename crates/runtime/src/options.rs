//! Where and how a model runs.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use bloomery_checkpoint::internal::Encoding;
use bloomery_checkpoint::{FloatType, Format, Model};
use serde::{Serialize, Serializer};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Device {
    #[default]
    Cpu,
    Cuda,
    /// Plain f32 with no fusions, sharing no kernel with the others.
    Reference,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Reference => "reference",
        })
    }
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let all = [Self::Cpu, Self::Cuda, Self::Reference];
        all.into_iter()
            .find(|device| device.to_string() == name)
            .ok_or("expected cpu, cuda or reference")
    }
}

/// What becomes of the input of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activations {
    Float,
    /// It is quantized as the checkpoint asks.
    AsStated,
    /// Before quantized weights it is rounded to 8 bits, which integer kernels then multiply.
    Int8,
}

/// The build decisions, each of which can be switched alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decisions {
    pub qkv: bool,
    pub gate_up: bool,
    pub epilogues: usize,
    pub quantize_activations: Activations,
}

impl Decisions {
    /// Each decision for `--help`.
    pub const HELP: &str = "\
fuse.qkv=on|off              one matmul for q, k and v [default: on]
fuse.gate_up=on|off          one matmul for gate and up [default: on]
fuse.epilogues=N             at most N of bias, activation and residual fused into a matmul [default: 0 on cpu, 2 on cuda]
quantize.activations=off|on|int8  on simulates the activation quantization in the checkpoint's config; int8 rounds the input of quantized weights to 8 bits, which is faster [default: off, but int8 for a quantized GGUF in run and bench on the cpu]";

    fn of(device: Device) -> Self {
        let fused = device != Device::Reference;
        // Epilogues save little on the CPU, and without them a trace holds every stage.
        let epilogues = if device == Device::Cuda { 2 } else { 0 };
        Self { qkv: fused, gate_up: fused, epilogues, quantize_activations: Activations::Float }
    }

    fn set(&mut self, setting: &str) -> Result<(), &'static str> {
        let (key, value) = setting.split_once('=').ok_or("expected KEY=VALUE")?;
        let switch = || match value {
            "on" | "true" | "1" => Ok(true),
            "off" | "false" | "0" => Ok(false),
            _ => Err("expected on or off"),
        };
        match key {
            "fuse.qkv" => self.qkv = switch()?,
            "fuse.gate_up" => self.gate_up = switch()?,
            "fuse.epilogues" => self.epilogues = value.parse().map_err(|_| "expected a count")?,
            "quantize.activations" => {
                self.quantize_activations = match switch() {
                    Ok(true) => Activations::AsStated,
                    Ok(false) => Activations::Float,
                    Err(_) if value == "int8" => Activations::Int8,
                    Err(_) => return Err("expected off, on or int8"),
                }
            }
            _ => {
                return Err(
                    "the keys are fuse.qkv, fuse.gate_up, fuse.epilogues and quantize.activations",
                );
            }
        }
        Ok(())
    }

    /// Each key with its value, as `--set` takes them.
    fn listed(&self) -> [(&'static str, String); 4] {
        let switch = |on| if on { "on" } else { "off" }.to_owned();
        let activations = match self.quantize_activations {
            Activations::Int8 => "int8".into(),
            other => switch(other == Activations::AsStated),
        };
        [
            ("fuse.qkv", switch(self.qkv)),
            ("fuse.gate_up", switch(self.gate_up)),
            ("fuse.epilogues", self.epilogues.to_string()),
            ("quantize.activations", activations),
        ]
    }
}

impl fmt::Display for Decisions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.listed().map(|(key, value)| format!("{key}={value}")).join(" "))
    }
}

impl Serialize for Decisions {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        BTreeMap::from(self.listed()).serialize(serializer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Options {
    pub device: Device,
    /// The activations' type. `None` is f32 on the CPU, and the model's own type on CUDA.
    pub dtype: Option<FloatType>,
    pub(crate) decisions: Decisions,
}

impl Options {
    pub fn new(device: Device) -> Self {
        Self { device, dtype: None, decisions: Decisions::of(device) }
    }

    /// Changes one decision, given as `KEY=VALUE`.
    pub fn set(&mut self, setting: &str) -> Result<()> {
        let refuse =
            |problem: &str| Error::Decision { setting: setting.into(), problem: problem.into() };
        self.decisions.set(setting).map_err(refuse)?;
        let Decisions { qkv, gate_up, epilogues, .. } = self.decisions;
        if self.device == Device::Reference && (qkv || gate_up || epilogues > 0) {
            return Err(refuse("the reference backend has no fusions"));
        }
        Ok(())
    }
}

/// The methods of [`Options`] that are not public API.
pub trait OptionsExt {
    fn decisions(&self) -> &Decisions;
    fn decisions_mut(&mut self) -> &mut Decisions;
    /// Rounds activations to 8 bits where llama.cpp does: before GGUF's blocks, on the CPU.
    fn favour_speed(&mut self, model: &Model);
    /// The type that `model`'s activations will have.
    fn dtype_for(&self, model: &Model) -> FloatType;
}

impl OptionsExt for Options {
    fn decisions(&self) -> &Decisions {
        &self.decisions
    }

    fn decisions_mut(&mut self) -> &mut Decisions {
        &mut self.decisions
    }

    fn favour_speed(&mut self, model: &Model) {
        if self.device == Device::Cpu && model.format == Format::Gguf && model.is_quantized() {
            self.decisions.quantize_activations = Activations::Int8;
        }
    }

    fn dtype_for(&self, model: &Model) -> FloatType {
        self.dtype.unwrap_or(match (model.float_type(), model.embedding().encoding) {
            _ if self.device != Device::Cuda => FloatType::F32,
            // GGUF keeps every norm in f32, which would keep the model off the tensor cores.
            (FloatType::F32, Encoding::Dense(stored)) => stored,
            (FloatType::F32, Encoding::Quantized(_)) => FloatType::Bf16,
            (saved, _) => saved,
        })
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new(Device::default())
    }
}
