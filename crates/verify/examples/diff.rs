// Names the first wrong tensor of each fault: `diff REF ENGINE`.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use bloomery_checkpoint::Silent;
use bloomery_verify::{Extras, Request, Sides, Verdict};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let paths: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [reference, engine] = &paths[..] else { return Err("expected REF ENGINE".into()) };

    let sides = Sides::open(reference, engine, &Extras::default(), &Silent)?;
    let report = sides.diff(&Request::default(), &Silent)?;

    for finding in &report.findings {
        let cause = finding.cause.as_ref().filter(|cause| cause.confirmed);
        println!("{}: {}", finding.stage, cause.map_or(&finding.evidence, |cause| &cause.detail));
    }
    Ok(if report.verdict == Verdict::Agree { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
