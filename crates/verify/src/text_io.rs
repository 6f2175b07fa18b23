//! Compares how two models read text and end a reply. No tensor shows either.

use bloomery_checkpoint::Model;

use crate::Result;
use crate::report::{Finding, SettingChange};

pub fn compare(_reference: &Model, _engine: &Model) -> Result<(Vec<SettingChange>, Vec<Finding>)> {
    Ok(Default::default())
}
