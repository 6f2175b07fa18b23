//! Converts and quantizes a checkpoint, and proves the result.
//!
//! A [`Plan`] says what becomes of each module. [`convert`] writes it one tensor at a time into a
//! hidden folder, reopens that for the proof, and only then moves it into place.

mod error;
mod options;
mod plan;
mod proof;
mod record;
mod rtn;
mod scales;
mod side_files;
mod staging;
mod transcode;
mod write;

use std::path::Path;

use bloomery_checkpoint::{Model, Progress};
use bloomery_verify::Trace;

pub use error::{Error, Result};
pub use options::{Method, Options, Preset};
pub use plan::{Action, Plan, Step};
pub use proof::Proof;
pub use record::{Checkpoint, ModuleRecord, Record, Source};
use staging::Staging;

/// Converts `source` into the folder `out`. If the record's proof has failed, nothing was written.
pub fn convert(
    source: &Model,
    out: &Path,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Record> {
    let plan = Plan::new(source, options)?;
    let reference = options.reference.as_deref().map(Trace::open).transpose()?;
    let staging = Staging::new(&source.folder, out, options.force)?;
    let written = write::weights(source, &plan, staging.path(), progress)?;
    let files = side_files::carry(source, &plan, staging.path())?;

    let mut record = Record::new(source, options, &plan, &written, files);
    if options.verify {
        let mut output = Model::open(staging.path())?;
        output.name = out.display().to_string();
        let proof = proof::prove(
            source,
            &output,
            &plan,
            &written,
            reference.as_ref(),
            &options.run,
            progress,
        )?;
        let passed = record.proof.insert(proof).passed;
        if !passed {
            return Ok(record);
        }
    }
    record.write(source, staging.path(), progress)?;
    staging.commit()?;
    Ok(record)
}
