//! The tensors that are no module's weight. They are copied, unless `--dtype` rounds the floats.

use bloomery_checkpoint::internal::container::Spec;
use bloomery_checkpoint::internal::generic::{Kind, Matrices};
use bloomery_checkpoint::internal::{Entry, FloatTypeExt, Generic, Tensor, Weight, one_line};
use bloomery_checkpoint::{FloatType, Format};

use crate::make::{Written, compare};
use crate::{Action, Error, ModuleRecord, Plan, Result, Step};

#[derive(Debug)]
pub struct Carried {
    /// As the output stores it.
    pub spec: Spec,
    from: String,
    action: Action,
    cast: Option<FloatType>,
}

impl Plan {
    /// Carries `entries`, with the floats of each in the type that `dtype` gives for it, if any.
    pub(crate) fn carry_entries<'a>(
        &mut self,
        entries: impl IntoIterator<Item = &'a Entry>,
        dtype: impl Fn(&Entry) -> Option<FloatType>,
    ) -> Result<()> {
        for entry in entries {
            if entry.scheme.is_some() && self.format != Format::Dense {
                return Err(Error::refused(
                    format!(
                        "`{}` holds quantized experts in an unknown layout",
                        one_line(&entry.name)
                    ),
                    "`--to dense` decodes them",
                ));
            }
            let own = FloatType::of(entry.dtype).filter(|_| entry.bytes > 0);
            let cast = own.and(dtype(entry)).filter(|&dtype| Some(dtype) != own);
            let stored = cast.map_or(entry.dtype, FloatType::dtype);
            let spec = Spec::new(&entry.name, stored, &entry.shape);
            let action = match cast {
                None if entry.scheme.is_none() => Action::Copy,
                None | Some(FloatType::F32) => Action::Widen,
                Some(_) => Action::Round,
            };
            self.carried.push(Carried { spec, from: entry.describe(), action, cast });
        }
        Ok(())
    }

    pub(crate) fn carry_others(
        &mut self,
        source: &Matrices,
        dtype: Option<FloatType>,
    ) -> Result<()> {
        self.carry_entries(source.others.iter().copied(), |_| dtype)?;
        let is_decoded = |step: &&Step| {
            step.source.encoding.scheme().is_some() && step.target.encoding.scheme().is_none()
        };
        let mut decoded = self.steps.iter().filter(is_decoded).map(|step| &step.source);
        match decoded.find(|module| source.kind(module) == Kind::Doubtful) {
            None => Ok(()),
            Some(module) => Err(Error::refused(
                format!(
                    "`{}` may be a `Conv1D` or a Linear, which store their floats in different orders",
                    one_line(&module.role.name)
                ),
                super::targets::ASK_PYTORCH,
            )),
        }
    }
}

impl Carried {
    /// The tensor as the output holds it.
    pub fn make(&self, source: &Generic) -> Result<(Tensor, Written)> {
        let Spec { name, dtype, shape } = &self.spec;
        let Some(cast) = self.cast else { return Ok((source.tensor(name)?, Written::default())) };
        let old = source.matrix(name)?;
        let new = old.cast(cast);
        // A mask may hold infinities to begin with.
        let finite = |weight: &Weight| -> usize {
            weight.map_rows(|_, row| row.iter().filter(|x| x.is_finite()).count()).iter().sum()
        };
        if !new.is_finite() && finite(&new) != finite(&old) {
            let problem = format!("`{}` has values too large for {cast}", one_line(name));
            return Err(Error::refused(problem, "use `--dtype bf16` or `--dtype f32`"));
        }
        let written = compare([(&old, &new)], false).0;
        let Weight::Dense(dense) = new else { unreachable!("a cast gives floats") };
        let turned = source.entry(name).filter(|entry| entry.transposed);
        let dense = turned.map_or(dense.clone(), |entry| dense.each_transposed(entry.matrices()));
        Ok((Tensor::new(*dtype, shape, dense.data), written))
    }

    /// The memory that [`Self::make`] takes. A copy is mapped.
    pub fn made_bytes(&self) -> usize {
        if self.action == Action::Copy { 0 } else { self.spec.bytes() }
    }

    pub fn record(&self) -> ModuleRecord {
        ModuleRecord {
            name: self.spec.name.clone(),
            source: self.spec.name.clone(),
            from: self.from.clone(),
            to: self.spec.dtype.to_string().to_lowercase(),
            action: self.action,
            bytes: self.spec.bytes(),
            exact: self.action.is_exact(),
            error: None,
        }
    }
}
