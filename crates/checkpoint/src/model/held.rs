//! Weights that several passes over a model are about to need, and so read only once.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Result, Weight};

/// By role. `None` until it is first read.
#[derive(Default)]
pub struct Held(Mutex<HashMap<String, Option<Weight>>>);

/// Lets go of one weight when it is dropped.
pub struct Hold<'a> {
    held: &'a Held,
    role: &'a str,
}

impl Held {
    pub fn hold<'a>(&'a self, role: &'a str) -> Hold<'a> {
        self.roles().entry(role.into()).or_default();
        Hold { held: self, role }
    }

    pub fn get_or_read(&self, role: &str, read: impl FnOnce() -> Result<Weight>) -> Result<Weight> {
        if let Some(Some(weight)) = self.roles().get(role) {
            return Ok(weight.clone());
        }
        // Not under the lock: a read runs tasks of the pool, which may ask for a weight too.
        let weight = read()?;
        if let Some(place) = self.roles().get_mut(role) {
            *place = Some(weight.clone());
        }
        Ok(weight)
    }

    fn roles(&self) -> MutexGuard<'_, HashMap<String, Option<Weight>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.held.roles().remove(self.role);
    }
}
