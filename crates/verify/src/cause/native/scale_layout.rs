//! Block scales were written transposed or swizzled and are read in row order, or the reverse.

use super::codes::edit_codes;
use super::sites::has_codes;
use super::{Case, Hypothesis, Kind};

pub(super) const KIND: Kind = Kind {
    id: "scale-layout",
    fix: "store the scales in the layout that the kernel reads, and swizzle or transpose them exactly once",
    propose,
    search: None,
};

/// Where a layout puts the scale of `[band, group]`, in a grid of `[bands, groups]`.
type Layout = fn([usize; 2], [usize; 2]) -> usize;

const LAYOUTS: [(&str, Layout); 2] = [
    ("transposed", |[band, group], [bands, _]| group * bands + band),
    // The tiles of 128 × 4 that block-scaled tensor cores read.
    ("swizzled", |[band, group], [_, groups]| {
        (band / 128 * groups.div_ceil(4) + group / 4) * 512
            + band % 32 * 16
            + band % 128 / 32 * 4
            + group % 4
    }),
];

fn propose<'a>(case: &Case<'a, '_>) -> Vec<Hypothesis<'a>> {
    let mut found = Vec::new();
    for sites in case.sites("every projection", has_codes) {
        for ((name, layout), written) in
            LAYOUTS.into_iter().flat_map(|layout| [(layout, true), (layout, false)])
        {
            let edit = edit_codes(&sites, move |parts, weight| {
                let (plain, groups) = (weight.scales(), parts.groups);
                let place =
                    |at: usize| layout([at / groups, at % groups], [plain.len() / groups, groups]);
                let mut moved = vec![0.0; plain.len()];
                for at in (0..plain.len()).filter(|&at| place(at) < plain.len()) {
                    let (to, from) = if written { (place(at), at) } else { (at, place(at)) };
                    moved[to] = plain[from];
                }
                parts.scales = (0..parts.scales.len())
                    .map(|at| moved[at / groups / parts.band * groups + at % groups])
                    .collect();
                Some(())
            });
            let detail = match written != case.undoing() {
                true => {
                    format!("the scales of {} are stored {name} and read in row order", sites.name)
                }
                false => {
                    format!(
                        "the scales of {} are stored in row order and read as if {name}",
                        sites.name
                    )
                }
            };
            found.push(Hypothesis::new(edit, detail));
        }
    }
    found
}
