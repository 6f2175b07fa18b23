//! Converts and quantizes a checkpoint, and proves the result.
//!
//! A [`Plan`] says what becomes of each module. [`convert`] writes it one tensor at a time into a
//! hidden folder, reopens that for the proof, and only then moves it into place.

mod error;
mod gguf;
mod options;
mod plan;
mod processor;
mod proof;
mod record;
mod rtn;
mod scales;
mod side_files;
mod staging;
mod transcode;
mod write;

use std::path::Path;

use bloomery_checkpoint::format::Format;
use bloomery_checkpoint::{Model, Progress};
use bloomery_verify::Trace;

pub use error::{Error, Result};
pub use gguf::is_exact as is_exact_as_gguf;
pub use options::{Method, Options, Preset};
pub use plan::{Action, Plan, Step};
pub use proof::Proof;
pub use record::{Checkpoint, ModuleRecord, Record, Source};
use staging::Staging;

/// What [`convert`] would do.
pub fn plan(source: &Model, out: &Path, options: &Options) -> Result<Plan> {
    Plan::new(source, &gguf::settle(source, out, options)?)
}

/// Converts `source` into `out`, a folder or a GGUF file. If the record's proof has failed, nothing
/// was written.
pub fn convert(
    source: &Model,
    out: &Path,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Record> {
    let plan = plan(source, out, options)?;
    let reference = options.reference.as_deref().map(Trace::open).transpose()?;
    let (staging, written, files);
    if plan.format == Format::Gguf {
        staging = Staging::for_file(source, out, options.force)?;
        written = gguf::write(source, &plan, &staging.model(), progress)?;
        files = side_files::read_for_gguf(source);
    } else {
        staging = Staging::new(&source.folder, out, options.force)?;
        written = write::weights(source, &plan, &staging.model(), progress)?;
        files = side_files::carry(source, &plan, &staging.model())?;
    }

    plan.settings
        .vision
        .iter()
        .try_for_each(|vision| processor::write(vision, &staging.model()))?;

    let mut record = Record::new(source, options, &plan, &written, files);
    if options.verify {
        let mut output = Model::open(&staging.model())?;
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
    record.write(source, &staging.record(), progress)?;
    staging.commit()?;
    Ok(record)
}
