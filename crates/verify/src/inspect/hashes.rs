//! Checks a converted model's files against the hashes in its bloomery.json.

use std::path::Path;

use bloomery_checkpoint::internal::container::is_weights_file;
use bloomery_checkpoint::internal::{hashing, record};
use bloomery_checkpoint::{Progress, Unit};
use rayon::prelude::*;

use super::Inspection;
use super::report::Problem;
use crate::Result;

pub fn examine(model: &Path, inspection: &mut Inspection, progress: &dyn Progress) -> Result<()> {
    let Some(hashes) = record::hashes(model)? else { return Ok(()) };
    // A GGUF file may have been renamed together with its record.
    let place = |name: &str| if model.is_dir() { model.join(name) } else { model.to_owned() };
    let sizes = hashes.keys().filter_map(|name| Some(place(name).metadata().ok()?.len()));
    progress.start("checking hashes", sizes.sum(), Unit::Bytes);
    let advance = |bytes| {
        progress.advance(bytes);
        true
    };
    let hash = |(name, _): (&String, _)| {
        place(name).exists().then(|| hashing::hash(&place(name), advance)).transpose()
    };
    let found: Vec<_> = hashes.par_iter().map(hash).collect::<Result<_, _>>()?;

    let mut unchanged = 0;
    for ((name, recorded), found) in hashes.iter().zip(found) {
        let is_prose =
            name.ends_with(".md") || name.starts_with("LICENSE") || name.starts_with("NOTICE");
        let (matters, detail) = match found {
            Some(found) if found == *recorded => {
                unchanged += 1;
                continue;
            }
            Some(found) => (
                !is_prose,
                format!("its SHA-256 is {found}, and {} records {recorded}", record::NAME),
            ),
            None => {
                (is_weights_file(name), format!("it is missing, and {} lists it", record::NAME))
            }
        };
        let fix = format!(
            "copy or convert the model again; if the change is intended, remove the file's entry from {}",
            record::NAME
        );
        inspection.add(matters, Problem::new("changed-file", name, detail).fix(fix));
    }
    inspection.unchanged_files = Some(unchanged);
    Ok(())
}
