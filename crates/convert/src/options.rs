//! What the user asked for.

use std::path::PathBuf;
use std::str::FromStr;

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::format::Format;
use serde::Serialize;

/// A quantization scheme, by the name that users know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Preset {
    /// 4-bit integers in groups, symmetric about zero.
    W4A16,
    /// 4-bit integers in groups, each with a zero point.
    #[serde(rename = "W4A16_ASYM")]
    W4A16Asym,
    /// GGUF's 8-bit integers, in blocks of 32.
    Q8_0,
    /// GGUF's 4-bit integers, in blocks of 32.
    Q4_0,
}

impl FromStr for Preset {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_uppercase().as_str() {
            "W4A16" => Ok(Self::W4A16),
            "W4A16_ASYM" => Ok(Self::W4A16Asym),
            "Q8_0" => Ok(Self::Q8_0),
            "Q4_0" => Ok(Self::Q4_0),
            _ => Err("expected W4A16 or W4A16_ASYM, or for GGUF Q8_0 or Q4_0"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// Round to nearest.
    #[default]
    Rtn,
}

impl FromStr for Method {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        if name == "rtn" { Ok(Self::Rtn) } else { Err("expected rtn") }
    }
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Options {
    /// The default is the source's format, or compressed-tensors for a float source to quantize.
    pub to: Option<Format>,
    /// The type of the tensors that stay floats.
    pub dtype: Option<FloatType>,
    pub quantize: Option<Preset>,
    pub group_size: usize,
    pub method: Method,
    /// The modules to quantize. With none, every Linear but the head.
    pub targets: Vec<String>,
    pub ignore: Vec<String>,
    pub allow_lossy: bool,
    /// Whether to prove the result.
    pub verify: bool,
    /// An independent trace that the proof also compares with.
    #[serde(skip)]
    pub reference: Option<PathBuf>,
    /// Whether to replace a model that is already at the output path.
    #[serde(skip)]
    pub force: bool,
    /// How the proof runs the result.
    #[serde(skip)]
    pub run: bloomery_runtime::Options,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            to: None,
            dtype: None,
            quantize: None,
            group_size: 128,
            method: Method::Rtn,
            targets: Vec::new(),
            ignore: Vec::new(),
            allow_lossy: false,
            verify: true,
            reference: None,
            force: false,
            run: bloomery_runtime::Options::default(),
        }
    }
}
