//! The records, parts and names of live weights.

use shardkeep::engine::format::live::{
    Change, ChangeFinder, FullName, PartEncoder, PartName, Record, RecordName, Streams, TileChange,
    with_values,
};
use shardkeep::engine::format::{Tree, Value};

use super::seal;

const TILE: usize = 2048;

pub fn record(body: &[u8]) -> Option<()> {
    let record = Record::decode(&seal::root(body)).ok()?;
    assert_eq!(Record::decode(&record.encode().unwrap()).unwrap(), record);
    let tree = Tree::list([Tree::Array(0), Tree::Value(Value::Int(1))]);
    match record.weights.and_then(|version| version.patch) {
        Some(patch) => with_values(&tree, &patch.values).ok().map(drop),
        None => Some(()),
    }
}

/// Whatever a change makes of a tile, the change that is found between the two must do the same.
pub fn part(bytes: &[u8]) -> Option<()> {
    for tile in Streams::decode(bytes).ok()?.tiles() {
        let tile = tile.ok()?;
        for width in [1, 2, 4, 8] {
            let mut changed = [0; TILE];
            tile.apply(&mut changed, width);
            let mut finder = ChangeFinder::default();
            changed.chunks(200).for_each(|run| finder.compare(&[0; 200][..run.len()], run, width));
            let mut again = [0; TILE];
            finder.change().into_iter().for_each(|it| it.apply(&mut again, width).unwrap());
            assert_eq!(again, changed);
        }
    }
    Some(())
}

pub fn name(bytes: &[u8]) -> Option<()> {
    let name = str::from_utf8(bytes).ok()?;
    let spelt = (RecordName::parse(name).map(|it| it.to_string()))
        .or(FullName::parse(name).map(|it| it.to_string()))
        .or(PartName::parse(name).map(|it| it.to_string()))?;
    assert_eq!(spelt, name);
    Some(())
}

pub fn seeds() -> [Vec<u8>; 5] {
    let id = format!("{:032x}", 0x1234);
    let record = format!(
        r#"{{"version": 1, "publisher": "{id}", "created": 5, "weights": {{"number": 7, "id": "{id}",
        "nbytes": 90, "patch": {{"base": "{id}", "values": [[2, 0.5]], "parts": [{{"process": 0,
        "number": 1, "first": [0, 0], "last": [3, 2], "size": 40, "hash": "{id}"}}]}}}}}}"#
    );
    let mut encoder = PartEncoder::default();
    let sparse = Change { gaps: &[3, 0, 200, 9, 255, 1], differences: &[1, 2, 0x85, 1, 7, 4] };
    encoder.add(&TileChange::new((0, 1), sparse, &[]));
    encoder.add(&TileChange::new((2, 300), Change::whole(b"all of a tile"), &[]));
    [
        record.into(),
        encoder.finish().unwrap(),
        b"000000000007.record".into(),
        format!("000000000007-{id}.full").into(),
        format!("000000000007-{id}-p2-11.patch").into(),
    ]
}
