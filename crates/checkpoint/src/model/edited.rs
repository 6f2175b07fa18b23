//! A model whose weights are changed as they are read.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Source;
use crate::{Result, Role, Tensor, Tokenizer, Weight};

pub(super) struct Edited<F> {
    pub inner: Arc<dyn Source>,
    pub roles: HashMap<String, Role>,
    pub edit: F,
}

impl<F: Fn(&Role, Weight, bool) -> Weight + Send + Sync> Source for Edited<F> {
    fn weight(&self, role: &str) -> Result<Weight> {
        Ok((self.edit)(&self.roles[role], self.inner.weight(role)?, false))
    }

    fn bias(&self, role: &str) -> Result<Option<Weight>> {
        Ok(self.inner.bias(role)?.map(|bias| (self.edit)(&self.roles[role], bias, true)))
    }

    fn activation_scales(&self) -> Result<BTreeMap<String, Tensor>> {
        self.inner.activation_scales()
    }

    fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        self.inner.tokenizer()
    }
}
