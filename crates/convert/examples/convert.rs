// Quantizes a model to INT4, and proves the result: `convert MODEL OUT`.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use bloomery_checkpoint::{Model, Silent};
use bloomery_convert::{Options, Preset, convert};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let paths: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [source, out] = &paths[..] else { return Err("expected MODEL OUT".into()) };

    let mut options = Options::default();
    options.quantize = Some(Preset::W4A16_ASYM);
    options.group_size = 32;
    let record = convert(&Model::fetch(source, &Silent)?, out, &options, &Silent)?;

    // A failed proof is a result, and no error. Nothing has been written then.
    let proof = record.proof.expect("`verify` is on");
    proof.shown.iter().for_each(|claim| println!("proved: {claim}"));
    proof.failures.iter().for_each(|claim| println!("failed: {claim}"));
    Ok(if proof.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
