//! A base model with a LoRA adapter merged in, under the base's names.

use std::collections::{BTreeMap, BTreeSet};

use shardkeep_array::DType;
use shardkeep_format::model_config::{EMBEDDINGS, HEAD, ModelConfig};
use shardkeep_format::{ArrayInfo, Container, Tree, printable};

use super::adapter::{Adapter, Update};
use super::edit::{edit, identity, named_leaves};
use crate::error::ensure_no_problems;
use crate::read::{Computation, Factor, Formula, Joined, Source, Term, dotted};
use crate::{Error, Result};

/// The layers of GPT-2's family that keep their weights as (in, out).
const CONV1D_LAYERS: [&str; 4] = [".c_attn", ".q_attn", ".c_proj", ".c_fc"];

/// How the names of the adapter's model differ from those in the base's files.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Prefix<'a> {
    Same,
    /// The base lacks this, as GPT-2's files lack `transformer.`.
    Dropped(&'a str),
    Added(&'a str),
}

struct Merger<'a> {
    base: Joined<'a>,
    tensors: Joined<'a>,
    adapter: &'a Adapter,
    model: &'a ModelConfig,
    /// The base's arrays by name.
    arrays: &'a BTreeMap<String, usize>,
    prefix: Prefix<'a>,
    /// The arrays that replace or join the base's.
    made: BTreeMap<String, (ArrayInfo, Formula)>,
}

impl Source {
    /// This model with the updates of a PEFT LoRA adapter added to its weights. Tensors that the
    /// adapter holds whole replace or join its own.
    pub fn merged(&self, adapter: &Self) -> Result<Self> {
        self.check_agreement(None)?;
        adapter.check_agreement(None)?;
        let place = format!("merged({}, {})", self.place(), adapter.place());
        let (base, tensors) = (self.dequantised()?, adapter.dequantised()?);
        let adapter = Adapter::of(&tensors)?;
        let model = base.model_config()?;
        let leaves = named_leaves(&base.contents().tree).into_iter();
        let arrays = leaves.filter_map(|(name, leaf)| Some((name, *leaf.as_array()?))).collect();
        let mut computation = Computation::on(&base);
        let mut merger = Merger {
            base: computation.base(),
            tensors: computation.join(&tensors),
            adapter: &adapter,
            model: &model,
            arrays: &arrays,
            prefix: Prefix::between(&adapter, &arrays),
            made: BTreeMap::new(),
        };
        let targets =
            adapter.updates.keys().filter_map(|module| arrays.get(&merger.weight(module)));
        base.check_widening(targets.map(|&array| (array, DType::Float64)))?;
        ensure_no_problems(format!("{place} cannot be merged"), merger.merge())?;
        let mut made = merger.made;
        let shared = &mut computation.contents.notes.objects.shared;
        shared.retain(|names| !names.iter().any(|name| made.contains_key(&dotted(name))));
        let mut add = |(info, formula)| Tree::Array(computation.add(info, formula));
        let mut tree = edit(&base.contents().tree, |name, leaf| {
            let is_named = leaf.as_array().is_some() && leaf.as_array() == arrays.get(name);
            Some(is_named.then(|| made.remove(name)).flatten().map_or(leaf.clone(), &mut add))
        });
        for (name, joining) in made {
            let Tree::Branch(Container::Dict, children) = &mut tree else {
                return Err(Error::mismatch(format!(
                    "{place} has no place for {}",
                    printable(&name)
                )));
            };
            children.push((name.as_str().into(), add(joining)));
        }
        let clash = |why| Error::mismatch(format!("{place} {why}"));
        tree.validate(computation.contents.arrays.len()).map_err(clash)?;
        let identities = [&base, &tensors].map(|source| &source.contents().identity);
        computation.contents.identity = identity(&format!("{identities:?} {:?}", adapter.config));
        computation.contents.notes.metrics.clear();
        computation.contents.tree = tree;
        Ok(computation.finish(place))
    }
}

impl<'a> Prefix<'a> {
    /// The one under which most updates find a weight. If several do as well, names stay the same.
    fn between(adapter: &'a Adapter, arrays: &'a BTreeMap<String, usize>) -> Self {
        let first_key = |name: &'a String| name.find('.').map(|dot| &name[..=dot]);
        let mut candidates = BTreeSet::from([Self::Same]);
        candidates.extend(adapter.updates.keys().filter_map(first_key).map(Self::Dropped));
        candidates.extend(arrays.keys().filter_map(first_key).map(Self::Added));
        let fits = |prefix: Self| {
            let weights =
                adapter.updates.keys().map(|name| prefix.apply(&format!("{name}.weight")));
            weights.filter(|name| arrays.contains_key(name)).count()
        };
        let mut ranked: Vec<_> = candidates.into_iter().map(|one| (fits(one), one)).collect();
        ranked.sort_unstable();
        match ranked[..] {
            [.., (second, _), (most, best)] if most > second => best,
            _ => Self::Same,
        }
    }

    fn apply(self, name: &str) -> String {
        match self {
            Self::Same => name.into(),
            Self::Dropped(prefix) => name.strip_prefix(prefix).unwrap_or(name).into(),
            Self::Added(prefix) => format!("{prefix}{name}"),
        }
    }
}

impl Merger<'_> {
    /// Fills `made`, and returns a line for each of the adapter's tensors that has no use.
    fn merge(&mut self) -> Vec<String> {
        let adapter = self.adapter;
        let unknown = adapter.unknown.iter();
        let mut problems: Vec<_> =
            unknown.map(|name| format!("{name} is not of plain LoRA")).collect();
        if adapter.updates.is_empty() {
            problems.push("the adapter has no lora_A and lora_B".into());
        }
        for (name, array) in &adapter.wholes {
            let name = self.prefix.apply(name);
            let mut info = self.tensors.info(*array).clone();
            let replaced = self.arrays.get(&name).map(|&array| self.base.info(array).dtype);
            if let Some(dtype) = replaced.filter(|d| d.is_wide_float() && info.dtype.is_float()) {
                info.dtype = dtype;
            }
            if self.made.insert(name.clone(), (info, self.tensors.formula(*array))).is_some() {
                problems.push(format!("{name} is in the adapter twice"));
            }
        }
        self.untie_head();
        for (module, update) in &adapter.updates {
            problems.extend(self.update(module, update).err().map(|why| format!("{module} {why}")));
        }
        problems.iter().map(|line| printable(line)).collect()
    }

    fn weight(&self, module: &str) -> String {
        self.prefix.apply(&format!("{module}.weight"))
    }

    /// The array of that name, with all that has been merged so far.
    fn current(&self, name: &str) -> Option<(ArrayInfo, Formula)> {
        let of_base = |&array| (self.base.info(array).clone(), self.base.formula(array));
        self.made.get(name).cloned().or_else(|| self.arrays.get(name).map(of_base))
    }

    /// Gives a tied head a tensor of its own, if it has an update or its embedding was replaced.
    fn untie_head(&mut self) {
        let is_embedding = |(name, _): &(&String, _)| EMBEDDINGS.iter().any(|e| name.ends_with(e));
        let mut embeddings = self.arrays.iter().filter(is_embedding);
        let (Some((name, &array)), None) = (embeddings.next(), embeddings.next()) else { return };
        let has_head = self.arrays.keys().chain(self.made.keys()).any(|name| name.ends_with(HEAD));
        if !self.model.ties_embeddings || has_head {
            return;
        }
        let Adapter { updates, config, .. } = self.adapter;
        let is_replaced = self.made.contains_key(name)
            && !updates.keys().any(|module| self.weight(module) == *name);
        let head = if is_replaced && config.leaves_head_behind && self.model.has_lm_head {
            Some((self.base.info(array).clone(), self.base.formula(array)))
        } else {
            self.current(name).filter(|_| updates.contains_key("lm_head"))
        };
        self.made.extend(head.map(|head| (HEAD.into(), head)));
    }

    /// The error completes a sentence about the module.
    fn update(&mut self, module: &str, update: &Update) -> Result<(), String> {
        let (Some(a), Some(b)) = (update.a, update.b) else {
            return Err("lacks its lora_A or its lora_B".into());
        };
        let name = self.weight(module);
        let (info, mut formula) = self.target(&name)?;
        let shapes = [&self.tensors.info(a).shape[..], &self.tensors.info(b).shape[..]];
        let misfit = || format!("has A and B of {shapes:?}, and {name} is {:?}", &info.shape[..]);
        let [&[rank, inputs], &[outputs, other_rank]] = shapes else { return Err(misfit()) };
        let is_transposed = update.is_embedding
            || (inputs != outputs && info.shape[..] == [inputs, outputs])
            || (inputs == outputs && self.has_transposed_squares(module)?);
        let expected = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
        if rank != other_rank || info.shape[..] != expected {
            return Err(misfit());
        }
        let scaling = self.adapter.scaling(module, rank)?;
        for (of_a, a) in self.factors(a, true)? {
            for (of_b, b) in self.factors(b, false)? {
                let factors = if is_transposed { [a.clone(), b] } else { [b, a.clone()] };
                let product = Formula::of(scaling * of_a * of_b, Term::Product(factors));
                formula.add(formula.divisor, product);
            }
        }
        self.made.insert(name, (info, formula));
        let Some(bias) = update.bias else { return Ok(()) };
        let name = self.prefix.apply(&format!("{module}.bias"));
        let (info, mut formula) = self.target(&name)?;
        if info.shape != self.tensors.info(bias).shape || !self.tensors.info(bias).dtype.is_float()
        {
            return Err(format!("has a bias that is unlike {name}"));
        }
        formula.add(scaling * formula.divisor, self.tensors.formula(bias));
        self.made.insert(name, (info, formula));
        Ok(())
    }

    fn target(&self, name: &str) -> Result<(ArrayInfo, Formula), String> {
        match self.current(name) {
            None => Err(format!("fits nothing: the base has no {name}")),
            Some((info, _)) if !info.dtype.is_wide_float() => {
                Err(format!("cannot be added to {name}, which is {}", info.dtype))
            }
            Some(found) => Ok(found),
        }
    }

    /// The stored matrices, each with a coefficient, of which an A or a B is the sum.
    fn factors(&self, array: usize, is_rank_first: bool) -> Result<Vec<(f64, Factor)>, String> {
        let Formula { terms, divisor } = self.tensors.formula(array);
        let factor = |(coefficient, term)| match term {
            Term::Stored(matrix) if matrix.dtype.is_wide_float() => {
                Ok((coefficient / divisor, Factor { matrix, is_rank_first }))
            }
            _ => Err("has a lora_A or a lora_B that is not of plain floats".to_owned()),
        };
        terms.into_iter().map(factor).collect()
    }

    /// Whether the square weight of `module` is (in, out). PEFT goes by the class of the layer and
    /// not by `fan_in_fan_out`, so a saved adapter may have a wrong one.
    fn has_transposed_squares(&self, module: &str) -> Result<bool, String> {
        if self.model.has_conv1d_layers() {
            return Ok(CONV1D_LAYERS.iter().any(|layer| module.ends_with(layer)));
        }
        let stated = self.adapter.config.fan_in_fan_out;
        let contradicts = |(other, update): &(&String, &Update)| {
            let is_in_layer = other.split('.').any(|key| key.parse::<usize>().is_ok());
            let weight =
                self.arrays.get(&self.weight(other)).map(|&n| &self.base.info(n).shape[..]);
            match (weight, update.a.map(|a| &self.tensors.info(a).shape[..])) {
                (Some(&[rows, columns]), Some(&[_, inputs])) if rows != columns => {
                    is_in_layer && !update.is_embedding && (rows == inputs) != stated
                }
                _ => false,
            }
        };
        match self.adapter.updates.iter().find(contradicts) {
            Some((other, _)) => Err(format!(
                "is square, and the shape of {other} contradicts fan_in_fan_out = {stated}"
            )),
            None => Ok(stated),
        }
    }
}
