//! Turns the objects of a pickle into a tree.
//!
//! An object appears in the tree as often as it is referred to, so a small pickle can describe a
//! vast tree. All that is built here counts against a limit.

use super::leaf::{Leaf, Place, shortened};
use super::objects::{Id, Object, Pickle};
use super::storage::Storages;
use super::{numpy, tensor};
use crate::error::{Result, ensure};
use crate::{Container, Tree, Value, limits};

/// The tree, whose arrays are positions among the leaves.
pub(super) fn build(pickle: &Pickle, storages: &Storages) -> Result<(Tree<usize>, Vec<Leaf>)> {
    let (leaves, around) = Default::default();
    let mut builder = Builder { pickle, storages, leaves, around, nodes: 0, bytes: 0, slabs: 0 };
    let tree = builder.tree(pickle.root)?;
    tree.validate(builder.leaves.len())?;
    Ok((tree, builder.leaves))
}

struct Builder<'a> {
    pickle: &'a Pickle,
    storages: &'a Storages,
    leaves: Vec<Leaf>,
    /// The containers around the object that is being built.
    around: Vec<Id>,
    nodes: usize,
    bytes: usize,
    slabs: usize,
}

impl<'a> Builder<'a> {
    fn tree(&mut self, id: Id) -> Result<Tree<usize>> {
        limits::check_depth(self.around.len())?;
        self.count_node()?;
        if let Some(value) = self.plain(id)? {
            return Ok(Tree::Value(value));
        }
        if self.around.contains(&id) {
            return self.add(Leaf::unreadable("a container that holds itself"));
        }
        if let Some((container, items)) = self.sequence(id) {
            let keys = (0..).map(Value::Int);
            return self.branch(id, container, keys.zip(items.iter().copied()));
        }
        if let Some(entries) = self.mapping(id)? {
            let mut children = Vec::new();
            for [key, child] in entries {
                let Some(key) = self.key(key, 0)? else {
                    return self.add(Leaf::unreadable("a dict with an object as a key"));
                };
                children.push((key, child));
            }
            return self.branch(id, Container::Dict, children.into_iter());
        }
        let leaf = match tensor::decode(self.pickle, id, self.storages)? {
            Some(tensor) => Some(tensor),
            None => numpy::decode(self.pickle, id)?,
        };
        self.add(leaf.unwrap_or_else(|| self.other(id)))
    }

    fn branch(
        &mut self,
        id: Id,
        container: Container,
        children: impl Iterator<Item = (Value, Id)>,
    ) -> Result<Tree<usize>> {
        self.around.push(id);
        let mut built = Vec::with_capacity(children.size_hint().0.min(8));
        for (key, child) in children {
            built.push((key, self.tree(child)?));
        }
        self.around.pop();
        Ok(Tree::Branch(container, built))
    }

    fn plain(&mut self, id: Id) -> Result<Option<Value>> {
        let pickle = self.pickle;
        let value = match (pickle.value(id), pickle.made_by(id)) {
            (Some(value), _) => Some(value.clone()),
            (_, Some((("builtins" | "__builtin__", "complex"), &[real, imaginary]))) => {
                match (pickle.value(real), pickle.value(imaginary)) {
                    (Some(&Value::Float(a)), Some(&Value::Float(b))) => Some(Value::Complex(a, b)),
                    _ => None,
                }
            }
            (_, Some((("builtins" | "__builtin__", "bytearray"), &[bytes]))) => {
                pickle.bytes(bytes)?.map(Value::Bytes)
            }
            _ => pickle.bytes(id)?.map(Value::Bytes),
        };
        self.count_bytes(value.as_ref().map_or(0, Value::name_bytes))?;
        Ok(value)
    }

    /// `None` unless it is a plain value, or a tuple of such keys.
    fn key(&mut self, id: Id, depth: usize) -> Result<Option<Value>> {
        let Some((Container::Tuple, items)) = self.sequence(id) else { return self.plain(id) };
        let most = limits::KEY_DEPTH;
        ensure!(depth < most, "has a key of more than {most} nested tuples");
        let part = |&item: &Id| self.count_node().and_then(|()| self.key(item, depth + 1));
        Ok(items.iter().map(part).collect::<Result<Option<_>>>()?.map(Value::Tuple))
    }

    fn sequence(&self, id: Id) -> Option<(Container, &'a [Id])> {
        let pickle = self.pickle;
        match (&pickle.objects[id], pickle.made_by(id)) {
            (Object::List(items), _) => Some((Container::List, items)),
            (Object::Tuple(items), _) => Some((Container::Tuple, items)),
            (_, Some((("torch", "Size"), &[lengths]))) => {
                Some((Container::Tuple, pickle.items(lengths)?))
            }
            _ => None,
        }
    }

    fn mapping(&mut self, id: Id) -> Result<Option<Vec<[Id; 2]>>> {
        let pickle = self.pickle;
        let mut entries = Vec::from(pickle.entries(id).unwrap_or_default());
        let mut is_mapping = pickle.entries(id).is_some();
        if let Some(call) = pickle.call(id)
            && let Some((class, arguments)) = pickle.signature(call)
        {
            is_mapping = match (class, arguments) {
                // Their attributes, such as a state dict's `_metadata`, are no part of their items.
                (("collections", "OrderedDict"), []) | (("collections", "defaultdict"), _) => true,
                (("collections", "Counter"), &[counts]) => {
                    pickle.entries(counts).map(|counts| entries.extend(counts)).is_some()
                }
                // Python 2 passed it a list of pairs.
                (("collections", "OrderedDict"), &[pairs]) => {
                    let pair = |&id: &Id| <[Id; 2]>::try_from(pickle.items(id)?).ok();
                    pickle.items(pairs).is_some_and(|pairs| {
                        entries.extend(pairs.iter().map_while(pair));
                        entries.len() == pairs.len()
                    })
                }
                // Lightning keeps hyperparameters in this, and there may be none.
                ((_, "AttributeDict"), []) => call.state.is_none(),
                // Any other subclass of dict, if its items are all that it has.
                (_, []) => call.state.is_none() && !call.entries.is_empty(),
                _ => false,
            };
            if is_mapping {
                entries.extend(&call.entries);
            }
        }
        self.count_bytes(size_of_val(&entries[..]))?;
        Ok(is_mapping.then_some(entries))
    }

    /// Says what an object is that is neither a tensor nor a plain value.
    fn other(&self, id: Id) -> Leaf {
        let pickle = self.pickle;
        let name = |id| match pickle.name(id) {
            Some((module, name)) => format!("{}.{}", shortened(module), shortened(name)),
            None => "that has no name".into(),
        };
        let is_module = |state| pickle.field(state, "_parameters").is_some();
        Leaf::unreadable(&match &pickle.objects[id] {
            Object::Other(what) => what.to_string(),
            Object::Call(call) if call.state.is_some_and(is_module) => {
                format!("a whole module, {}, in place of its state_dict()", name(call.callee))
            }
            Object::Call(call) => format!("the Python object {}(...)", name(call.callee)),
            Object::Persistent(_) if pickle.name(id).is_none() => "a bare storage".into(),
            _ => format!("the Python object {}", name(id)),
        })
    }

    fn add(&mut self, leaf: Leaf) -> Result<Tree<usize>> {
        let bytes = match &leaf {
            Leaf::Array { layout, place, .. } => {
                self.slabs = self.slabs.saturating_add(layout.slabs().count());
                let copied = if let Place::Pickle(bytes) = place { bytes.len() } else { 0 };
                copied + 2 * size_of_val(&layout.shape[..])
            }
            Leaf::Unreadable(info) => info
                .as_unreadable()
                .map_or(0, |leaf| leaf.reason.len() + size_of_val(&leaf.shape[..])),
        };
        let most = limits::SLABS;
        ensure!(self.slabs <= most, "has tensors of more than {most} slabs");
        self.count_bytes(bytes)?;
        self.leaves.push(leaf);
        Ok(Tree::Array(self.leaves.len() - 1))
    }

    fn count_node(&mut self) -> Result<()> {
        self.nodes += 1;
        limits::check_nodes(self.nodes)
    }

    fn count_bytes(&mut self, count: usize) -> Result<()> {
        self.bytes += count;
        let most = limits::PICKLED_TREE_BYTES;
        ensure!(self.bytes <= most, "has a pickle that unfolds to more than {most} bytes");
        Ok(())
    }
}
