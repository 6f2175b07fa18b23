//! Modules that hold several projections, such as `qkv_proj`.

use std::ops::Range;

use super::{FAMILIES, internvl};
use crate::{Layer, Place, Settings, StageKind};

/// Where a family stores the projection of this kind, in a layer like this, if in a fused module.
pub(super) type Fusing = fn(StageKind, &Layer) -> Option<Part>;

/// One role's outputs within a fused module.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// The last segment of the fused module's name.
    pub module: &'static str,
    /// The fused module's outputs.
    pub width: usize,
    pub ranges: Vec<Range<usize>>,
}

impl Part {
    /// The name of the fused module that holds `role`.
    pub fn beside(&self, role: &str) -> String {
        let parent = role.rsplit_once('.').map_or("", |(parent, _)| parent);
        format!("{parent}.{}", self.module)
    }

    /// The part of a `module` that holds all of q, then k, then v.
    pub(crate) fn of_qkv(module: &'static str, kind: StageKind, layer: &Layer) -> Option<Self> {
        let index = StageKind::QKV.iter().position(|&part| part == kind)?;
        Some(Self::stacked(module, &layer.attention()?.widths(), index))
    }

    /// The part of a `module` that holds all of gate, then up.
    pub(crate) fn of_gate_up(module: &'static str, kind: StageKind, layer: &Layer) -> Option<Self> {
        let index = StageKind::GATE_UP.iter().position(|&part| part == kind)?;
        let mlp = layer.mlp().filter(|mlp| mlp.gated)?;
        Some(Self::stacked(module, &[mlp.intermediate_size; 2], index))
    }

    /// Part `index` of a `module` that holds parts of these `widths`, one after another.
    pub(crate) fn stacked(module: &'static str, widths: &[usize], index: usize) -> Self {
        let start = widths[..index].iter().sum();
        let ranges = std::iter::once(start..start + widths[index]).collect();
        Self { module, width: widths.iter().sum(), ranges }
    }
}

/// The fused modules in which an engine, or a family with the same names, computes `place`.
pub fn fused_parts(place: Place, settings: &Settings) -> Vec<Part> {
    let Some(layer) = settings.layer_at(place) else { return Vec::new() };
    if place.in_tower {
        return Vec::from_iter(internvl::qkv(place.kind, &layer));
    }
    let alike = FAMILIES.iter().filter(|family| family.names.layers == settings.names.layers);
    alike.filter_map(|family| (family.storage.fused)(place.kind, &layer)).collect()
}
