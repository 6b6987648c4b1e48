//! The key `value`, under which a variable of Flax NNX keeps its array. Rules overlook it.

use std::collections::HashMap;

pub(super) const BOX: &str = "/value";

/// For each of the leaves' `names`, the name of its variable, if it is the only leaf in one.
pub(super) fn unboxed<'a>(names: &[&'a str]) -> HashMap<&'a str, &'a str> {
    let variables = names.iter().filter_map(|name| name.strip_suffix(BOX));
    let mut leaves_under: HashMap<_, _> = variables.map(|variable| (variable, 0)).collect();
    for name in names {
        let parents = name.match_indices('/').map(|(end, _)| &name[..end]);
        for parent in parents.chain([*name]) {
            leaves_under.entry(parent).and_modify(|count| *count += 1);
        }
    }
    let variable =
        |name: &'a str| name.strip_suffix(BOX).filter(|parent| leaves_under[parent] == 1);
    names.iter().filter_map(|&name| Some((name, variable(name)?))).collect()
}
