//! What the causes in quantized weights share: a weight split into codes, scales and zero points,
//! so that an edit can change one of them.

use bloomery_checkpoint::FloatType;
use bloomery_checkpoint::internal::{Code, Granularity, Quantized, Scheme, Weight};

use super::{Edit, Sites};

#[derive(Clone, PartialEq)]
pub struct Parts {
    pub rows: usize,
    pub columns: usize,
    pub code: Code,
    pub codes: Vec<u8>,
    /// The rows that share a scale in the checkpoint. Here each row has its own.
    pub band: usize,
    pub groups: usize,
    pub group_size: usize,
    /// By row and group.
    pub scales: Vec<f32>,
    pub zeros: Vec<f32>,
    offsets: Vec<f32>,
    /// By column.
    pub g_idx: Vec<usize>,
    column_scales: Option<Vec<f32>>,
}

impl Parts {
    pub fn of(weight: &Quantized) -> Self {
        let ([rows, columns], code) = (weight.shape, weight.scheme.code);
        let ([band, group_size], groups) =
            (weight.scheme.block(weight.shape), weight.row_scales(0).len());
        let grid = |f: &dyn Fn(usize, usize) -> f32| {
            (0..rows * groups).map(|at| f(at / groups, at % groups)).collect()
        };
        let group = |column| weight.group_of(column);
        Self {
            rows,
            columns,
            code,
            codes: weight.codes(),
            band,
            groups,
            group_size,
            scales: grid(&|row, group| weight.row_scales(row)[group]),
            zeros: grid(&|row, group| {
                weight.row_zeros(row).map_or(code.midpoint(), |z| z[group]).into()
            }),
            offsets: grid(&|row, group| {
                weight.row_offsets(row).map_or(0.0, |offsets| offsets[group])
            }),
            g_idx: (0..columns).map(group).collect(),
            column_scales: weight.column_scales().map(Vec::from),
        }
    }

    /// The largest integer code, if the codes are integers.
    pub fn top(&self) -> Option<u8> {
        if let Code::Int(bits) = self.code { Some(u8::MAX >> (8 - bits)) } else { None }
    }

    /// What the weight at `row` and `column` would be in `group`.
    pub fn value(&self, row: usize, column: usize, group: usize) -> f32 {
        let (at, code) = (row * self.groups + group, self.codes[row * self.columns + column]);
        ((self.code.value(code) - self.zeros[at]) * self.scales[at] + self.offsets[at])
            * self.column_scale(column)
    }

    pub fn column_scale(&self, column: usize) -> f32 {
        self.column_scales.as_ref().map_or(1.0, |scales| scales[column])
    }

    /// Zero points become offsets, as an edit may have put them outside the codes' range.
    pub fn build(self) -> Weight {
        let plain =
            self.g_idx.iter().enumerate().all(|(column, &group)| group == column / self.group_size);
        let scheme = Scheme {
            offset: true,
            group_index: !plain,
            column_scale: self.column_scales.as_ref().map(|_| FloatType::F32),
            ..Scheme::new(self.code, Granularity::Group(self.group_size), FloatType::F32)
        };
        let midpoint = f32::from(self.code.midpoint());
        let offsets = (0..self.scales.len())
            .map(|at| self.offsets[at] + (midpoint - self.zeros[at]) * self.scales[at]);
        let offsets = offsets.collect();
        let g_idx = (!plain).then(|| self.g_idx.iter().map(|&group| group as u32).collect());
        let weight = Quantized::new(
            [self.rows, self.columns],
            scheme,
            &self.codes,
            self.scales,
            None,
            g_idx,
        );
        let weight = weight.with_offsets(offsets);
        Weight::Quantized(
            self.column_scales.into_iter().fold(weight, Quantized::with_column_scales),
        )
    }
}

/// An edit to every quantized weight of `sites` that `change` changes.
pub fn edit_codes<'a>(
    sites: &Sites,
    change: impl Fn(&mut Parts, &Quantized) -> Option<()> + 'a,
) -> Edit<'a> {
    edit_weights(sites, move |weight| {
        let weight = weight.quantized()?;
        let mut parts = Parts::of(weight);
        let old = parts.clone();
        change(&mut parts, weight)?;
        (parts != old).then(|| parts.build())
    })
}

/// An edit to every weight of `sites` for which `change` gives another.
pub fn edit_weights<'a>(
    sites: &Sites,
    change: impl Fn(&Weight) -> Option<Weight> + 'a,
) -> Edit<'a> {
    sites.edit(move |step| {
        let changed: Vec<_> = step.operands.weights.iter().map(&change).collect();
        changed.iter().any(Option::is_some).then(|| {
            for (weight, changed) in step.operands_mut().weights.iter_mut().zip(changed) {
                changed.into_iter().for_each(|changed| *weight = changed);
            }
        })
    })
}

/// Element `n` of the result is element `from(n)` of `weight`, counting along its rows.
pub fn rearranged(weight: &Weight, from: impl Fn(usize) -> usize) -> Weight {
    let values = weight.to_f32();
    Weight::from_f32(
        weight.shape(),
        &(0..values.len()).map(|at| values[from(at)]).collect::<Vec<_>>(),
    )
}
