//! A weight map: parsed, spelt again, inverted, and applied to a small tree that is then read.

use std::sync::Arc;

use shardkeep::engine::array::View;
use shardkeep::engine::format::{ArrayInfo, Role};
use shardkeep::engine::{HostPiece, Lender, Source, ViewOptions, read_whole};
use shardkeep::{DType, Region, Result, Tree, WeightMap};

pub const SEEDS: [&str; 6] = [
    r#"{"rules": [{"source": "h.{l}.q", "target": "q/k", "axes": "l (h t r) e -> l e h (r t)", "sizes": {"h": 3, "t": 2}, "scale": 2, "offset": -1}], "rest": "keep"}"#,
    r#"{"rules": [{"source": ["h.{l}.q", "h.{l}.k"], "target": "{l}/{i}", "axes": "(i f) ... -> i ... 1 f", "sizes": {"i": 2}, "join": "f", "parts": [6, 2]}]}"#,
    r#"{"rules": [{"source": "{a}.q", "target": ["{a}/x", "{a}/y"], "axes": "f e -> e f", "join": "f"}], "rest": "drop"}"#,
    r#"{"rules": [{"source": "h.{l}.k", "target": "k", "axes": "l h e -> l e (h r)", "sizes": {"r": 3}, "start": {"l": 1}}, {"source": "h.0.q", "target": "tied", "copy": true}, {"source": "b/value", "target": "b", "optional": true}], "rest": "keep"}"#,
    r#"{"rules": [{"source": "h.{l}.q", "target": "q", "axes": "l (h r) e -> h e", "sizes": {"l": 2, "r": 3}}, {"source": "h.1.k", "target": "h.0.k", "copy": "undo"}], "rest": "keep"}"#,
    r#"{"rules": [{"source": "h.0.k", "target": "{n}/k", "axes": "f e -> n e f", "sizes": {"n": 2}, "start": {"n": 7}}], "rest": "drop"}"#,
];
const LEAVES: [(&str, [usize; 2]); 4] =
    [("h.0.q", [12, 5]), ("h.1.q", [12, 5]), ("h.0.k", [4, 5]), ("h.1.k", [4, 5])];

/// Arrays in which no byte is zero.
struct Filled;

impl Lender for Filled {
    fn lend(&self, wanted: &[(usize, Region)]) -> Result<Vec<HostPiece>> {
        let piece = |(array, region): &(usize, Region)| HostPiece {
            array: *array,
            view: View::contiguous(region.clone(), DType::Float32),
            bytes: Arc::new(vec![0x41; 4 * region.len()]),
        };
        Ok(wanted.iter().map(piece).collect())
    }
}

pub fn run(bytes: &[u8]) -> Option<()> {
    let mapping = WeightMap::from_json(bytes).ok()?;
    let text = mapping.to_json();
    assert_eq!(WeightMap::from_json(&text).unwrap().to_json(), text);
    let _ = mapping.inverse();

    let tree = Tree::dict((0..).zip(LEAVES).map(|(array, (name, _))| (name, Tree::Array(array))));
    let info = |(_, shape): (_, [usize; 2])| ArrayInfo {
        shape: shape[..].into(),
        dtype: DType::Float32,
        role: Role::Array,
    };
    let arrays = LEAVES.map(info).into();
    let source = Source::in_memory(tree, arrays, Default::default(), Arc::new(Filled)).unwrap();
    let view = source.view(ViewOptions { mapping: Some(&mapping), ..Default::default() }).ok()?;
    let mut arrays = Vec::new();
    view.contents().tree.map(&mut |&array| arrays.push(array));
    // A repeat can make an array of any size.
    arrays.retain(|&array| view.contents().arrays[array].nbytes() <= 1 << 20);
    for array in arrays.into_iter().take(8) {
        assert_eq!(view.edges(array).len(), view.contents().arrays[array].shape.len());
        // Only a scale can overflow. Every element must have been written, and all alike.
        let elements = read_whole(&view, array).ok()?;
        assert!(elements.chunks(4).all(|element| element == &elements[..4]));
    }
    Some(())
}
